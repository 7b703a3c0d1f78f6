"""Where trials run: on local ranks, or on the ranks that torchrun started.

Either way each trial runs in fresh processes, forked after every import.
"""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, Protocol

import torch.distributed as dist

from rankgroups import _core
from rankgroups._calls.store.calls import peek
from rankgroups._tools import launch
from rankgroups._tools.bench.relay import relay
from rankgroups._tools.bench.trial import Gate

#: What a rank does in a trial. Its result must be fit for JSON.
Work = Callable[[Gate], Any]


class Runner(Protocol):
    #: Whether this process prints and writes the results.
    reports: bool

    def run(self, world_size: int, work: Work, gates: int) -> list[Any]:
        """Every rank's result. Raises ``RankFailed``, or ``RanksHung`` at the timeout."""

    def round_trips(self, world_size: int, work: Work, gates: int) -> list[int] | None:
        """Every rank's store round trips, if they can be counted here."""


@contextlib.contextmanager
def _local_gate(world_size: int, uses: int) -> Iterator[Gate]:
    """The last to arrive notes the time and wakes all the others with one write."""
    pipes = [os.pipe() for _ in range(uses)]
    arrivals, start = launch.FORK.Value("q", 0), launch.FORK.RawValue("d")

    def gate() -> float:
        with arrivals.get_lock():
            use, ahead = divmod(arrivals.value, world_size)
            arrivals.value += 1
        if ahead + 1 == world_size:
            # Lets the others get to sleep.
            time.sleep(0.02)
            start.value = time.monotonic()
            os.write(pipes[use][1], bytes(world_size))
        os.read(pipes[use][0], 1)
        return float(start.value)

    try:
        yield gate
    finally:
        for descriptor in sum(pipes, ()):
            os.close(descriptor)


class LocalRunner:
    reports = True

    def __init__(self, timeout: float, store_latency: float) -> None:
        self._timeout, self._latency = timeout, store_latency

    def run(self, world_size: int, work: Work, gates: int) -> list[Any]:
        return self._run(world_size, work, gates, relayed=self._latency > 0)[0]

    def round_trips(self, world_size: int, work: Work, gates: int) -> list[int] | None:
        """In a trial of its own, because the relay costs time."""
        return self._run(world_size, work, gates, relayed=True)[1]

    def _run(
        self, world_size: int, work: Work, gates: int, relayed: bool
    ) -> tuple[list[Any], list[int] | None]:
        with contextlib.ExitStack() as stack:
            port = stack.enter_context(launch.local_store())
            between = (
                stack.enter_context(relay(port, world_size, self._latency)) if relayed else None
            )
            gate = stack.enter_context(_local_gate(world_size, gates))

            def main(rank: int) -> Any:
                if between is not None:
                    os.environ["MASTER_PORT"] = str(between.ports[rank])
                with launch.quiet():
                    return work(gate)

            results = launch.run_ranks(world_size, main, port, self._timeout)
            return results, between.round_trips() if between else None


class ClusterRunner:
    """Hosts share no clock, so each rank times from the moment that the gate lets it go."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._trial = timeout, 0
        self._rank, self.world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._store = self._connect()
        self.reports = self._rank == 0

    def _connect(self) -> dist.Store:
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        return dist.TCPStore(host, port, timeout=timedelta(seconds=2 * self._timeout + 60))

    def run(self, world_size: int, work: Work, gates: int) -> list[Any]:
        self._trial += 1
        prefix = f"rankgroups/bench/{self._trial}"

        def main() -> Any:
            store, uses = self._connect(), iter(range(gates))
            with launch.quiet():
                return work(lambda: self._gather(store, f"{prefix}/gate-{next(uses)}"))

        try:
            own = {"result": launch.run_forked(main, self._timeout)}
        except launch.RanksHung:
            own = {"hung": True}
        except launch.RankFailed as error:
            own = {"failed": str(error).replace("rank 0", f"rank {self._rank}", 1)}
        line = json.dumps([self._rank, own]) + "\n"
        self._store.append(f"{prefix}/results", line)  # type: ignore[attr-defined]
        self._gather(self._store, f"{prefix}/done")
        lines = (peek(self._store, f"{prefix}/results") or b"").splitlines()
        outcomes = [outcome for _, outcome in sorted(map(json.loads, lines))]
        if failure := next((o["failed"] for o in outcomes if "failed" in o), None):
            raise launch.RankFailed(failure)
        if hung := [rank for rank, outcome in enumerate(outcomes) if "hung" in outcome]:
            raise launch.RanksHung(
                f"{_core.rank_phrase(hung)} did not finish in {self._timeout:g} s"
            )
        return [outcome["result"] for outcome in outcomes]

    def round_trips(self, world_size: int, work: Work, gates: int) -> list[int] | None:
        return None

    def _gather(self, store: dist.Store, key: str) -> float:
        if store.add(key, 1) == self.world_size:
            store.set(f"{key}/open", "")
        store.wait([f"{key}/open"])
        return time.monotonic()
