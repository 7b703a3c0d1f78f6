"""Starts local ranks by forking, around a store that is hosted outside them, as torchrun's is."""

import contextlib
import ctypes
import functools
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
from rankgroups._calls.store.calls import open_tcp_store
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


class Processes:
    """Forked children, each with a number and a pipe. They end with the ``with`` block."""

    def __init__(self, name: Callable[[list[int]], str] = _core.rank_phrase) -> None:
        self._name = name
        self._children: dict[int, tuple[BaseProcess, Connection]] = {}

    def __enter__(self) -> "Processes":
        return self

    def __exit__(self, *_: object) -> None:
        self.end(*self._children)

    def __contains__(self, number: int) -> bool:
        return number in self._children

    def start(self, number: int, function: Callable[[Connection], None]) -> Connection:
        _raise_descriptor_limit()
        ours, theirs = FORK.Pipe()

        def main() -> None:
            ours.close()
            # The parent ends its children itself, and the kernel does if the parent is killed.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            torch.set_num_threads(1)
            function(theirs)

        process = FORK.Process(target=main, daemon=True)
        process.start()
        theirs.close()
        self._children[number] = process, ours
        return ours

    def tell(self, message: object) -> None:
        for _, pipe in self._children.values():
            pipe.send(message)

    def answers(self, timeout: float) -> Iterator[tuple[int, Any]]:
        """Each child's next message as it comes, after its number."""
        deadline = time.monotonic() + timeout
        waiting: dict[Any, int] = {pipe: number for number, (_, pipe) in self._children.items()}
        while waiting:
            ready = multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                late = self._name(sorted(waiting.values()))
                raise RanksHung(f"{late} did not finish within {timeout:g} s")
            for number in map(waiting.pop, ready):
                process, pipe = self._children[number]
                try:
                    yield number, pipe.recv()
                except EOFError:
                    process.join(1)
                    died = f"{self._name([number])} died with status {process.exitcode}"
                    raise RankFailed(died) from None

    def send_signal(self, number: int, which: int) -> None:
        os.kill(self._children[number][0].pid or 0, which)

    def end(self, *numbers: int) -> None:
        children = [self._children.pop(number) for number in numbers]
        for process, _ in children:
            process.kill()
        for process, pipe in children:
            process.join()
            process.close()
            pipe.close()


def listen() -> socket.socket:
    return socket.create_server(("127.0.0.1", 0), backlog=1 << 20)


def serve_store(pipe: Connection) -> None:
    """Sends the port of a ``TCPStore`` on loopback, and then its CPU time whenever it is asked."""
    os.environ["RES_OPTIONS"] = _NO_DNS
    listener = listen()
    port = listener.getsockname()[1]
    with quiet(), contextlib.suppress(EOFError):
        store = open_tcp_store("127.0.0.1", port, True, listener.detach(), timedelta(minutes=1))
        pipe.send(port)
        while pipe.recv():
            pipe.send(time.process_time())
        del store


@contextlib.contextmanager
def local_store() -> Iterator[int]:
    """Serves a ``TCPStore`` for the length of the block, and gives its port."""
    with Processes() as server:
        yield server.start(0, serve_store).recv()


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


def require_memory(world_size: int) -> None:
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
    def answer(function: Callable[[], Result], pipe: Connection) -> None:
        try:
            pipe.send((True, function()))
        except Exception:
            pipe.send((False, traceback.format_exc()))

    results = {}
    with Processes() as ranks:
        for rank, function in enumerate(functions):
            ranks.start(rank, functools.partial(answer, function))
        for rank, (succeeded, result) in ranks.answers(timeout):
            if not succeeded:
                raise RankFailed(f"rank {rank} failed:\n{result}")
            results[rank] = result
    return [results[rank] for rank in range(len(functions))]
