"""What a call's own threads mean for the program's. rust/driver tests the driver by itself."""

import ctypes
import logging
import signal
import threading
import time
from datetime import timedelta

import harness
import programs
import pytest
import torch.distributed as dist
from checks import all_are, check_sum, raised

import rankgroups as rg


class Restart(BaseException):
    pass


def forwarding_to(inner, **own):
    methods = {
        name: lambda _, *given, name=name: getattr(inner, name)(*given)
        for name in ("set", "get", "add", "wait", "check", "compare_set", "delete_key")
    }
    return type("Forwarding", (dist.Store,), methods | {"deleteKey": methods["delete_key"]} | own)()


def test_a_signal_handler_runs_during_a_wait_and_the_call_goes_on(job):
    def main(rank):
        side = harness.side_store()
        if rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: side.set("handled", ""))
            signal.setitimer(signal.ITIMER_REAL, 0.5)
        else:
            side.wait(["handled"])
        rg.init_dist([(0, 1)])
        check_sum(None, range(2))

    job.run(2, main)


def during_a_call(make, handler):
    """Rank 0 runs `handler` from a signal while it waits in `make` for rank 1."""
    side, log, handled = harness.side_store(), logging.getLogger("rankgroups"), []

    def handle(*_):
        side.set("handling", "")
        handled.append(handler())

    def on_the_first_log_line(record):
        log.removeFilter(on_the_first_log_line)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGALRM)

    if dist.get_rank() == 0:
        log.addFilter(on_the_first_log_line)
        signal.signal(signal.SIGALRM, handle)
    else:
        side.wait(["handling"])
    return make(), handled


def test_a_signal_handler_may_make_a_routed_group_inside_a_call_for_the_same_ranks(job):
    def main(rank):
        rg.install()
        dist.init_process_group("gloo")
        outer, handled = during_a_call(dist.new_group, dist.new_group)
        groups = [outer, *(handled or [dist.new_group()])]
        for group in groups:
            check_sum(group, range(2))
        return [group.group_name for group in groups]

    assert job.run(2, main) == [[rg.group_name((0, 1), index) for index in range(2)]] * 2


def test_a_call_inside_one_whose_name_is_still_open_is_refused(job):
    def main(rank):
        rg.init_dist([])
        outer, handled = during_a_call(rg.new_group, lambda: raised(rg.new_group))
        for group in (outer, rg.new_group()):
            check_sum(group, range(2))
        return handled

    all_are(job.run(2, main)[0], rg.LayoutError, "inside another call with the same members")


def test_a_log_handler_that_blocks_holds_up_no_call(job):
    def main(rank):
        side, released = harness.side_store(), threading.Event()
        if rank == 0:
            handler = logging.Handler()
            handler.emit = lambda _: (side.set("logging", ""), released.wait())
            logging.getLogger("rankgroups").addHandler(handler)
        else:
            side.wait(["logging"])
        rg.init_dist([])
        released.set()
        check_sum(None, range(2))

    job.run(2, main)


def test_a_thread_that_keeps_taking_the_gil_does_not_put_the_deadline_off(job):
    def hold_the_gil():
        while True:
            ctypes.PyDLL(None).usleep(1_600_000)
            time.sleep(0.01)

    def main(rank):
        threading.Timer(1, hold_the_gil).start()
        error = raised(rg.init_dist, [], startup_timeout=3)
        harness.side_store().set("error", f"{type(error).__name__}: {error}")

    job.start(main, 0, 2)
    job.store.set_timeout(timedelta(seconds=harness.DEADLINE))
    error = job.store.get("error").decode()
    assert error.startswith("StartupTimeout")
    assert "rank 1: never arrived" in error


def test_a_store_that_forwards_to_one_connection_names_an_absent_rank_and_stays_usable(job):
    def main(rank):
        inner = harness.side_store()
        store = forwarding_to(inner)
        harness.gather_ranks()
        if rank == 2:
            inner.wait(["failed 0", "failed 1"])
        else:
            error = raised(rg.init_dist, [], store=store, startup_timeout=4)
            assert (error.missing_ranks, error.retryable) == ([2], True), error
            inner.set(f"failed {rank}", "")
        rg.init_dist([], store=store)
        check_sum(rg.new_group(), range(3))

    job.run(3, main)


def test_an_exception_sent_from_another_thread_ends_a_wait(job):
    """As in-process restarts interrupt a job."""

    def main(rank):
        arguments = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(Restart)
        threading.Timer(0.5, ctypes.pythonapi.PyThreadState_SetAsyncExc, arguments).start()
        with pytest.raises(Restart):
            rg.init_dist([(0, 1)], timeout=1000)
        return dist.is_initialized()

    assert harness.results([job.start(main, 0, 2)]) == [False]


def test_an_error_of_a_python_store_reaches_the_caller_and_no_thread_stays_listed(job, engine):
    def main(rank):
        def refuse(*_):
            raise KeyError(threading.current_thread().name)

        listed = threading.enumerate()
        with pytest.raises(KeyError, match="Dummy"):
            rg.init_dist([], store=forwarding_to(dist.HashStore(), add=refuse), engine=engine)
        assert threading.enumerate() == listed

    job.run(1, main)


@pytest.mark.parametrize("runs", ["a store's method", "a log filter", "torch's new_group"])
def test_the_exit_is_clean_while_a_worker_runs_python_code(runs):
    program = f"""
import logging, threading, time, torch.distributed as dist, rankgroups as rg
from test_driver import forwarding_to
rg.load_native()
given, entered = dict(store=dist.HashStore(), rank=0, world_size=2, timeout=4), threading.Event()
def poll(*_, **__):
    entered.set()
    while True:
        time.sleep(0.001)
class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)
slow = Slow()
match {runs!r}:
    case "a store's method":
        given["store"] = forwarding_to(given["store"], add=poll)
    case "a log filter":
        logging.getLogger("rankgroups").addFilter(poll)
    case _:
        dist.new_group, given = poll, given | dict(world_size=1, engine="torch")
threading.Thread(target=lambda: rg.init_dist([(0,)], **given), daemon=True).start()
assert entered.wait(30)
"""
    result = programs.run("-c", program)
    assert result.returncode == 0, result.stderr
