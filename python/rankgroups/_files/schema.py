"""Layout files: our own format, and M*'s deployment files."""

import contextlib
import os
import re
from collections.abc import Iterator

from rankgroups._files.document import Node, read
from rankgroups.errors import LayoutError
from rankgroups.layout import Layout, Mesh

FORMAT_VERSION = 1

_INTEGER = re.compile(r"\s*([+-]?[0-9]{1,18})(\.0*)?\s*")


def read_layout(path: str | os.PathLike[str]) -> Layout:
    root = read(path)
    if not isinstance(root.value, dict) or not root.value.keys() & {
        "meshes",
        "groups",
        "node_groups",
    }:
        raise root.error("this is no layout; give it `meshes`, `groups`, or M*'s `node_groups`")
    if "node_groups" in root.value:
        return Layout(*map(_deployment_entry, _items(root.value["node_groups"], "node_groups")))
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
    return Layout(*meshes, *groups)


def _mesh(node: Node) -> Layout:
    fields = _fields(node, "a mesh", ("axes",), ("axes", "ranks", "host_only"))
    axes = {axis: _integer(size, axis) for axis, size in _fields(fields["axes"], "axes").items()}
    if "ranks" in axes:
        raise fields["axes"].error("an axis cannot be named `ranks`; put ranks beside axes")
    ranks = _ranks(fields["ranks"]) if "ranks" in fields else None
    with _located(node):
        mesh = Mesh(ranks, **axes)
    return Layout(host_only=mesh) if _host_only(fields) else Layout(mesh)


def _group(node: Node) -> Layout:
    fields = {"ranks": node}
    if not isinstance(node.value, list):
        fields = _fields(node, "a group", ("ranks",), ("ranks", "label", "host_only"))
    ranks, host_only = _ranks(fields["ranks"]), _host_only(fields)
    label = _text(fields["label"], "label") if "label" in fields else None
    with _located(node):
        group = Layout(ranks if label is None else {label: ranks})
    return Layout(host_only=group) if host_only else group


def _deployment_entry(node: Node) -> Layout:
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
        Layout(ranks)
    rows = [ranks[start : start + tp] for start in range(0, len(ranks), tp)]
    instances = [ranks[start : start + tp * sp] for start in range(0, len(ranks), tp * sp)]
    columns = [instance[column::tp] for instance in instances for column in range(tp)]
    layout = Layout(*(line for line in rows + columns if len(line) > 1))
    layout._least_world = max(ranks) + 1
    return layout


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
