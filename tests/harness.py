"""Runs functions as real ranks: from a fork server, around a store on port 0, by a deadline."""

import contextlib
import functools
import importlib
import io
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import signal
import socket
import sys
import threading
import time
import traceback
import types
from datetime import timedelta
from pathlib import Path
from unittest import mock

import cloudpickle
import pytest
import torch
import torch.distributed as dist

ROOT = Path(__file__).parent.parent
DEADLINE = 90

# Each rank would otherwise compile its test's module anew.
sys.dont_write_bytecode = False

# The fork server does not inherit sys.path, and ranks import the tests' modules.
_FOLDERS = [ROOT / "tests", *{path.parent for path in ROOT.glob("tests/*/test_*.py")}]
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [*sorted(map(str, _FOLDERS)), os.environ.get("PYTHONPATH")])
)
_context = multiprocessing.get_context("forkserver")
# Starting a process polls all the others, and of two threads that poll one, the loser reads 255.
_polling = threading.Lock()


@functools.cache
def fork_server(*modules, **env):
    """Its processes start with these modules imported, under these variables."""
    server = multiprocessing.forkserver.ForkServer()
    server.set_forkserver_preload(["harness", *modules])
    with mock.patch.dict(os.environ, env):
        server.ensure_running()
    return server


def unavailable(reason):
    """Skips a test that this machine cannot run. CI has to run them all."""
    if os.environ.get("CI"):
        pytest.fail(f"{reason}, and CI may not skip this test", pytrace=False)
    pytest.skip(reason)


def free_port(for_nccl=False):
    """It is left in TIME_WAIT, so that for a minute only a server that asks for it can get it."""
    with socket.create_server(("127.0.0.1", 0), reuse_port=for_nccl) as listener:
        with socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()
        return listener.getsockname()[1]


def serve_store():
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    port = listener.getsockname()[1]
    options = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    return dist.TCPStore("127.0.0.1", port, None, True, timedelta(seconds=DEADLINE), **options)


def side_store():
    """A rank's own connection to the test's store, whatever the job's store is."""
    return dist.TCPStore("127.0.0.1", int(os.environ["JOB_STORE_PORT"]))


def gather_ranks(count=None):
    """Waits, once, for all ranks to have started, so that a short deadline is fair to each."""
    store = side_store()
    if store.add("gathered", 1) == (count or int(os.environ["WORLD_SIZE"])):
        store.set("all gathered", "")
    store.wait(["all gathered"])


def await_a_store_at(port):
    while True:
        with contextlib.suppress(ConnectionError):
            return socket.create_connection(("127.0.0.1", port)).close()
        time.sleep(0.05)


def await_the_stores_end():
    with contextlib.suppress(ConnectionError):
        while True:
            socket.create_connection(("127.0.0.1", int(os.environ["MASTER_PORT"]))).close()
            time.sleep(0.05)


class _Pickler(cloudpickle.Pickler):
    """A function that reads any `config` gets `torch.distributed.config` as a dependency. In some
    versions that module is of a class that cannot be pickled.
    """

    def reducer_override(self, value):
        if isinstance(value, types.ModuleType) and value.__name__.startswith("torch."):
            return importlib.import_module, (value.__name__,)
        return super().reducer_override(value)


def _pickled(function):
    _Pickler(file := io.BytesIO()).dump(function)
    return file.getvalue()


def _main(pipe, payload, rank, env):
    os.environ.update(env)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    try:
        outcome = True, cloudpickle.loads(payload)(rank)
    except BaseException:
        outcome = False, traceback.format_exc()
    pipe.send_bytes(cloudpickle.dumps(outcome))


class Rank:
    def __init__(self, function, rank, env, server=None):
        self.rank = rank
        self._pipe, theirs = _context.Pipe(duplex=False)
        self.process = _context.Process(target=_main, args=(theirs, _pickled(function), rank, env))
        with _polling:
            connect = (server or fork_server("preload")).connect_to_new_process
            with mock.patch("multiprocessing.forkserver.connect_to_new_process", connect):
                self.process.start()
        theirs.close()

    def exit_status(self, seconds=20):
        multiprocessing.connection.wait([self.process.sentinel], seconds)
        with _polling:
            return self.process.exitcode

    def end(self):
        self.process.kill()
        self.exit_status()

    def signal(self, number):
        os.kill(self.process.pid, number)

    def outcome(self, deadline):
        if not self._pipe.poll(max(deadline - time.monotonic(), 0)):
            return False, "still running at the deadline"
        try:
            outcome = cloudpickle.loads(self._pipe.recv_bytes())
        except EOFError:
            outcome = False, "died"
        code = self.exit_status()
        return outcome if code == 0 else (False, f"exit status {code} after: {outcome[1]}")


def results(ranks, deadline=DEADLINE):
    """What each rank returned. Fails with the traceback of every rank that did not."""
    end, outcomes = time.monotonic() + deadline, []
    for rank in ranks:
        outcomes.append(rank.outcome(end))
        if not outcomes[-1][0]:
            end = min(end, time.monotonic() + 3)
    failures = [
        f"--- rank {rank.rank}\n{value}"
        for rank, (succeeded, value) in zip(ranks, outcomes, strict=True)
        if not succeeded
    ]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    return [value for _, value in outcomes]


class Job:
    """Ranks with torchrun's environment. The store outlives them, as the agent's does."""

    def __init__(self):
        self.store = serve_store()
        self.env = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(self.store.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "GLOO_SOCKET_IFNAME": "lo",
            "JOB_STORE_PORT": str(self.store.port),
        }
        self._started = []

    def let_rank_0_serve(self):
        self.env.update(MASTER_PORT=str(free_port()), TORCHELASTIC_USE_AGENT_STORE="False")

    def start(self, function, rank, world_size, **env):
        place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world_size)}
        self._started.append(Rank(function, rank, {**self.env, **place, **env}))
        return self._started[-1]

    def run(self, world_size, function, ranks=None, deadline=DEADLINE, **env):
        ranks = range(world_size) if ranks is None else ranks
        return results([self.start(function, r, world_size, **env) for r in ranks], deadline)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for rank in self._started:
            rank.end()
        self.store = None
