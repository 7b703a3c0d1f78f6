"""Starts local ranks by forking, around a store that is hosted outside them, as torchrun's is."""

import contextlib
import ctypes
import multiprocessing
import multiprocessing.connection
import os
import resource
import signal
import socket
import time
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch

from rankgroups import _core
from rankgroups._runtime.store.calls import open_tcp_store
from rankgroups.errors import Error, LayoutError

Result = TypeVar("Result")

FORK = multiprocessing.get_context("fork")

_BYTES_PER_RANK = 40 << 20
# torch's store looks up the name of every address, and no query should leave the machine.
_NO_DNS = "attempts:0"
_PR_SET_PDEATHSIG = 1


class RankFailed(Error):
    """A local rank raised or died."""


class RanksHung(RankFailed):
    """Local ranks were still running at the deadline."""


def fork(function: Callable[[Connection], None]) -> tuple[BaseProcess, Connection]:
    """A child process, and a pipe to it."""
    ours, theirs = FORK.Pipe()

    def main() -> None:
        ours.close()
        # The parent ends its children itself, and the kernel does if the parent is killed.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        _raise_descriptor_limit()
        function(theirs)

    process = FORK.Process(target=main, daemon=True)
    process.start()
    theirs.close()
    return process, ours


def end(children: list[tuple[BaseProcess, Connection]]) -> None:
    for process, _ in children:
        process.kill()
    for process, pipe in children:
        process.join()
        process.close()
        pipe.close()


@contextlib.contextmanager
def service(function: Callable[[Connection], None]) -> Iterator[Connection]:
    """Runs ``function`` in a child for the length of the block, and gives a pipe to it."""
    child = fork(function)
    try:
        yield child[1]
    finally:
        end([child])


def listen() -> socket.socket:
    return socket.create_server(("127.0.0.1", 0), backlog=1 << 20)


@contextlib.contextmanager
def local_store() -> Iterator[int]:
    """Serves a ``TCPStore`` on loopback, and gives its port."""

    def serve(pipe: Connection) -> None:
        os.environ["RES_OPTIONS"] = _NO_DNS
        listener = listen()
        port = listener.getsockname()[1]
        with quiet():
            store = open_tcp_store("127.0.0.1", port, True, listener.detach(), timedelta(minutes=1))
        pipe.send(port)
        with contextlib.suppress(EOFError):
            pipe.recv()
        del store

    with service(serve) as pipe:
        yield pipe.recv()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Discards what C++ code prints."""
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with open(os.devnull, "w") as nowhere:
        for descriptor in saved:
            os.dup2(nowhere.fileno(), descriptor)
    try:
        yield
    finally:
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            os.close(copy)


def require_room(world_size: int) -> None:
    """Refuses more local ranks than memory can hold, before the machine starts to swap."""
    most = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _BYTES_PER_RANK
    if world_size > most:
        raise LayoutError(
            f"{world_size} local ranks do not fit in this machine's memory; use at most {most}, "
            "or `rankgroups simulate`"
        )


def _raise_descriptor_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def environment(rank: int, world_size: int, port: int) -> dict[str, str]:
    """torchrun's, with the store at ``port``."""
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "RES_OPTIONS": _NO_DNS,
        "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", "lo"),
    }


def run_ranks(
    world_size: int, function: Callable[[int], Result], port: int, timeout: float
) -> list[Result]:
    """Each rank's result. The ranks have torchrun's environment, with the store at ``port``."""

    def start(rank: int) -> Callable[[], Result]:
        def main() -> Result:
            os.environ.update(environment(rank, world_size, port))
            return function(rank)

        return main

    return _run_all([start(rank) for rank in range(world_size)], timeout)


def run_forked(function: Callable[[], Result], timeout: float) -> Result:
    return _run_all([function], timeout)[0]


def _run_all(functions: list[Callable[[], Result]], timeout: float) -> list[Result]:
    def answering(function: Callable[[], Result]) -> Callable[[Connection], None]:
        def main(pipe: Connection) -> None:
            torch.set_num_threads(1)
            try:
                pipe.send((True, function()))
            except Exception:
                pipe.send((False, traceback.format_exc()))

        return main

    _raise_descriptor_limit()
    children: list[tuple[BaseProcess, Connection]] = []
    try:
        children.extend(fork(answering(function)) for function in functions)
        return _collect(children, timeout)
    finally:
        end(children)


def _collect(children: list[tuple[BaseProcess, Connection]], timeout: float) -> list[Any]:
    deadline = time.monotonic() + timeout
    waiting: dict[Any, int] = {pipe: rank for rank, (_, pipe) in enumerate(children)}
    results = {}
    while waiting:
        ready = multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))
        if not ready:
            late = _core.rank_phrase(sorted(waiting.values()))
            raise RanksHung(f"{late} did not finish within {timeout:g} s")
        for rank in map(waiting.pop, ready):
            process, pipe = children[rank]
            try:
                succeeded, results[rank] = pipe.recv()
            except EOFError:
                process.join(1)
                raise RankFailed(f"rank {rank} died with status {process.exitcode}") from None
            if not succeeded:
                raise RankFailed(f"rank {rank} failed:\n{results[rank]}")
    return [results[rank] for rank in range(len(children))]
