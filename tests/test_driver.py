"""The driver by itself, under a scripted machine."""

import signal
import socket
import threading
import time

import harness
import pytest
import torch.distributed as dist

from rankgroups._checkin.driver import Builder, Driver
from rankgroups._clock import Clock
from rankgroups._core import Reply, Request


class Script:
    """Makes these requests, and keeps the replies. A function stands for what it returns."""

    def __init__(self, *requests, lost_at=30):
        self._requests, self._lost_at = iter(requests), lost_at
        self.replies, self.aborted = [], []

    def resume(self, running, suspended, reply):
        self.replies += [reply] * (reply is not None)
        request = next(self._requests, None)
        return request() if callable(request) else request

    def store_is_lost_at(self):
        return self._lost_at

    def abort(self, reason):
        self.aborted.append(reason)

    def kinds(self):
        return [type(reply) for reply in self.replies]


@pytest.fixture
def store():
    return harness.serve_store()


def drive(script, store, connect=lambda *_: None, **options):
    driver = Driver(script, store, "here", Builder(connect, lambda: 3), Clock(30), **options)
    driver.run()
    return driver


def test_each_request_gets_its_own_kind_of_reply(store):
    seen = []
    script = Script(
        Request.Peek("a"),
        Request.Exists("a"),
        Request.Set("a", b"1"),
        Request.Append("a", b"2"),
        Request.SetOnce("a", b"3"),
        Request.Add("n", 5),
        Request.Wait("a", 30),
        Request.Fetch(["a", "n"], 30),
        Request.Connect([], [], [], 30),
        Request.Delete("a"),
        Request.Sleep(0),
    )
    driver = drive(script, store, lambda _, __, addresses: seen.extend(addresses))
    absent, found, _, _, held, total, *_ = script.replies
    assert (absent.value, found.exists, held.value, total.total) == (None, False, b"12", 5)
    assert script.kinds()[6:] == [Reply.Done] * 5
    assert (seen, store.check(["a"]), driver.error) == ([b"12", b"5"], False, None)
    assert driver.left_the_store_free


@pytest.mark.parametrize("blocking", [Request.Wait, lambda key, until: Request.Fetch([key], until)])
def test_a_late_wait_leaves_the_store_usable_and_can_be_resumed(store, blocking):
    script = Script(
        blocking("a", 0.05),
        Request.Add("n", 1),
        blocking("a", 0.1),
        Request.Set("a", b"1"),
        blocking("a", 30),
    )
    assert drive(script, store).left_the_store_free
    assert script.kinds() == [Reply.Late, Reply.Sum, Reply.Late, Reply.Done, Reply.Done]


def test_a_slow_connect_tells_its_step_and_a_failed_one_its_error(store):
    release = threading.Event()

    def connect(*_):
        release.wait(30)
        raise OSError("no route")

    script = Script(
        Request.Connect([], [], [], 0.05), lambda: release.set() or Request.Connect([], [], [], 30)
    )
    drive(script, store, connect)
    assert (script.replies[0].step, script.replies[1].reason) == (3, "OSError: no route")


def test_a_busy_connection_is_left_alone(store):
    blocked = threading.Thread(target=store.wait, args=[["a"]])
    blocked.start()
    time.sleep(0.1)
    drive(Script(Request.Set("a", b"")), store, store_is_busy=True)
    blocked.join(30)
    assert not blocked.is_alive()


def test_a_silent_store_is_given_up_on(store):
    driver = drive(Script(Request.Wait("a", 30), lost_at=0.1), store)
    assert (driver.abandoned, driver.left_the_store_free) == (True, False)
    dist.TCPStore("127.0.0.1", store.port).set("a", "")


def test_an_unknown_request_is_an_error(store):
    assert "unknown request 'shout'" in str(drive(Script("shout"), store).error)


def test_a_probe_tells_closed_ports_from_open_ones(store):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        script = Script(Request.Probe([listener.getsockname(), ("127.0.0.1", harness.free_port())]))
        drive(script, store)
    assert script.replies[0].listening == [True, False]


def test_ctrl_c_wakes_the_machine_and_is_raised(job):
    def main(rank):
        store = harness.side_store()
        script = Script(
            Request.Wait("a", 1000), Request.Set("a", b""), Request.Wait("a", 1000), lost_at=1000
        )
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            drive(script, store)
        assert (script.aborted, script.kinds()) == (
            ["KeyboardInterrupt"],
            [Reply.Late, Reply.Done, Reply.Done],
        )

    job.run(1, main)
