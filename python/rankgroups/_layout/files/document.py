"""Reads a YAML or JSON file into nodes that know their place, within limits."""

import json
import os
import re
from dataclasses import dataclass
from typing import Any

import yaml

from rankgroups.errors import LayoutError

MAX_BYTES = 16 << 20
MAX_DEPTH = 32
#: With every alias expanded.
MAX_NODES = 2_000_000

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# A JSON string, which is kept, or a JavaScript comment.
_JSON_COMMENT = re.compile(
    r'("(?:[^"\\\n]|\\.)*")|(?<![^\s,{}\[\]])(//[^\n]*|/\*.*?(?:\*/|\Z))', re.S
)
# An escaped backslash, which is kept, or an escaped surrogate pair.
_ESCAPES = re.compile(r"\\\\|(\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})")


@dataclass(frozen=True)
class Node:
    """Scalars stay text, so that YAML never reads a label as a boolean or a rank as octal."""

    value: "str | list[Node] | dict[str, Node] | None"
    place: str
    #: How many nodes it stands for.
    weight: int = 1

    def error(self, cause: str) -> LayoutError:
        return LayoutError(f"{self.place}: {cause}")


def read(path: str | os.PathLike[str]) -> Node:
    name = os.fspath(path)
    try:
        with open(name, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise LayoutError(f"{name}: {error.strerror}; give the path of a layout file") from None
    if len(data) > MAX_BYTES:
        raise LayoutError(f"{name}: the file exceeds {MAX_BYTES >> 20} MiB; use meshes, not lists")
    try:
        text = _tidy(data.decode(json.detect_encoding(data)))
        return _Composer(name, text).document()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        cause = " ".join(filter(None, (error.context, error.problem)))
        at_tab = mark is not None and text[mark.index : mark.index + 1] == "\t"
        cure = "indent with spaces, not tabs" if at_tab else "mend the YAML or JSON there"
        raise LayoutError(f"{_place(name, mark)}: {cause}; {cure}") from None
    except UnicodeDecodeError as error:
        raise LayoutError(
            f"{name}: this is not text in UTF-8, UTF-16 or UTF-32 (byte {error.start}: "
            f"{error.reason}), and its code page cannot be told; save it as UTF-8"
        ) from None
    except yaml.YAMLError as error:
        cause = str(error).partition("\n")[0]
        raise LayoutError(f"{name}: this is not text ({cause}); save it as UTF-8") from None


def _tidy(text: str) -> str:
    """Removes what editors add, without moving any line."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ").rstrip("\x1a\0")
    if re.match(r"\s*[{/]", text):
        blank = re.compile(r"[^\n]")
        text = _JSON_COMMENT.sub(lambda found: found[1] or blank.sub(" ", found[2]), text)
        text = _ESCAPES.sub(_joined, text.replace("\t", " "))
    return text


def _joined(found: re.Match[str]) -> str:
    """YAML has no escaped surrogate pairs, which is how JSON writes an emoji."""
    if not found[1]:
        return found[0]
    character = json.loads(f'"{found[1]}"')
    return f"\\U{ord(character):08x}"


def _place(name: str, mark: Any) -> str:
    return name if mark is None else f"{name}:{mark.line + 1}:{mark.column + 1}"


class _Composer:
    """Works from the parser's events, so that a limit stops the parse as soon as it is passed."""

    def __init__(self, name: str, text: str) -> None:
        self._name, self._events = name, yaml.parse(text, _Loader)
        self._anchors: dict[str, Node] = {}
        self._count = 0

    def document(self) -> Node:
        starts = (event for event in self._events if isinstance(event, yaml.NodeEvent))
        documents = (self._node(event, 0) for event in starts)
        filled = (node for node in documents if node.value is not None)
        first = next(filled, Node(None, self._name))
        if second := next(filled, None):
            raise second.error("a second document starts here; keep one layout in a file")
        return first

    def _node(self, event: Any, depth: int) -> Node:
        here, before = Node(None, _place(self._name, event.start_mark)), self._count
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise here.error(f"*{event.anchor} names no earlier anchor; define it above")
            return self._counted(self._anchors[event.anchor], here)
        self._counted(here, here)
        if depth > MAX_DEPTH:
            raise here.error(f"nesting exceeds {MAX_DEPTH} levels; flatten it")
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            is_null = not event.style and event.value in ("", "~", "null", "Null", "NULL")
            value = None if is_null else event.value
        else:
            value = []
            while not isinstance(inner := next(self._events), yaml.CollectionEndEvent):
                value.append(self._node(inner, depth + 1))
            if isinstance(event, yaml.MappingStartEvent):
                value = _mapping(value)
        node = Node(value, here.place, self._count - before)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _counted(self, node: Node, here: Node) -> Node:
        self._count += node.weight
        if self._count > MAX_NODES:
            raise here.error(
                f"the file expands to over {MAX_NODES:,} values; use meshes, not lists"
            )
        return node


def _mapping(items: list[Node]) -> dict[str, Node]:
    own: dict[str, Node] = {}
    inherited: dict[str, Node] = {}
    for key, value in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key.value, str):
            raise key.error("this key is not text; write a name")
        if key.value in own:
            raise key.error(f"the key {key.value!r} appears twice; keep one")
        if key.value != "<<":
            own[key.value] = value
            continue
        for source in value.value if isinstance(value.value, list) else [value]:
            if not isinstance(source.value, dict):
                raise source.error("only mappings can be merged with <<; name one")
            inherited = source.value | inherited
    return inherited | own
