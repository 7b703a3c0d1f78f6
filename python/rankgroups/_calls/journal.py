"""What ``RANKGROUPS_REPORT_DIR`` keeps: a line of JSON as a rank enters a call and leaves it.

The first is there for a job that is killed while it is stuck.
"""

import contextlib
import functools
import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rankgroups._calls.requests import CheckIn
from rankgroups._calls.world import World
from rankgroups._core import Clock, getenv
from rankgroups._layout import environment
from rankgroups.errors import StartupTimeout

# In a larger call only the leader lists the members: all of them doing so would be quadratic.
_LISTED_BY_ALL = 64
_NOT_KEPT = contextlib.nullcontext()

_log = logging.getLogger("rankgroups")
_unwritable: set[str] = set()


def lists(members: Sequence[int], rank: int) -> bool:
    return len(members) <= _LISTED_BY_ALL or rank == min(members)


def is_kept() -> bool:
    return bool(getenv("RANKGROUPS_REPORT_DIR"))


def recording(world: World, call: CheckIn, clock: Clock) -> contextlib.AbstractContextManager[None]:
    return _recording(world, call, clock) if is_kept() else _NOT_KEPT


@contextlib.contextmanager
def _recording(world: World, call: CheckIn, clock: Clock) -> Iterator[None]:
    leave = enter(world, call, clock)
    try:
        yield
    except BaseException as error:
        leave(error)
        raise
    leave(None)


def enter(world: World, call: CheckIn, clock: Clock) -> Callable[[BaseException | None], None]:
    """Writes the first line. Returns what writes the second, given the call's error if any."""
    listed, rank = call.members, world.rank
    epoch = None if call.makes_world else world.epoch
    entry = {
        "format": environment.JOURNAL_FORMAT,
        "version": environment.JOURNAL_VERSION,
        "world": None if epoch is None else f"{epoch:016x}",
        "call": call.key,
        "subject": call.subject,
        "size": world.size if listed is None else len(listed),
        "members": "all" if listed is None else listed if lists(listed, rank) else None,
        "rank": rank,
        "host": world.host,
        "pid": os.getpid(),
        "neighbours": list(world.launch.neighbours) if epoch is None else [],
        "arrived": time.time(),
        "timeout": clock.timeout,
    }
    if call.makes_world:
        # They show whether this process is the helper of another world's rank.
        entry["ancestors"] = list(environment.ancestors())
    if call.makes_world and (hosts := world.launch.hosts):
        entry["listed_as"], last = hosts.own, world.size - 1
        # All ranks doing so would be quadratic, and any one of them may be missing.
        if rank in (0, last // 2, last):
            entry["listed_hosts"] = hosts.all
    _write(entry)
    return functools.partial(_leave, entry, clock)


def _leave(entry: dict[str, Any], clock: Clock, error: BaseException | None) -> None:
    timeout = error if isinstance(error, StartupTimeout) else StartupTimeout("")
    ending = {
        "seconds": time.time() - entry["arrived"],
        "phases": clock.phases,
        "outcome": "ok" if error is None else type(error).__name__,
        "error": None if error is None else str(error),
        "missing_ranks": timeout.missing_ranks,
        "missing_hosts": timeout.missing_hosts,
    }
    _write(entry | ending)


def _write(entry: dict[str, Any]) -> None:
    append(entry["host"], f"{entry['pid']}.jsonl", json.dumps(entry))


def append(host: str, name: str, line: str) -> None:
    folder = getenv("RANKGROUPS_REPORT_DIR")
    try:
        os.makedirs(folder, exist_ok=True)
        with Path(folder, f"{quote(host, safe='')}-{name}").open("a") as file:
            file.write(f"{line}\n")
    except OSError as error:
        if folder not in _unwritable:
            _unwritable.add(folder)
            _log.warning(
                "no report is kept in RANKGROUPS_REPORT_DIR=%r: %s. Name a folder that every rank "
                "can write to.",
                *(folder, error.strerror),
            )
