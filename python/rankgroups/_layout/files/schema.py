"""Layout files: our own format, and M*'s deployment files."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from rankgroups import _core
from rankgroups._layout import values
from rankgroups._layout.files.document import Node, read
from rankgroups._layout.files.stray_keys import warnings_for
from rankgroups.errors import LayoutError

FORMAT_VERSION = 1

_INTEGER = re.compile(r"\s*([+-]?[0-9]{1,18})(\.0*)?\s*")


@dataclass(frozen=True)
class Entry:
    """A mesh if it has axes, and otherwise a group."""

    node: Node
    ranks: tuple[int, ...] | None
    axes: dict[str, int] | None = None
    label: str | None = None
    host_only: bool = False

    def located(self) -> contextlib.AbstractContextManager[None]:
        """Adds this entry's place in the file to the errors raised within it."""
        return _located(self.node)


@dataclass(frozen=True)
class Contents:
    entries: list[Entry]
    #: A deployment file also names ranks that are in no group.
    least_world: int = 1
    warnings: list[str] = field(default_factory=list)


def read_layout(path: str | os.PathLike[str]) -> Contents:
    root = read(path)
    if not isinstance(root.value, dict) or not root.value.keys() & {
        "meshes",
        "groups",
        "node_groups",
    }:
        raise root.error("this is no layout; give it `meshes`, `groups`, or M*'s `node_groups`")
    if "node_groups" in root.value:
        nodes = _items(root.value["node_groups"], "node_groups")
        parts = list(map(_deployment_entry, nodes))
        entries = [entry for part in parts for entry in part.entries]
        least_world = max((part.least_world for part in parts), default=1)
        return Contents(entries, least_world, warnings_for(root.value, nodes))
    fields = _fields(root, "the file", allowed=("version", "meshes", "groups"))
    if (
        "version" in fields
        and (version := _integer(fields["version"], "version")) != FORMAT_VERSION
    ):
        raise fields["version"].error(
            f"version {version} is unknown; write {FORMAT_VERSION}, or upgrade rankgroups"
        )
    meshes = map(_mesh, _items(fields["meshes"], "meshes")) if "meshes" in fields else ()
    groups = map(_group, _items(fields["groups"], "groups")) if "groups" in fields else ()
    return Contents([*meshes, *groups])


def _mesh(node: Node) -> Entry:
    fields = _fields(node, "a mesh", ("axes",), ("axes", "ranks", "host_only"))
    axes = {
        axis: _integer(size, values.printable(axis))
        for axis, size in _fields(fields["axes"], "axes").items()
    }
    if "ranks" in axes:
        raise fields["axes"].error("an axis cannot be named `ranks`; put ranks beside axes")
    ranks = _ranks(fields["ranks"]) if "ranks" in fields else None
    return Entry(node, ranks, axes, host_only=_host_only(fields))


def _group(node: Node) -> Entry:
    fields = {"ranks": node}
    if not isinstance(node.value, list):
        fields = _fields(node, "a group", ("ranks",), ("ranks", "label", "host_only"))
    ranks, host_only = _ranks(fields["ranks"]), _host_only(fields)
    label = _text(fields["label"], "label") if "label" in fields else None
    return Entry(node, ranks, label=label, host_only=host_only)


def _deployment_entry(node: Node) -> Contents:
    """Consecutive instances, each a row-major ``[sp][tp]`` grid. As in M*, a tuple gets one group
    whichever nodes and axes use it, and a single rank gets none.
    """
    fields = _fields(node, "an entry of node_groups", ("node_names", "ranks"))
    _items(fields["node_names"], "node_names")
    ranks = _ranks(fields["ranks"])
    tp, sp = (_size(fields, name) for name in ("tp_size", "sp_size"))
    if not ranks or len(ranks) % (tp * sp):
        raise fields["ranks"].error(
            f"{len(ranks)} ranks do not make whole instances of tp_size {tp} x sp_size {sp}; "
            f"list a multiple of {tp * sp}"
        )
    with _located(fields["ranks"]):
        _core.Layout([], [(None, ranks, False)])
    rows = [ranks[start : start + tp] for start in range(0, len(ranks), tp)]
    instances = [ranks[start : start + tp * sp] for start in range(0, len(ranks), tp * sp)]
    columns = [instance[column::tp] for instance in instances for column in range(tp)]
    return Contents([Entry(node, line) for line in rows + columns if len(line) > 1], max(ranks) + 1)


@contextlib.contextmanager
def _located(node: Node) -> Iterator[None]:
    try:
        yield
    except LayoutError as error:
        raise node.error(str(error)) from None


def _fields(
    node: Node, what: str, required: tuple[str, ...] = (), allowed: tuple[str, ...] | None = None
) -> dict[str, Node]:
    """Where the keys are known, one with no value counts as absent."""
    if not isinstance(node.value, dict):
        raise node.error(f"{what} is {_shown(node)}; write it as a mapping")
    for key, value in node.value.items():
        if allowed is not None and key not in allowed:
            raise value.error(f"{what} has the unknown key {key!r}; use {', '.join(allowed)}")
    if not required and allowed is None:
        return node.value
    fields = {key: value for key, value in node.value.items() if value.value is not None}
    for key in required:
        if key not in fields:
            raise node.error(f"{what} has no `{key}`; add it")
    return fields


def _items(node: Node, what: str) -> list[Node]:
    if not isinstance(node.value, list):
        raise node.error(f"{what} is {_shown(node)}; write it as a list, in [brackets]")
    return node.value


def _ranks(node: Node) -> tuple[int, ...]:
    return tuple(_integer(item, "a rank") for item in _items(node, "ranks"))


def _integer(node: Node, what: str) -> int:
    if isinstance(node.value, str) and (match := _INTEGER.fullmatch(node.value)):
        return int(match[1])
    raise node.error(f"{what} is {_shown(node)}; write a whole number")


def _size(fields: dict[str, Node], name: str) -> int:
    size = _integer(fields[name], name) if name in fields else 1
    if size < 1:
        raise fields[name].error(f"{name} is {size}; use 1 or more")
    return size


def _text(node: Node, what: str) -> str:
    if not isinstance(node.value, str):
        raise node.error(f"{what} is {_shown(node)}; write it as text")
    return node.value.strip()


def _host_only(fields: dict[str, Node]) -> bool:
    word = _text(fields["host_only"], "host_only").lower() if "host_only" in fields else "false"
    if word not in ("true", "yes", "on", "false", "no", "off"):
        raise fields["host_only"].error(f"host_only is {word!r}; write true or false")
    return word in ("true", "yes", "on")


def _shown(node: Node) -> str:
    if isinstance(node.value, str):
        return repr(node.value[:40])
    if node.value is None:
        return "empty"
    return "a list" if isinstance(node.value, list) else "a mapping"
