"""The ranks under test: local ones, or those that a launcher started."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, Protocol

import torch.distributed as dist

from rankgroups import _core
from rankgroups._calls import arguments, pipeline
from rankgroups._calls.requests import CheckIn
from rankgroups._calls.store import endpoint
from rankgroups._calls.store.calls import peek
from rankgroups._calls.store.connection import Connection
from rankgroups._core import Clock
from rankgroups._layout import launchers
from rankgroups._tools import launch
from rankgroups._tools.bench.runners import ClusterRunner, LocalRunner, Runner
from rankgroups._tools.selftest import facts
from rankgroups._tools.selftest.facts import Facts
from rankgroups._tools.selftest.results import Failed
from rankgroups.errors import LayoutError

_LEAST_LOCAL_RANKS = 4
_PARTING_SECONDS = 5.0


class Absent(Failed):
    """Some ranks did not answer. ``answers`` are those of the others."""

    def __init__(self, message: str, missing_ranks: list[int], answers: list[Any]) -> None:
        super().__init__(message)
        self.missing_ranks, self.answers = missing_ranks, answers


class Job(Protocol):
    world_size: int
    #: Whether this process prints and writes the results.
    reports: bool
    #: The ranks that this process answers for.
    own: list[Facts]
    #: All ranks, once they have answered the roll call.
    ranks: list[Facts]
    #: Its connection to a launched job's store.
    connection: Connection | None

    def opened(self) -> contextlib.AbstractContextManager[None]: ...

    def gather(self, topic: str, answer: Callable[[Facts], Any], timeout: float) -> list[Any]:
        """Every rank's answer, which must be fit for JSON. Raises ``Absent`` at the timeout."""

    def runner(self, timeout: float) -> Runner: ...


def choose(device: str, ranks: int | None, init_method: str | None, timeout: float) -> Job:
    """Checks the arguments, and connects to nothing."""
    if init_method is not None or (ranks is None and launchers.has_peers()):
        return LaunchedJob(device, init_method, timeout)
    return LocalJob(device, ranks, timeout)


