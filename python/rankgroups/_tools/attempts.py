"""Reads the files in a ``RANKGROUPS_REPORT_DIR``, and puts the ranks' lines together by attempt."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from rankgroups._core import MAX_WORLD_SIZE
from rankgroups._runtime.report import JOURNAL_FORMAT, JOURNAL_VERSION
from rankgroups.errors import LayoutError


@dataclass
class Visit:
    """One rank's part in one call."""

    world: str | None
    call: str
    subject: str
    size: int
    #: A list, "all", or ``None`` where it is left to the leader's line.
    members: list[int] | str | None
    rank: int
    host: str
    pid: int
    neighbours: list[int]
    arrived: float
    timeout: float
    #: ``None`` if the rank is still in the call, or was killed there.
    seconds: float | None = None
    outcome: str = "unfinished"
    phases: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    missing_ranks: list[int] = field(default_factory=list)
    missing_hosts: dict[str, list[int]] = field(default_factory=dict)


@dataclass
class Attempt:
    #: In the order of arrival.
    visits: list[Visit]
    #: The ranks at fault. An unknown host has an empty name.
    missing_hosts: dict[str, list[int]] = field(default_factory=dict)

    @property
    def began(self) -> float:
        return self.visits[0].arrived

    @property
    def seconds(self) -> float:
        return max(visit.arrived + (visit.seconds or 0) for visit in self.visits) - self.began

    @property
    def verdict(self) -> Visit:
        """A visit that failed, or else one that did not finish, or else the first."""
        return max(self.visits, key=lambda visit: (visit.error is not None, visit.outcome != "ok"))

    @property
    def missing_ranks(self) -> list[int]:
        return sorted(rank for ranks in self.missing_hosts.values() for rank in ranks)


def load(folder: str) -> tuple[list[Attempt], int]:
    """The attempts, oldest first, and the number of lines that could not be read."""
    visits: dict[tuple[object, ...], Visit] = {}
    damaged = 0
    try:
        for path in sorted(filter(Path.is_file, Path(folder).glob("*.jsonl"))):
            for line in path.read_bytes().splitlines():
                if (visit := _visit(line, path)) is None:
                    damaged += 1
                else:
                    visits[visit.host, visit.pid, visit.call, visit.arrived] = visit
    except OSError as error:
        raise LayoutError(f"cannot read {error.filename}: {error.strerror}") from None
    if not visits:
        raise LayoutError(f"{folder!r} holds no reports; pass the job's RANKGROUPS_REPORT_DIR")
    attempts = _attempts(sorted(visits.values(), key=lambda visit: visit.arrived))
    hosts: dict[int, str] = {}
    for attempt in attempts:
        _find_the_missing(attempt, hosts)
    return attempts, damaged


def _visit(line: bytes, path: Path) -> Visit | None:
    try:
        entry: dict[str, Any] = json.loads(line)
        if entry["format"] != JOURNAL_FORMAT:
            return None
        version = entry["version"]
        if version == JOURNAL_VERSION:
            visit = Visit(**{f.name: entry[f.name] for f in fields(Visit) if f.name in entry})
            return visit if _is_sound(visit) else None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    raise LayoutError(
        f"{path} is version {version!r}, and this release reads {JOURNAL_VERSION}; upgrade it"
    )


def _is_sound(visit: Visit) -> bool:
    """It may raise too, for a field of the wrong shape."""
    listed = [] if visit.members in ("all", None) else visit.members or []
    ranks = [visit.rank, visit.size, *listed, *visit.neighbours, *visit.missing_ranks]
    ranks += [rank for own in visit.missing_hosts.values() for rank in own]
    times = [visit.arrived, visit.timeout, visit.seconds or 0, *visit.phases.values()]
    texts = [
        visit.call,
        visit.subject,
        visit.host,
        visit.outcome,
        visit.world or "",
        visit.error or "",
    ]
    return (
        all(type(rank) is int and 0 <= rank <= MAX_WORLD_SIZE for rank in [*ranks, visit.pid])
        and all(map(math.isfinite, times))
        and all(isinstance(text, str) for text in texts)
    )


def _attempts(visits: list[Visit]) -> list[Attempt]:
    """An attempt ends when a rank comes a second time, or when all before have left."""
    attempts: list[Attempt] = []
    restarts: list[tuple[Attempt, Attempt]] = []
    latest: dict[tuple[str | None, str], tuple[Attempt, set[int], float]] = {}
    for visit in visits:
        attempt, ranks, end = latest.get((visit.world, visit.call), (Attempt([]), set(), 0.0))
        if visit.rank in ranks or visit.arrived > end:
            earlier, attempt = attempt, Attempt([])
            restarts += [(earlier, attempt)] * (visit.rank in ranks)
            ranks, end = set(), 0.0
            attempts.append(attempt)
        attempt.visits.append(visit)
        ranks.add(visit.rank)
        # Hosts' clocks differ, so only a failure's end is sure to come before the next arrival.
        stay = visit.seconds if visit.error and visit.seconds is not None else visit.timeout
        latest[visit.world, visit.call] = attempt, ranks, max(end, visit.arrived + stay)
    for earlier, later in restarts:
        _move_early_comers(earlier, later)
    return sorted(attempts, key=lambda attempt: attempt.began)


def _move_early_comers(earlier: Attempt, restart: Attempt) -> None:
    """A rank that a killed attempt lacked may come first after the restart, and then looks like a
    latecomer to the dead attempt. The restart is taken to lie in the longest gap between arrivals.
    """
    settled = {visit.rank for visit in restart.visits} | set(restart.verdict.missing_ranks)
    visits = earlier.visits
    last = max((i for i, visit in enumerate(visits) if visit.rank in settled), default=0)
    if visits[last].seconds is None:
        times = [*(visit.arrived for visit in visits), restart.began]
        cut = max(range(last + 1, len(times)), key=lambda i: times[i] - times[i - 1])
        earlier.visits, restart.visits = visits[:cut], visits[cut:] + restart.visits


def _find_the_missing(attempt: Attempt, known: dict[int, str]) -> None:
    """``known`` gathers the hosts of the job's ranks from attempt to attempt."""
    verdict, visits = attempt.verdict, attempt.visits
    # A group between jobs numbers its ranks for itself.
    hosts = {} if verdict.subject.startswith("connect_group") else known
    hosts.update({rank: visit.host for visit in visits for rank in visit.neighbours})
    hosts.update({rank: host for host, own in verdict.missing_hosts.items() for rank in own})
    hosts.update({visit.rank: visit.host for visit in visits})
    missing = set(verdict.missing_ranks)
    if verdict.outcome != "ok" and not missing:
        members = next((visit.members for visit in visits if visit.members), [])
        everyone = range(verdict.size) if isinstance(members, str) else members
        missing = set(everyone) - {visit.rank for visit in visits}
    by_host = defaultdict(list)
    for rank in sorted(missing):
        by_host[hosts.get(rank, "")].append(rank)
    attempt.missing_hosts = dict(by_host)
