"""Reads the files in a ``RANKGROUPS_REPORT_DIR``, and puts the ranks' lines together by attempt."""

import json
from collections import defaultdict
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from rankgroups.errors import LayoutError
from rankgroups.report import JOURNAL_FORMAT, JOURNAL_VERSION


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
        for path in sorted(Path(folder).glob("*.jsonl")):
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
            return Visit(**{f.name: entry[f.name] for f in fields(Visit) if f.name in entry})
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    raise LayoutError(
        f"{path} is version {version!r}, and this release reads {JOURNAL_VERSION}; upgrade it"
    )


def _attempts(visits: list[Visit]) -> list[Attempt]:
    """An attempt ends when a rank comes a second time, or when all before have left."""
    attempts: list[Attempt] = []
    latest: dict[tuple[str | None, str], tuple[Attempt, set[int], float]] = {}
    for visit in visits:
        attempt, ranks, end = latest.get((visit.world, visit.call), (Attempt([]), set(), 0.0))
        if visit.rank in ranks or visit.arrived > end:
            attempt, ranks, end = Attempt([]), set(), 0.0
            attempts.append(attempt)
        attempt.visits.append(visit)
        ranks.add(visit.rank)
        # Hosts' clocks differ, so only a failure's end is sure to come before the next arrival.
        stay = visit.seconds if visit.error and visit.seconds is not None else visit.timeout
        latest[visit.world, visit.call] = attempt, ranks, max(end, visit.arrived + stay)
    return attempts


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