class LocalJob:
    reports = True
    connection: Connection | None = None

    def __init__(self, device: str, ranks: int | None, timeout: float) -> None:
        if ranks == 1:
            raise LayoutError("--ranks is 1, which leaves nothing to connect; pass 2 or more")
        launch.require_memory(ranks or _LEAST_LOCAL_RANKS)
        found = facts.survey(device, timeout)
        self.world_size = ranks or max(len(found.accelerators), _LEAST_LOCAL_RANKS)
        self.own = [found.for_rank(rank, rank, self.world_size) for rank in range(self.world_size)]
        self.ranks = self.own

    def opened(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def gather(self, topic: str, answer: Callable[[Facts], Any], timeout: float) -> list[Any]:
        return list(map(answer, self.own))

    def runner(self, timeout: float) -> Runner:
        return LocalRunner(timeout, 0)


class LaunchedJob:
    """It meets on plain store keys, so that it works when rankgroups' own check-in does not."""

    def __init__(self, device: str, init_method: str | None, timeout: float) -> None:
        self._rank, self.world_size = own = endpoint.position(init_method or "env://", None, None)
        address = os.environ.get("MASTER_ADDR") or launchers.step_address(*own).get("MASTER_ADDR")
        if not (init_method or address):
            raise LayoutError(
                "a launcher started this process, but MASTER_ADDR is not set; pass --init-method "
                "tcp://HOST:PORT with rank 0's host, or --ranks to test this host alone"
            )
        place = endpoint.parse(init_method or "env://", position=own)
        if not isinstance(place, endpoint.TcpEndpoint) or place.port == 0:
            raise LayoutError(f"ranks cannot meet at {place}; pass --init-method tcp://HOST:PORT")
        if self.world_size == 1:
            raise LayoutError("the job has 1 rank; start 2 or more, or leave out --init-method")
        self._place, self._timeout, self.reports = place, timeout, self._rank == 0
        limit, position = timedelta(seconds=timeout), (self._rank, self.world_size, place)
        self._world = arguments.new_world(position, "gloo", limit, limit)
        self._connection = self._world.connection
        self.connection: Connection | None = self._connection
        local = launchers.local_rank(self._rank)
        on_host = None if local is None else launchers.local_size(*own)
        found = facts.survey(device, timeout)
        self.own = [found.for_rank(self._rank, self._rank if local is None else local, on_host)]
        self.ranks: list[Facts] = []
        self._present = self.world_size

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        opening = CheckIn("", "selftest", makes_world=True, is_local=True)
        pipeline.run(self._world, opening, None, Clock(self._timeout))
        # From here on the store is served, so every child is a client, as under torchrun.
        os.environ.update(
            RANK=str(self._rank),
            WORLD_SIZE=str(self.world_size),
            MASTER_ADDR=self._place.host,
            MASTER_PORT=str(self._place.port),
            TORCHELASTIC_USE_AGENT_STORE="True",
        )
        try:
            # torchrun's store outlives its workers, so each run keeps its keys apart.
            run = self._connection.store.add(f"rankgroups/selftest/runs/{self._rank}", 1)
            self._prefix = f"rankgroups/selftest/{run}"
            self._store = dist.PrefixStore(self._prefix, self._connection.store)
            yield
            self._part()
        except dist.DistError as error:
            raise Failed(
                f"rank {self._rank} stopped hearing from the store at {self._place} or from "
                f"another rank, and cannot tell which: {str(error).splitlines()[0]}\n"
                "  See the launcher's log for a process that ended."
            ) from None

    def gather(self, topic: str, answer: Callable[[Facts], Any], timeout: float) -> list[Any]:
        store, line = self._store, json.dumps([self._rank, answer(self.own[0])])
        store.append(topic, line + "\n")  # type: ignore[attr-defined]
        if store.add(f"{topic}/count", 1) != self.world_size:
            _wait(lambda: store.check([f"{topic}/closed"]), timeout)
        # The first to stop waiting decides for all how many answers count.
        counted = store.compare_set(f"{topic}/closed", "", str(store.add(f"{topic}/count", 0)))
        lines = (peek(store, topic) or b"").splitlines()[: int(counted)]
        found = dict(map(json.loads, lines))
        answers, self._present = [found[rank] for rank in sorted(found)], len(found)
        if missing := [rank for rank in range(self.world_size) if rank not in found]:
            # Without rank 0 nobody would print the failure.
            self.reports |= 0 in missing and self._rank == min(found)
            known = [own for own in self.ranks if own.rank not in found]
            absent = facts.who(known) if known else _core.rank_phrase(missing)
            raise Absent(
                f"{absent} did not answer within {timeout:g} s.\n"
                f"Check that each process is running and can reach the store at {self._place}.",
                missing,
                answers,
            )
        return answers

    def runner(self, timeout: float) -> Runner:
        return _PrefixedRunner(self._prefix, timeout)

    def _part(self) -> None:
        """Rank 0 may be serving the store, so it leaves last."""
        with contextlib.suppress(dist.DistError):
            self._store.add("parted", 1)
            if self._rank == 0:
                _wait(lambda: self._store.add("parted", 0) >= self._present, _PARTING_SECONDS)


class _PrefixedRunner(ClusterRunner):
    def __init__(self, prefix: str, timeout: float) -> None:
        self._prefix = prefix
        super().__init__(timeout)

    def _connect(self) -> dist.Store:
        return dist.PrefixStore(self._prefix, super()._connect())


def _wait(is_done: Callable[[], bool], timeout: float) -> None:
    """Polls, because a wait in the store ignores Ctrl-C."""
    start = time.monotonic()
    while not is_done() and (waited := time.monotonic() - start) < timeout:
        time.sleep(min(0.01 + waited / 10, 0.5))
