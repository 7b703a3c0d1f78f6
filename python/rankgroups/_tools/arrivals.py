"""Reads the lines that ranks have written to a ``RANKGROUPS_REPORT_DIR``."""

import json
from dataclasses import dataclass, field, fields
from datetime import timedelta
from pathlib import Path
from typing import Any

from rankgroups._core import MAX_WORLD_SIZE
from rankgroups._layout.environment import JOURNAL_FORMAT, JOURNAL_VERSION
from rankgroups.errors import LayoutError

#: In seconds, the year 2242.
_LATEST = 1 << 33


@dataclass
class Arrival:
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


def load(folder: str) -> tuple[list[Arrival], list[str]]:
    """The arrivals, earliest first, and where the lines are that could not be read."""
    arrivals: dict[tuple[object, ...], Arrival] = {}
    damaged = []
    try:
        for path in sorted(filter(Path.is_file, Path(folder).glob("*.jsonl"))):
            for number, line in enumerate(lines_of(path), 1):
                if arrival := _arrival(line, path):
                    arrivals[arrival.host, arrival.pid, arrival.call, arrival.arrived] = arrival
                elif line.strip():
                    damaged.append(f"line {number} of {str(path)!r}")
    except OSError as error:
        raise LayoutError(f"cannot read {error.filename}: {error.strerror}") from None
    if damaged and not arrivals:
        raise LayoutError(
            f"{damaged[0]} is cut short or holds an impossible value, and no other line can be "
            "read; copy the job's files again"
        )
    if not arrivals and (deeper := next(Path(folder).glob("*/*.jsonl"), None)):
        raise LayoutError(
            f"{folder!r} holds no reports, but {str(deeper.parent)!r} does; pass one job's folder, "
            "with the files of all its hosts directly in it"
        )
    if not arrivals:
        raise LayoutError(f"{folder!r} holds no reports; pass the job's RANKGROUPS_REPORT_DIR")
    return sorted(arrivals.values(), key=lambda arrival: arrival.arrived), damaged


def lines_of(path: Path) -> list[str]:
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data), "replace").splitlines()


def _arrival(line: str, path: Path) -> Arrival | None:
    try:
        entry: dict[str, Any] = json.loads(line)
        if entry["format"] != JOURNAL_FORMAT:
            return None
        version = entry["version"]
        if version == JOURNAL_VERSION:
            arrival = Arrival(**{f.name: entry[f.name] for f in fields(Arrival) if f.name in entry})
            return arrival if _is_sound(arrival) else None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    raise LayoutError(
        f"{path} is version {version!r}, and this release reads {JOURNAL_VERSION}; upgrade it"
    )


def _is_sound(arrival: Arrival) -> bool:
    """It may raise too, for a field of the wrong shape."""
    listed = [] if arrival.members in ("all", None) else arrival.members or []
    ranks = [arrival.rank, arrival.size, *listed, *arrival.neighbours, *arrival.missing_ranks]
    ranks += [rank for own in arrival.missing_hosts.values() for rank in own]
    pids = [arrival.pid, *arrival.ancestors]
    times = [arrival.arrived, arrival.seconds or 0, *arrival.phases.values()]
    texts = [
        arrival.call,
        arrival.subject,
        arrival.host,
        arrival.outcome,
        arrival.world or "",
        arrival.error or "",
        arrival.listed_as or "",
        *arrival.listed_hosts,
    ]
    return (
        arrival.size > 0
        and all(type(rank) is int and 0 <= rank <= MAX_WORLD_SIZE for rank in [*ranks, *pids])
        and all(abs(time) < _LATEST for time in times)
        and 0 <= arrival.timeout <= timedelta.max.total_seconds()
        and all(isinstance(text, str) for text in texts)
    )
