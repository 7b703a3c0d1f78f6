"""Says which groups a job needs."""

import copy
import math
import os
import reprlib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex, TypeAlias

from rankgroups import _core
from rankgroups._layout import values
from rankgroups.errors import LayoutError

Ranks: TypeAlias = Iterable[SupportsIndex]
Part: TypeAlias = "Mesh | Layout | Ranks | Iterable[Part] | Mapping[str, Ranks | Iterable[Ranks]]"
LayoutLike: TypeAlias = "Mesh | Layout | Iterable[Ranks]"

_INFERRED = -1


class Mesh:
    """A grid of ranks with one group along each axis. The last axis varies fastest.

    The mesh covers the whole world, or else ``ranks``, which fill it in row-major order.
    One axis may be -1, and then takes the size that makes the mesh cover them.
    """

    def __init__(self, /, ranks: Ranks | None = None, **axes: SupportsIndex) -> None:
        self._axes = {
            values.label(axis, "the mesh axis"): values.integer(
                n, f"mesh axis {values.printable(axis)}"
            )
            for axis, n in axes.items()
        }
        self._ranks = None if ranks is None else values.rank_tuple(ranks)
        if _INFERRED in self._axes.values():
            self._check_known_axes()
            if self._ranks is not None:
                self._axes = self._axes_for(len(self._ranks), "listed in ranks=")
        # Until the world's size is known, there is nothing to compute with.
        self._core = None
        if _INFERRED not in self._axes.values():
            self._core = _core.Mesh(list(self._axes.items()), self._ranks)

    @property
    def axes(self) -> dict[str, int]:
        return dict(self._axes)

    @property
    def ranks(self) -> tuple[int, ...] | None:
        return self._ranks

    def _check_known_axes(self) -> None:
        if list(self._axes.values()).count(_INFERRED) > 1:
            raise LayoutError(f"{self._title()} has several axes of -1; give all but one a size")
        _core.Mesh([(axis, 1 if n == _INFERRED else n) for axis, n in self._axes.items()], None)

    def _axes_for(self, count: int, where: str) -> dict[str, int]:
        known = math.prod(n for n in self._axes.values() if n != _INFERRED)
        if count == 0 or count % known:
            raise LayoutError(
                f"{self._title()} cannot cover the {count} ranks {where}, since it needs a "
                f"positive multiple of {known}; change an axis, or the number of ranks"
            )
        return {axis: count // known if n == _INFERRED else n for axis, n in self._axes.items()}

    def _title(self) -> str:
        return f"Mesh({', '.join(f'{values.printable(a)}={n}' for a, n in self._axes.items())})"

    def __repr__(self) -> str:
        return self._title() if self._core is None else repr(self._core)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and Layout(self) == Layout(other)

    def __hash__(self) -> int:
        return hash(Layout(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_mesh, (self._ranks, self._axes)


def _restore_mesh(ranks: Ranks | None, axes: dict[str, int]) -> Mesh:
    return Mesh(ranks, **axes)


class Layout:
    """Meshes, rank tuples and labelled rank tuples, in any order.

    >>> Layout(Mesh(dp=2, tp=2), (0, 3), embed=[(0, 1), (2, 3)], host_only={"log": (0, 2)})

    Each part is a ``Mesh``, a ``Layout``, a tuple of ranks, a list of parts, or a mapping from a
    label to one tuple or a list of them. Groups under ``host_only`` get only a ``cpu_group``.
    """

    def __init__(
        self, /, *parts: Part, host_only: "Part | None" = None, **labelled: Ranks | Iterable[Ranks]
    ) -> None:
        self._meshes: list[tuple[Mesh, bool]] = []
        self._tuples: list[tuple[str | None, tuple[int, ...], bool]] = []
        # A deployment file also names ranks that are in no group.
        self._least_world = 1
        for part in (*parts, labelled):
            self._add(part, None, False)
        if host_only is not None:
            self._add(host_only, None, True)
        self._compile()

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "Layout":
        """Reads a layout file or an M* deployment file, in YAML or JSON."""
        from rankgroups._layout.files.schema import read_layout

        contents, parts = read_layout(path), []
        for warning in contents.warnings:
            warnings.warn(warning, stacklevel=2)
        for entry in contents.entries:
            with entry.located():
                part: Any = (
                    Mesh(entry.ranks, **entry.axes) if entry.axes is not None else entry.ranks
                )
                part = Layout(part if entry.label is None else {entry.label: part})
            parts.append(Layout(host_only=part) if entry.host_only else part)
        layout = Layout(*parts)
        layout._least_world = contents.least_world
        return layout

    @property
    def meshes(self) -> list[Mesh]:
        return [mesh for mesh, _ in self._meshes]

    @property
    def smallest_world(self) -> int:
        """The size of the smallest world that holds every rank named here."""
        return max(core_of(self).smallest_world(), self._least_world)

    def _add(self, part: Any, label: str | None, host_only: bool) -> None:
        if label is None and isinstance(part, Mesh):
            self._meshes.append((part, host_only))
        elif label is None and isinstance(part, Layout):
            self._least_world = max(self._least_world, part._least_world)
            self._meshes += [(mesh, host or host_only) for mesh, host in part._meshes]
            self._tuples += [(name, ranks, host or host_only) for name, ranks, host in part._tuples]
        elif label is None and isinstance(part, Mapping):
            for key, value in part.items():
                if not isinstance(key, str):
                    raise LayoutError(f"the label {key!r} is not a string; name groups with text")
                self._add(value, values.label(key, "the label"), host_only)
        else:
            self._add_collection(part, label, host_only)

    def _add_collection(self, part: Any, label: str | None, host_only: bool) -> None:
        if values.is_collection(part) and not isinstance(part, range | set | frozenset):
            items = list(part)
            if isinstance(part, list) and not items:
                return
            if items and not _is_scalar(items[0]):
                for item in items:
                    self._add(() if isinstance(item, list) and not item else item, label, host_only)
                return
            part = items
        self._tuples.append((label, values.rank_tuple(part), host_only))

    def _compile(self) -> None:
        meshes = [(mesh._core, host_only) for mesh, host_only in self._meshes if mesh._core]
        self._core = _core.Layout(meshes, self._tuples)

    def _canonical(self) -> list[str]:
        waiting = {
            "host-only " * host_only + f"mesh {mesh.axes}"
            for mesh, host_only in self._meshes
            if mesh._core is None
        }
        return sorted(waiting) + self._core.canonical()

    def __repr__(self) -> str:
        return f"<Layout {reprlib.repr(self._canonical())}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._canonical() == other._canonical()

    def __hash__(self) -> int:
        return hash(tuple(self._canonical()))

    def __getstate__(self) -> tuple[Any, ...]:
        return self._meshes, self._tuples, self._least_world

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._meshes, self._tuples, self._least_world = state
        self._compile()


def _is_scalar(item: object) -> bool:
    nested = values.is_collection(item) and getattr(item, "ndim", 1) > 0
    return not nested and not isinstance(item, Mesh | Layout | Mapping)


# The next three are for the package's own use.


def unsized_mesh(layout: Layout) -> Mesh | None:
    """The first mesh that waits for the world's size."""
    return next((mesh for mesh in layout.meshes if mesh._core is None), None)


def sized(layout: Layout, world_size: int) -> Layout:
    """The layout with each axis of -1 inferred."""
    if unsized_mesh(layout) is None:
        return layout
    _core.check_rank(0, world_size)
    result = copy.copy(layout)
    result._meshes = [
        (mesh if mesh._core else Mesh(None, **mesh._axes_for(world_size, "of the world")), host)
        for mesh, host in layout._meshes
    ]
    result._compile()
    return result


def core_of(layout: Layout) -> _core.Layout:
    if mesh := unsized_mesh(layout):
        raise LayoutError(
            f"{mesh!r} has an axis of -1, and no world size to infer it from here; write its size"
        )
    return layout._core


def as_layout(layout: LayoutLike) -> Layout:
    if isinstance(layout, Layout):
        return layout
    if isinstance(layout, Mesh | Mapping):
        return Layout(layout)
    if not values.is_collection(layout):
        raise LayoutError(
            f"{reprlib.repr(layout)} is not a layout; pass a Mesh, a Layout or a list of tuples"
        )
    return Layout(*(values.rank_tuple(ranks) for ranks in layout))
