"""Finds the keys of an M* deployment file that are not read. One that looks meant to shape groups
is an error, since the plan would lack those groups.
"""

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
    """One for each harmless key, at its first place."""
    # The other top-level keys are the model's settings.
    for key, value in root.items():
        if (axis := _plain(key)) in _AXES:
            spelling = "" if axis == key else f" as {axis}"
            raise value.error(
                f"the key {key[:40]!r} is not read here; move it into an entry of "
                f"node_groups{spelling}"
            )
    unknown: dict[str, Node] = {}
    for entry in entries:
        for key, value in entry.value.items() if isinstance(entry.value, dict) else ():
            if key not in _ENTRY_KEYS and unknown.setdefault(key, value) is value:
                _refuse_axis(key, value)
    return list(itertools.islice(_warnings(root, unknown), _MOST_WARNINGS))


def _warnings(root: dict[str, Node], unknown: dict[str, Node]) -> Iterator[str]:
    for key in ("meshes", "groups"):
        if key in root:
            yield _ignored(key, root[key], "beside node_groups; move it to a file of its own")
    for key, value in unknown.items():
        yield _ignored(key, value, f"as unknown; an entry's keys are {', '.join(_ENTRY_KEYS)}")


def _ignored(key: str, value: Node, advice: str) -> str:
    return f"{value.place}: the key {key[:40]!r} is ignored {advice}"


def _plain(key: str) -> str:
    return re.sub(r"[\W_]+", "_", key[:40].lower()).strip("_")


def _refuse_axis(key: str, value: Node) -> None:
    plain = _plain(key)
    # dp_size is one letter from tp_size, and no slip.
    if re.fullmatch(r"[a-z]{1,3}_size|.*parallel.*", plain) and plain not in _AXES:
        raise value.error(
            f"the key {key[:40]!r} is an unknown axis, and only tp_size and sp_size are read; "
            "remove it, or call init_worker, which builds groups along any axis"
        )
    if f"{plain}_size" in _AXES:
        plain += "_size"
    if close := difflib.get_close_matches(plain, _AXES, 1, 0.75):
        raise value.error(f"the key {key[:40]!r} is unknown; did you mean {close[0]}?")
