"""One turn of simulated ranks: real ``TCPStore`` servers, and processes full of ranks."""

import contextlib
import functools
import multiprocessing.connection
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from rankgroups import _bench
from rankgroups._runtime.store.calls import open_tcp_store
from rankgroups._tools import launch
from rankgroups._tools.bench.room import Room

#: What is counted between a rank and a store.
COUNTS = ("connections", "requests", "round_trips", "bytes")


@dataclass(frozen=True)
class Part:
    """One process's part in a turn."""

    ranks: list[int]
    job_store: int
    #: Each further store's port, by the rank that announces it.
    further: dict[int, int]
    second_connections: int
    #: Without one, no wait is ever late.
    deadline: float | None


@dataclass(frozen=True)
class Ending:
    rank: int
    #: Since the common start.
    seconds: float
    error: str | None
    missing_ranks: list[int]
    #: By port, the ``COUNTS``.
    counts: dict[int, list[int]]


@dataclass(frozen=True)
class Turn:
    endings: list[Ending]
    job_store: int
    #: Each server's, by port. With a withheld rank it counts from the deadline.
    cpu_seconds: dict[int, float]

    def per_rank(self, count: str, port: int | None = None) -> list[int]:
        """To one store, or to all."""
        index = COUNTS.index(count)
        if port is not None:
            return [each.counts[port][index] if port in each.counts else 0 for each in self.endings]
        return [sum(counts[index] for counts in each.counts.values()) for each in self.endings]


def take_turn(
    script: _bench.Script, room: Room, timeout: float, withheld: tuple[int, float] | None = None
) -> Turn:
    """``withheld`` is a rank that never starts, and the deadline of the others."""
    absent, deadline = withheld or (None, None)
    ranks = [rank for rank in range(script.world_size) if rank != absent]
    with _children() as children:
        children.extend(launch.fork(_serve) for _ in range(1 + len(script.servers())))
        servers = {pipe.recv(): pipe for _, pipe in children}
        job_store, *others = servers
        further = dict(zip(script.servers(), others, strict=True))
        # A group's members are spread over the processes, as they are over a cluster's cores.
        for first in range(room.processes):
            seconds = len(range(first, room.second_connections, room.processes))
            part = Part(ranks[first :: room.processes], job_store, further, seconds, deadline)
            children.append(launch.fork(functools.partial(_host, script, part)))
        hosts = [pipe for _, pipe in children[len(servers) :]]
        list(_answers(hosts, timeout))

        before, start = _cpu_seconds(servers), time.monotonic()
        for pipe in hosts:
            pipe.send(start)
        if deadline is not None:
            time.sleep(deadline)
            before = _cpu_seconds(servers)
        endings = []
        for answer in _answers(hosts, timeout):
            endings += [Ending(*fields) for fields in answer]
            if withheld is None and (failed := next((e for e in endings if e.error), None)):
                raise launch.RankFailed(f"simulated rank {failed.rank} failed: {failed.error}")
        spent = {port: after - before[port] for port, after in _cpu_seconds(servers).items()}
    return Turn(sorted(endings, key=lambda ending: ending.rank), job_store, spent)


@contextlib.contextmanager
def _children() -> Iterator[list[tuple[BaseProcess, Connection]]]:
    children: list[tuple[BaseProcess, Connection]] = []
    try:
        yield children
    finally:
        launch.end(children)


def _serve(pipe: Connection) -> None:
    """Sends its port, and then its CPU time whenever it is asked."""
    os.environ["RES_OPTIONS"] = "attempts:0"
    listener = launch.listen()
    port = listener.getsockname()[1]
    with launch.quiet(), contextlib.suppress(EOFError):
        store = open_tcp_store("127.0.0.1", port, True, listener.detach(), timedelta(minutes=1))
        pipe.send(port)
        while pipe.recv():
            pipe.send(time.process_time())
        del store


def _cpu_seconds(servers: dict[int, Connection]) -> dict[int, float]:
    for pipe in servers.values():
        pipe.send(True)
    return {port: pipe.recv() for port, pipe in servers.items()}


def _host(script: _bench.Script, part: Part, pipe: Connection) -> None:
    ranks = _bench.SimulatedRanks()
    pipe.send(None)
    with contextlib.suppress(EOFError):
        start = pipe.recv()
        pipe.send(ranks.run(script, part, time.monotonic() - start))
        # The connections stay open until the servers have been asked.
        pipe.recv()


def _answers(pipes: list[Connection], timeout: float) -> Iterator[Any]:
    deadline, waiting = time.monotonic() + timeout, list(pipes)
    while waiting:
        ready: list[Any] = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
        if not ready:
            raise launch.RanksHung(
                f"the simulated ranks did not finish within {timeout:g} s; raise --timeout"
            )
        for pipe in ready:
            waiting.remove(pipe)
            try:
                yield pipe.recv()
            except EOFError:
                raise launch.RankFailed("a process of simulated ranks died") from None
