"""Reads the lines that ranks have written to a ``RANKGROUPS_REPORT_DIR``."""

import json
from dataclasses import dataclass, field, fields
from datetime import timedelta
from pathlib import Path
from typing import Any

from rankgroups._core import MAX_WORLD_SIZE
from rankgroups._runtime.report import JOURNAL_FORMAT, JOURNAL_VERSION
from rankgroups.errors import LayoutError

#: In seconds, the year 2242.
_LATEST = 1 << 33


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
    #: In a call that makes a world: the pids of the writer's parent, and so on up.
    ancestors: list[int] = field(default_factory=list)
    #: The launcher's name for the writer's host and, from a few ranks, for all the world's.
    listed_as: str | None = None
    listed_hosts: list[str] = field(default_factory=list)
    #: ``None`` if the rank is still in the call, or was killed there.
    seconds: float | None = None
    outcome: str = "unfinished"
    phases: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    missing_ranks: list[int] = field(default_factory=list)
    missing_hosts: dict[str, list[int]] = field(default_factory=dict)


def load(folder: str) -> tuple[list[Visit], list[str]]:
    """The visits in the order of arrival, and where the lines are that could not be read."""
    visits: dict[tuple[object, ...], Visit] = {}
    damaged = []
    try:
        for path in sorted(filter(Path.is_file, Path(folder).glob("*.jsonl"))):
            for number, line in enumerate(lines_of(path), 1):
                if visit := _visit(line, path):
                    visits[visit.host, visit.pid, visit.call, visit.arrived] = visit
                elif line.strip():
                    damaged.append(f"line {number} of {str(path)!r}")
    except OSError as error:
        raise LayoutError(f"cannot read {error.filename}: {error.strerror}") from None
    if damaged and not visits:
        raise LayoutError(
            f"{damaged[0]} is cut short or holds an impossible value, and no other line can be "
            "read; copy the job's files again"
        )
    if not visits and (deeper := next(Path(folder).glob("*/*.jsonl"), None)):
        raise LayoutError(
            f"{folder!r} holds no reports, but {str(deeper.parent)!r} does; pass one job's folder, "
            "with the files of all its hosts directly in it"
        )
    if not visits:
        raise LayoutError(f"{folder!r} holds no reports; pass the job's RANKGROUPS_REPORT_DIR")
    return sorted(visits.values(), key=lambda visit: visit.arrived), damaged


def lines_of(path: Path) -> list[str]:
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data), "replace").splitlines()


def _visit(line: str, path: Path) -> Visit | None:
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
    pids = [visit.pid, *visit.ancestors]
    times = [visit.arrived, visit.seconds or 0, *visit.phases.values()]
    texts = [
        visit.call,
        visit.subject,
        visit.host,
        visit.outcome,
        visit.world or "",
        visit.error or "",
        visit.listed_as or "",
        *visit.listed_hosts,
    ]
    return (
        visit.size > 0
        and all(type(rank) is int and 0 <= rank <= MAX_WORLD_SIZE for rank in [*ranks, *pids])
        and all(abs(time) < _LATEST for time in times)
        and 0 <= visit.timeout <= timedelta.max.total_seconds()
        and all(isinstance(text, str) for text in texts)
    )
