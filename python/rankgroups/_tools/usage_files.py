"""Reads what the ranks have saved of their groups' use in a ``RANKGROUPS_REPORT_DIR``."""

import json
import math
import types
import typing
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rankgroups._core import MAX_WORLD_SIZE
from rankgroups._groups.saved_usage import FORMAT, VERSION, SavedUsage
from rankgroups._tools.arrivals import lines_of
from rankgroups.errors import LayoutError


def load(folder: str, helpers: set[tuple[str, int]]) -> tuple[list[SavedUsage], list[str]]:
    """Those of the job's latest world by ascending rank, and where the lines are that could not be
    read. ``helpers`` are the hosts and pids of the processes whose worlds are not the job's.
    """
    skipped = {f"{quote(host, safe='')}-{pid}" for host, pid in helpers}
    try:
        read = {
            f"line {number} of {str(path)!r}": _usage(line, path)
            for path in sorted(filter(Path.is_file, Path(folder).glob("*.usage.json")))
            if path.name.rpartition("-")[0] not in skipped
            for number, line in enumerate(lines_of(path), 1)
            if line.strip()
        }
    except OSError as error:
        raise LayoutError(f"cannot read {error.filename}: {error.strerror}") from None
    found = sorted(filter(None, read.values()), key=lambda usage: usage.began)
    by_rank = {
        usage.rank: usage
        for usage in found
        if (usage.world, usage.world_size) == (found[-1].world, found[-1].world_size)
    }
    damaged = [place for place, usage in read.items() if usage is None]
    return [by_rank[rank] for rank in sorted(by_rank)], damaged


def _usage(line: str, path: Path) -> SavedUsage | None:
    try:
        entry = json.loads(line)
        if entry["format"] != FORMAT:
            return None
        if (version := entry["version"]) == VERSION:
            usage: SavedUsage = _as(SavedUsage, entry)
            is_sound = usage.rank < usage.world_size <= MAX_WORLD_SIZE
            return usage if is_sound and math.isfinite(usage.began) else None
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    raise LayoutError(
        f"{path} is version {version!r}, and this release reads {VERSION}; upgrade it"
    )


def _as(kind: Any, value: Any) -> Any:
    """Raises unless the value has the type's shape. Counts fit 64 bits."""
    if is_dataclass(kind) and isinstance(kind, type):
        given = [field for field in fields(kind) if field.name in value]
        return kind(**{field.name: _as(field.type, value[field.name]) for field in given})
    if isinstance(kind, types.UnionType):
        return None if value is None else _as(typing.get_args(kind)[0], value)
    if type(value) is not (typing.get_origin(kind) or kind) or (
        kind is int and not 0 <= value < 1 << 64
    ):
        raise TypeError(kind)
    return [_as(typing.get_args(kind)[0], item) for item in value] if type(value) is list else value
