"""What ``RANKGROUPS_REPORT_DIR`` keeps: a line of JSON as a rank enters a call and leaves it.

The first is there for a job that is killed while it is stuck.
"""

import contextlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

from rankgroups._calls.report import JOURNAL_FORMAT, JOURNAL_VERSION
from rankgroups._calls.request import Request
from rankgroups._core import Clock, getenv
from rankgroups.errors import StartupTimeout

# In a larger call only the leader lists the members: all of them doing so would be quadratic.
_LISTED_BY_ALL = 64

_Result = TypeVar("_Result")

_log = logging.getLogger("rankgroups")
_unwritable: set[str] = set()


def lists(members: Sequence[int], rank: int) -> bool:
    return len(members) <= _LISTED_BY_ALL or rank == min(members)


def recording(request: Request, clock: Clock, call: Callable[[], _Result]) -> _Result:
    if not getenv("RANKGROUPS_REPORT_DIR"):
        return call()
    entry = _enter(request)
    try:
        result = call()
    except BaseException as error:
        _leave(entry, clock, error)
        raise
    _leave(entry, clock, None)
    return result


def _enter(request: Request) -> dict[str, Any]:
    listed, rank = request.members, request.world.rank
    epoch = None if request.makes_world else request.world.epoch
    entry = {
        "format": JOURNAL_FORMAT,
        "version": JOURNAL_VERSION,
        "world": None if epoch is None else f"{epoch:016x}",
        "call": request.key,
        "subject": request.subject,
        "size": request.world.size if listed is None else len(listed),
        "members": "all" if listed is None else listed if lists(listed, rank) else None,
        "rank": rank,
        "host": request.world.host,
        "pid": os.getpid(),
        "neighbours": list(request.neighbours),
        "arrived": time.time(),
        "timeout": request.startup_timeout.total_seconds(),
    }
    if request.makes_world:
        entry["ancestors"] = list(_ancestors())
    if hosts := request.host_list:
        entry["listed_as"], last = hosts.own, request.world.size - 1
        # All ranks doing so would be quadratic, and any one of them may be missing.
        if rank in (0, last // 2, last):
            entry["listed_hosts"] = hosts.all
    _write(entry)
    return entry


def _ancestors() -> Iterator[int]:
    """They show whether this process is the helper of another world's rank."""
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid:
            yield pid
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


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
