"""Converts what users pass into plain values, or says what is wrong with it."""

import math
import operator
import reprlib
import shlex
from collections.abc import Iterable, Mapping, Sequence, Set, Sized
from datetime import timedelta
from numbers import Real
from typing import Any

from rankgroups._core import MAX_WORLD_SIZE
from rankgroups.errors import LayoutError

Seconds = float | timedelta

# Longer timeouts overflow the nanosecond clocks below torch.
_LONGEST = timedelta(days=3650)
# torch counts in milliseconds, and reads zero as no limit.
_SHORTEST = timedelta(milliseconds=1)


def is_integer(value: Any) -> bool:
    try:
        operator.index(value)
    except TypeError:
        return False
    return not isinstance(value, bool)


def integer(value: Any, what: str) -> int:
    if type(value) is not int and not is_integer(value):
        raise LayoutError(f"{what} is {reprlib.repr(value)}, which is not an integer; pass an int")
    number = operator.index(value)
    if number.bit_length() > 62:
        raise LayoutError(f"{what} is {number}; a world has at most {MAX_WORLD_SIZE} ranks")
    return number


def is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _are_plain_ranks(ranks: Sequence[Any]) -> bool:
    return (
        0 < len(ranks) <= MAX_WORLD_SIZE
        and {*map(type, ranks)} == {int}
        and 0 <= min(ranks) <= max(ranks) < MAX_WORLD_SIZE
    )


def rank_tuple(values: Any) -> tuple[int, ...]:
    """Keeps the order, which is the group-rank order. A set has none, and is sorted."""
    if type(values) in (list, tuple) and _are_plain_ranks(values):
        return tuple(values)
    if not is_collection(values) or getattr(values, "ndim", 1) == 0:
        raise LayoutError(
            f"{reprlib.repr(values)} is not a tuple of ranks; write groups as in [(0, 1), (2, 3)]"
        )
    probe = values[: MAX_WORLD_SIZE + 1] if isinstance(values, range) else values
    if isinstance(probe, Sized) and len(probe) > MAX_WORLD_SIZE:
        raise LayoutError(
            f"{reprlib.repr(values)} is too long; a world has at most {MAX_WORLD_SIZE} ranks"
        )
    ranks = tuple(values)
    if not _are_plain_ranks(ranks):
        what = f"a rank in {reprlib.repr(ranks)}"
        ranks = tuple(integer(rank, what) for rank in ranks)
    return tuple(sorted(ranks)) if isinstance(values, Set) else ranks


def duration(value: object, what: str) -> timedelta | None:
    if value is None or (type(value) is timedelta and _SHORTEST <= value <= _LONGEST):
        return value
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if (
        isinstance(seconds, bool)
        or not isinstance(seconds, Real)
        or not 0 < float(seconds) < math.inf
    ):
        raise LayoutError(f"{what} is {value!r}; pass a positive number of seconds or a timedelta")
    return max(timedelta(seconds=min(float(seconds), _LONGEST.total_seconds())), _SHORTEST)


def by_host(placement: Iterable[tuple[str, Iterable[tuple[int, int]]]]) -> dict[str, list[int]]:
    """Spells out the runs in which the Rust core gives each host's ranks."""
    return {host: [r for a, b in runs for r in range(a, b + 1)] for host, runs in placement}


def shell_word(text: str) -> str:
    """For a command that is printed to be pasted."""
    return shlex.quote(printable(text))


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]


def printable(text: str) -> str:
    """A user's text for a terminal: what would move the cursor or start a line is escaped."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def label(text: str, what: str) -> str:
    """Bytes that are no UTF-8, as from a command line, cannot be sent to peers."""
    if text.encode(errors="replace").decode() != text:
        raise LayoutError(f"{what} {text!r} is not valid Unicode; write it in UTF-8")
    return text


def choice(value: str, what: str, allowed: tuple[str, ...]) -> str:
    if value not in allowed:
        raise LayoutError(f"{what}={value!r} is unknown; use one of {', '.join(allowed)}")
    return value
