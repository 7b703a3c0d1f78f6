"""Finds the keys of an M* deployment file that look meant to shape groups, and do not."""

import difflib
import itertools
import re
from collections.abc import Iterator

from rankgroups._files.document import Node

_AXES = ("tp_size", "sp_size")
#: graph_walks says when M* runs a node, and has no bearing on groups.
_ENTRY_KEYS = ("node_names", "ranks", *_AXES, "graph_walks")
_MOST_WARNINGS = 10


def warnings_for(root: dict[str, Node], entries: list[Node]) -> list[str]:
    """One for each key, at its first place."""
    return list(itertools.islice(_warnings(root, entries), _MOST_WARNINGS))


def _warnings(root: dict[str, Node], entries: list[Node]) -> Iterator[str]:
    # The other top-level keys are the model's settings.
    for key, value in root.items():
        if (axis := _plain(key)) in _AXES:
            spelling = "" if axis == key else f" as {axis}"
            yield _ignored(key, value, f"here; move it into an entry of node_groups{spelling}")
        elif key in ("meshes", "groups"):
            yield _ignored(key, value, "beside node_groups; move it to a file of its own")
    seen = set(_ENTRY_KEYS)
    for entry in entries:
        for key, value in entry.value.items() if isinstance(entry.value, dict) else ():
            if key not in seen:
                seen.add(key)
                yield _ignored(key, value, _advice(key))


def _ignored(key: str, value: Node, advice: str) -> str:
    return f"{value.place}: the key {key[:40]!r} is ignored {advice}"


def _plain(key: str) -> str:
    return re.sub(r"[\W_]+", "_", key[:40].lower()).strip("_")


def _advice(key: str) -> str:
    plain = _plain(key)
    # dp_size is one letter from tp_size, and no slip.
    if plain.endswith("_size") and plain not in _AXES:
        return (
            "as an unknown axis, so the groups may not be M*'s; only tp_size and sp_size are "
            "read, and init_worker builds groups along any axis"
        )
    if f"{plain}_size" in _AXES:
        plain += "_size"
    if close := difflib.get_close_matches(plain, _ENTRY_KEYS, 1, 0.7):
        return f"as unknown; did you mean {close[0]}?"
    return f"as unknown; an entry's keys are {', '.join(_ENTRY_KEYS)}"
