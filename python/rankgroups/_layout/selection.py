"""Which groups a setting such as ``lazy`` applies to."""

import hashlib
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, cast
from urllib.parse import quote, unquote

from rankgroups._layout import values
from rankgroups.errors import LayoutError

WORLD = "world"

_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
_SHAPE = re.compile(r"size\d+(\.(stride\d+|[0-9a-f]{8}))?\.\d+")


class Selection(NamedTuple):
    #: ``None`` for all.
    only: frozenset[str] | None
    without: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return self.only is None or bool(self.only - self.without)

    def has(self, *labels: str) -> bool:
        """Whether it takes a group that goes by all these labels."""
        is_named = self.only is None or not self.only.isdisjoint(labels)
        return is_named and self.without.isdisjoint(labels)

    @property
    def labels(self) -> frozenset[str]:
        return (self.only or frozenset()) | self.without

    def __str__(self) -> str:
        if not self.labels:
            return str(self.only is None)
        return str([*sorted(self.only or ()), *(f"-{label}" for label in sorted(self.without))])


ALL, NONE = Selection(None), Selection(frozenset())


def _of(named: Iterable[str], without: Iterable[str], is_all: bool = False) -> Selection:
    only, left_out = frozenset(named), frozenset(without)
    return Selection(None if is_all or (left_out and not only) else only, left_out)


def from_text(text: str, variable: str) -> Selection:
    """As ``to_text`` writes it. A first item of 1 stands for all."""
    if text.lower() in ("", *_OFF):
        return NONE
    items = [item.strip() for item in text.split(",")]
    is_all = items[0].lower() in _ON
    items = items[is_all:]
    if any(item in ("", "-") or item.removeprefix("-").isdecimal() for item in items):
        raise LayoutError(
            f"{variable} is {text!r}; set it to 0, to 1, to a list of labels such as "
            "world,mesh_dp, or to a list of those to leave out such as -mesh_pp"
        )
    named = (unquote(item) for item in items if not item.startswith("-"))
    return _of(named, (unquote(item[1:]) for item in items if item.startswith("-")), is_all)


def to_text(labels: Iterable[str]) -> str:
    """For a variable. What would not read as a label is percent-encoded, as in a URL."""

    def written(label: str) -> str:
        text = quote(label, safe=":/@", errors="backslashreplace")
        is_misread = text.startswith("-") or text.isdecimal() or text.lower() in (*_ON, *_OFF)
        return f"%{ord(text[0]):02X}{text[1:]}" if is_misread else text

    return ",".join(map(written, sorted(labels))) or "0"


def from_argument(given: object, name: str, known: Collection[str]) -> Selection:
    if isinstance(given, bool):
        return ALL if given else NONE
    items = list(cast(Iterable[object], given)) if values.is_collection(given) else [None]
    named: list[str] = []
    without: list[str] = []
    for item in items:
        if not isinstance(item, str):
            raise LayoutError(
                f'{name} is {given!r}; pass True, or a list of labels such as ["world"] or ["-pp"]'
            )
        label = item if is_known(item, known) else item.removeprefix("-")
        if not is_known(label, known):
            raise LayoutError(f'{name} names {label!r}; use "world", or a label of the layout')
        (named if label == item else without).append(label)
    return _of(named, without)


def shape_label(ranks: Sequence[int], number: int) -> str:
    """For a group without a label, which ``number`` earlier groups of the same ranks precede. The
    groups along one axis of a mesh have one.
    """
    if len(ranks) == 1:
        return f"size1.{number}"
    ascending = sorted(ranks)
    offsets = [rank - ascending[0] for rank in ascending]
    if offsets == list(range(0, offsets[1] * len(ranks), offsets[1])):
        return f"size{len(ranks)}.stride{offsets[1]}.{number}"
    return f"size{len(ranks)}.{hashlib.sha256(str(offsets).encode()).hexdigest()[:8]}.{number}"


def numbered(label: str, number: int) -> str:
    """For one of several groups that have the same label and ranks."""
    return f"{label}@{number}"


def is_known(label: str, known: Collection[str]) -> bool:
    """Which shapes occur, no one rank can tell."""
    plain = re.sub(r"@\d+$", "", label)
    return label in known or plain in known or plain == WORLD or bool(_SHAPE.fullmatch(plain))
