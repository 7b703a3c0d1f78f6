"""A call needs nothing of the interpreter between its request and its verdict."""

import contextlib
import ctypes
import itertools
import os
import signal
import socket
import sys
import threading
import time
import traceback
from datetime import timedelta

import gpu
import harness
import observe
import programs
import pytest
import torch
import torch.distributed as dist
from checks import all_are, check_groups, check_sum, footprint, raised
from tripwire import Tripwire

import rankgroups as rg
from rankgroups import _core

WAITING = "while not call.wait():"


def stand_still(folder):
    """Once this thread is in a native call, another keeps the GIL until the file `done` exists."""
    caller = threading.get_ident()
    # The GIL then changes hands only where a thread lets go of it.
    sys.setswitchinterval(1000)

    def keep_the_gil():
        while traceback.extract_stack(sys._current_frames()[caller], 1)[0].line != WAITING:
            time.sleep(0.001)
        os.environ["FOLDER"] = str(folder)
        wait = b'touch "$FOLDER/held"; until [ -e "$FOLDER/done" ]; do sleep 0.1; done'
        ctypes.PyDLL(None).system(b"timeout 90 sh -c '%s'" % wait)

    threading.Thread(target=keep_the_gil, daemon=True).start()


def while_rank_0_stands_still(rank, folder, make, delay=0):
    if rank == 0:
        stand_still(folder)
        return make()
    while not (folder / "held").exists():
        time.sleep(0.01)
    time.sleep(delay)
    made = make()
    (folder / "done").touch()
    return made


@pytest.mark.parametrize("store", ["the agent's", "rank 0's", "a file"])
def test_a_world_is_made_while_another_thread_holds_the_gil(job, tmp_path, store):
    def main(rank):
        url = f"file://{tmp_path}/store" if store == "a file" else "env://"
        make = lambda: rg.init_dist([(0, 1)], url, timeout=60)  # noqa: E731
        check_groups(while_rank_0_stands_still(rank, tmp_path, make))

    if store == "rank 0's":
        job.let_rank_0_serve()
    job.run(2, main)


@pytest.mark.parametrize("delay", [0, 2], ids=["quick", "full"])
def test_a_routed_group_is_made_while_another_thread_holds_the_gil(job, tmp_path, delay):
    def main(rank):
        rg.install()
        dist.init_process_group("gloo")
        check_sum(while_rank_0_stands_still(rank, tmp_path, dist.new_group, delay), (0, 1))

    job.run(2, main)


def test_nccl_is_initialised_while_another_thread_holds_the_gil(gpu_job, tmp_path):
    def main(rank):
        groups = while_rank_0_stands_still(rank, tmp_path, lambda: rg.init_dist([(0, 1)]))
        check_sum(groups[0, 1].device_group, (0, 1), gpu.device())
        groups.destroy()

    gpu_job.run(2, main)


def test_a_thread_that_keeps_taking_the_gil_fails_no_healthy_call(job):
    def main(rank):
        def hold_the_gil():
            while not made:
                ctypes.PyDLL(None).usleep(1_300_000)

        rg.install()
        dist.init_process_group("gloo")
        dist.barrier()
        made = []
        if rank:
            threading.Thread(target=hold_the_gil, daemon=True).start()
        made.append(dist.new_group([0, 1], timedelta(seconds=5)))
        check_sum(made[0], (0, 1))

    job.run(2, main)


@pytest.mark.parametrize("serves", [False, True])
def test_pythons_sockets_and_threads_are_not_needed(job, serves):
    def refuse(*_, **__):
        raise RuntimeError("tests must not use this")

    def main(rank):
        del os.environ["GLOO_SOCKET_IFNAME"]
        socket.socket = socket.getaddrinfo = refuse
        threading.Thread.start = sys.modules["_thread"].start_new_thread = refuse
        rg.install()
        given = {} if serves else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group("gloo", **given)
        check_sum(dist.new_group([rank]), [rank])
        check_sum(dist.new_group(), range(1 + serves))

    job.let_rank_0_serve()
    job.run(1 + serves, main)


RESUMES_AT_EXIT = """
import os, signal, sys, time, torch.distributed as dist, rankgroups as rg
server, engine = int(sys.argv[1]), sys.argv[2]
store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
class Slow:
    def __del__(self, kill=os.kill, resume=(server, int(signal.SIGCONT)), sleep=time.sleep):
        kill(*resume)
        sleep(1)
slow = Slow()
os.kill(server, signal.SIGSTOP)
try:
    rg.init_dist([], store=store, rank=1, world_size=2, startup_timeout=0.5, engine=engine)
except rg.PeerFailed as error:
    print(error)
"""


def test_the_exit_is_clean_if_a_stopped_store_resumes_meanwhile(job, engine):
    def serve(_):
        store = harness.serve_store()
        harness.side_store().set("port", str(store.port))
        time.sleep(1000)

    server, port = job.start(serve, 0, 1).process.pid, job.store.get("port").decode()
    result = programs.run("-c", RESUMES_AT_EXIT, server, engine, MASTER_PORT=port)
    assert result.returncode == 0, result.stderr
    assert "did not answer" in result.stdout


