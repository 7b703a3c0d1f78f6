"""One trial of simulated ranks: real ``TCPStore`` servers, and processes full of ranks."""

import contextlib
import functools
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection

from rankgroups import _bench
from rankgroups._tools import launch
from rankgroups._tools.bench.capacity import Capacity

#: What is counted between a rank and a store.
COUNTS = ("connections", "requests", "round_trips", "bytes")


@dataclass(frozen=True)
class Part:
    """One process's part in a trial."""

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
class Trial:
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


def run_trial(
    script: _bench.Script,
    capacity: Capacity,
    timeout: float,
    withheld: tuple[int, float] | None = None,
) -> Trial:
    """``withheld`` is a rank that never starts, and the deadline of the others."""
    absent, deadline = withheld or (None, None)
    ranks = [rank for rank in range(script.world_size) if rank != absent]
    with (
        launch.Processes(lambda _: "a store's server") as servers,
        launch.Processes(lambda _: "a process of simulated ranks") as simulators,
    ):
        numbers = range(1 + len(script.servers()))
        ports = [servers.start(number, launch.serve_store).recv() for number in numbers]
        job_store, further = ports[0], dict(zip(script.servers(), ports[1:], strict=True))

        def cpu_seconds() -> dict[int, float]:
            servers.tell(True)
            return {ports[number]: seconds for number, seconds in servers.answers(timeout)}

        # A group's members are spread over the processes, as they are over a cluster's cores.
        for first in range(capacity.processes):
            seconds = len(range(first, capacity.second_connections, capacity.processes))
            part = Part(ranks[first :: capacity.processes], job_store, further, seconds, deadline)
            simulators.start(first, functools.partial(_simulate, script, part))
        list(simulators.answers(timeout))

        before = cpu_seconds()
        simulators.tell(time.monotonic())
        if deadline is not None:
            time.sleep(deadline)
            before = cpu_seconds()
        endings = []
        for _, answer in simulators.answers(timeout):
            endings += [Ending(*fields) for fields in answer]
            if withheld is None and (failed := next((e for e in endings if e.error), None)):
                raise launch.RankFailed(f"simulated rank {failed.rank} failed: {failed.error}")
        spent = {port: after - before[port] for port, after in cpu_seconds().items()}
    return Trial(sorted(endings, key=lambda ending: ending.rank), job_store, spent)


def _simulate(script: _bench.Script, part: Part, pipe: Connection) -> None:
    ranks = _bench.SimulatedRanks()
    pipe.send(None)
    with contextlib.suppress(EOFError):
        start = pipe.recv()
        pipe.send(ranks.run(script, part, time.monotonic() - start))
        # The connections stay open until the servers have been asked.
        pipe.recv()
