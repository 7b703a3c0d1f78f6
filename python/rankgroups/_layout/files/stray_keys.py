"""Finds the keys of an M* deployment file that are not read. One that looks meant to shape groups
is an error, since the plan would lack those groups.
"""

import difflib
import itertools
import re
from collections.abc import Iterator

from rankgroups._layout.files.document import Node

_AXES = ("tp_size", "sp_size")
#: graph_walks says when M* runs a node, and has no bearing on groups.
_ENTRY_KEYS = ("node_names", "ranks", *_AXES, "graph_walks")
_AXIS_WORD = re.compile(r"([tsdpec]|vp|dd|fsd|hsd|et)p|cfg|tensor|pipeline|experts?|.*parallel.*")
#: These say only that a key is a count.
_COUNT_WORDS = {"size", "degree", "world", "num", "n"}
_MOST_WARNINGS = 10


def warnings_for(root: dict[str, Node], entries: list[Node]) -> list[str]:
    """One for each harmless key, at its first place."""
    # The other top-level keys are the model's settings.
    for key, value in root.items():
        words = _words(key)
        if _meant(words) or (words and all(map(_AXIS_WORD.fullmatch, words))):
            raise value.error(
                f"the key {key[:40]!r} is not read here; move it into an entry of node_groups, "
                "as tp_size or sp_size, or remove it"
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


def _words(key: str) -> list[str]:
    """Without those that only count."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z]|size$)", " ", key[:40])
    return [word for word in re.findall(r"[^\W_]+", spaced.lower()) if word not in _COUNT_WORDS]


def _meant(words: list[str]) -> str | None:
    """The axis that a key is another spelling of, or a slip for."""
    if not words or (axis := f"{words[0]}_size") not in _AXES:
        return None
    is_slip = len(words) == 2 and difflib.get_close_matches(words[1], ["size"], 1, 0.7)
    return axis if len(words) == 1 or is_slip else None


def _refuse_axis(key: str, value: Node) -> None:
    words = _words(key)
    axis = _meant(words)
    if axis is None and any(map(_AXIS_WORD.fullmatch, words)):
        raise value.error(
            f"the key {key[:40]!r} is an unknown axis, and only tp_size and sp_size are read; "
            "remove it, or call init_worker, which builds groups along any axis"
        )
    if axis := axis or next(
        iter(difflib.get_close_matches(key[:40].lower(), _AXES, 1, 0.75)), None
    ):
        raise value.error(f"the key {key[:40]!r} is unknown; did you mean {axis}?")
    for inner, held in value.value.items() if isinstance(value.value, dict) else ():
        if _meant(_words(inner)):
            raise held.error(f"the key {inner[:40]!r} is not read here; move it up, beside ranks")
