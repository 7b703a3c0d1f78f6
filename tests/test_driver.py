"""What a call's own threads mean for the program's. rust/driver tests the driver by itself."""

import ctypes
import signal
import socket
import threading

import harness
import pytest
import torch.distributed as dist
from checks import check_sum

import rankgroups as rg
from rankgroups._store import network


class Restart(BaseException):
    pass


def test_a_probe_tells_closed_ports_from_open_ones():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ports = [listener.getsockname(), ("127.0.0.1", harness.free_port())]
        assert network.listening(ports, 5) == [True, False]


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


def test_an_exception_sent_from_another_thread_ends_a_wait(job):
    """As in-process restarts interrupt a job."""

    def main(rank):
        arguments = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(Restart)
        threading.Timer(0.5, ctypes.pythonapi.PyThreadState_SetAsyncExc, arguments).start()
        with pytest.raises(Restart):
            rg.init_dist([(0, 1)], timeout=1000)
        return dist.is_initialized()

    assert harness.results([job.start(main, 0, 2)]) == [False]


def test_an_error_of_a_python_store_reaches_the_caller_and_no_thread_stays_listed(job):
    def main(rank):
        def refuse(*_):
            raise KeyError(threading.current_thread().name)

        listed, dist.Store.add = threading.enumerate(), refuse
        with pytest.raises(KeyError, match="Dummy"):
            rg.init_dist([])
        assert threading.enumerate() == listed

    job.run(1, main)


@pytest.mark.parametrize("world", ["store=Polling(), rank=0, world_size=2", "store=alone, **first"])
def test_the_exit_is_clean_while_a_worker_runs_python_code(world):
    program = f"""
import logging, threading, time, torch.distributed as dist, rankgroups as rg
rg.load_native()
alone, first, entered = dist.HashStore(), dict(rank=0, world_size=2), threading.Event()
def poll(*_):
    entered.set()
    while True:
        time.sleep(0.001)
class Polling(dist.PrefixStore):
    def __init__(self):
        super().__init__("", alone)
    wait = poll
logging.getLogger("rankgroups").addFilter(poll)
threading.Thread(target=lambda: rg.init_dist([], {world}, timeout=4), daemon=True).start()
assert entered.wait(30)
"""
    result = harness.command("-c", program)
    assert result.returncode == 0, result.stderr