@pytest.mark.parametrize("interrupted", [0, 1])
def test_ctrl_c_in_a_routed_call_reaches_a_peer_that_comes_afterwards(job, interrupted):
    def main(rank):
        rg.install()
        dist.init_process_group("gloo")
        before, side, error = footprint(), harness.side_store(), None
        if rank == interrupted:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            with pytest.raises(KeyboardInterrupt):
                dist.new_group()
            side.set("left", "")
        else:
            side.wait(["left"])
            error = raised(dist.new_group)
        del side
        assert footprint(settles_at=before) == before
        check_sum(dist.new_group(), (0, 1))
        return error

    error = job.run(2, main)[1 - interrupted]
    all_are([error], rg.PeerFailed, f"rank {interrupted} on", "KeyboardInterrupt")


@pytest.mark.parametrize(("entry_point", "size"), [("new_group", 3), ("routed", 3), ("layout", 4)])
def test_ctrl_c_while_connecting_reaches_the_peers_and_leaves_nothing(job, entry_point, size):
    def call():
        if entry_point == "layout":
            return rg.init_dist([*itertools.permutations(range(size))], mixed=True)
        return dist.new_group() if entry_point == "routed" else rg.new_group()

    def main(rank):
        rg.install()
        dist.init_process_group("gloo")
        side = harness.side_store()
        (port,) = (port for port, peer in observe.tcp_sockets() if not peer)
        side.set(f"port {rank}", str(socket.htons(port)))
        before = footprint()
        side.wait(["armed"])
        try:
            outcome = raised(call)
        except KeyboardInterrupt:
            outcome = "interrupted"
        assert footprint(settles_at=before) == before
        harness.gather_ranks(size - 1)
        return outcome

    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(Tripwire(job.store.port)) for _ in range(size)]
        ranks = [job.start(main, r, size, MASTER_PORT=str(wires[r].port)) for r in range(size)]
        # gloo has the higher port in network order dial, so the others wait for the last of these.
        first, *others, held = sorted(range(size), key=lambda r: int(job.store.get(f"port {r}")))
        wires[held].hold_at("connect")
        job.store.set("armed", "")
        assert wires[held].tripped.wait(harness.DEADLINE)
        job.store.wait([f"default_pg/rankgroups/status/{first}"])
        ranks[first].signal(signal.SIGINT)
        interrupted, *errors = harness.results([ranks[r] for r in (first, *others)])
    assert interrupted == "interrupted"
    all_are(errors, rg.PeerFailed, f"rank {first} on", "KeyboardInterrupt")


def interrupt_at(number):
    """Raises as a signal handler would, at that call of a Python function after the verdict."""
    calls = None

    def profile(frame, event, function):
        nonlocal calls
        if event == "c_return" and function.__qualname__ == "Call.finish" and calls is None:
            calls = 0
        elif event == "call" and calls is not None and (calls := calls + 1) == number:
            raise KeyboardInterrupt

    sys.setprofile(profile)


def test_an_interruption_after_the_commit_leaves_the_ranks_in_step(job, engine):
    def main(rank):
        for number in range(1, 1000):
            if rank:
                interrupt_at(number)
            try:
                rg.init_dist([(0, 1)], engine=engine, startup_timeout=30)
                # Python removes a profile function that raises, even if a finaliser swallows that.
                finished = int(sys.getprofile() is not None)
            except KeyboardInterrupt:
                finished = 0
            sys.setprofile(None)
            assert len(dist.distributed_c10d._world.pg_names) == 3
            check_groups(rg.init_dist([(0, 1)], engine=engine, startup_timeout=30))
            dist.all_reduce(done := torch.tensor(finished))
            dist.destroy_process_group()
            if done:
                return number

    assert min(job.run(2, main)) > 10


def test_a_child_that_a_signal_handler_forks_during_a_call_can_exit(job):
    program = """
import os, signal, sys, torch.distributed as dist, rankgroups as rg
def fork(*_):
    if not (child := os.fork()):
        sys.exit(7)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    raise SystemExit
signal.signal(signal.SIGALRM, fork)
signal.setitimer(signal.ITIMER_REAL, 1)
rg.init_dist([(0, 1)], rank=1, world_size=2)
"""
    result = programs.run("-c", program, **job.env)
    assert (result.returncode, result.stdout) == (0, "7\n"), result.stderr


def test_a_python_store_gets_one_request_at_a_time(job):
    def alone(method):
        def ask(self, *arguments):
            assert self.in_use.acquire(blocking=False)
            try:
                time.sleep(0.01)
                return getattr(self.inner, method)(*arguments)
            finally:
                self.in_use.release()

        return ask

    def main(rank):
        names = ("set", "get", "add", "wait", "check", "compare_set", "delete_key", "append")
        methods = {name: alone(name) for name in (*names, "multi_get")}
        store = type("Store", (dist.Store,), {**methods, "deleteKey": methods["delete_key"]})()
        store.inner, store.in_use = harness.side_store(), threading.Lock()
        _core.set_seconds("poll_interval", 0.05)
        _core.set_seconds("longest_store_poll", 0.001)
        if rank:
            store.inner.wait(["rankgroups/status/0"])
        check_groups(rg.init_dist([(0, 1)], store=store, rank=rank, world_size=2))

    job.run(2, main)
