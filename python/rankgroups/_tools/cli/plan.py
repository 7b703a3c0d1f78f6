"""Show a layout's groups, what they cost each rank, and their order and names."""

import argparse
import itertools
import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from rankgroups import _bench, _core
from rankgroups._layout.layout import Mesh, core_of
from rankgroups._tools.cli.common import Output, add_job_arguments, job_from
from rankgroups._tools.tables import counted, ranks_text, table

_DRAWN_RANKS = 64
_SHOWN_ROWS = 24
_COSTS = ("groups", "sockets", "threads", "nccl_inits")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)


def run(options: argparse.Namespace) -> Output:
    layout, world_size, job = job_from(options)
    groups = _core.Plan(core_of(layout), None, options.mixed, _core.Occurrences()).groups()
    held = Counter(rank for group in groups for rank in group.ranks)
    costs = dict(job.resources(options.connect), groups=[held[r] for r in range(world_size)])
    alike: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for rank, row in enumerate(zip(*(costs[kind] for kind in _COSTS), strict=True)):
        alike[row].append(rank)
    hang = _bench.members_only_hang(core_of(layout).to_bytes(), world_size)

    sections = [
        f"{counted(len(groups), 'group')} in a world of {counted(world_size, 'rank')}",
        _kinds(groups),
        *map(_drawing, layout.meshes),
        table(
            ("cost to each of", "groups", "gloo sockets", "gloo threads", "NCCL inits"),
            ((_core.rank_phrase(ranks), *row) for row, ranks in alike.items()),
        ),
        _listing(groups),
        _comparison(*hang) if hang else "",
    ]
    fields = ("label", "ranks", "host_only", "name", "twin")
    data = {
        "world_size": world_size,
        "groups": [{field: getattr(group, field) for field in fields} for group in groups],
        "per_rank": {kind: costs[kind] for kind in _COSTS},
        "members_only_hangs_on": hang[1] if hang else [],
    }
    return Output("\n\n".join(filter(None, sections)), data)


def _kinds(groups: list[_core.PlannedGroup]) -> str:
    """A row for each label and size."""
    kinds: dict[tuple[str, int], list[_core.PlannedGroup]] = defaultdict(list)
    for group in groups:
        kinds[_label(group), len(group.ranks)].append(group)
    rows = (
        (label, len(alike), size, ranks_text(alike[0].ranks))
        for (label, size), alike in kinds.items()
    )
    return _first_rows(("label", "groups", "ranks in each", "first"), rows, len(kinds))


def _listing(groups: list[_core.PlannedGroup]) -> str:
    rows = (
        (order, _label(group), ranks_text(group.ranks), group.name, _twin(group))
        for order, group in enumerate(groups, 1)
    )
    return _first_rows(("order", "label", "ranks", "name", "gloo twin"), rows, len(groups))


def _first_rows(header: Sequence[str], rows: Iterable[Sequence[object]], count: int) -> str:
    text = table(header, itertools.islice(rows, _SHOWN_ROWS)) if count else ""
    if count > _SHOWN_ROWS:
        text += f"\n... and {count - _SHOWN_ROWS} more; --json lists every group"
    return text


def _label(group: _core.PlannedGroup) -> str:
    return (group.label or "-") + " (host only)" * group.host_only


def _twin(group: _core.PlannedGroup) -> str:
    return "-" if group.twin is None else f"..._{group.occurrence + 1}"


def _drawing(mesh: Mesh) -> str:
    fits = math.prod(mesh.axes.values()) <= _DRAWN_RANKS
    return f"{mesh!r}\n{_grid(mesh)}" if fits else repr(mesh)


def _grid(mesh: Mesh) -> str:
    """The last axis runs across, and all the others down."""
    *outer, (across, width) = mesh.axes.items()
    ranks = iter(mesh.ranks or range(math.prod(mesh.axes.values())))
    places = itertools.product(*([f"{axis}={i}" for i in range(size)] for axis, size in outer))
    rows = [(" ".join(place), *itertools.islice(ranks, width)) for place in places]
    return table(("", *(f"{across}={i}" for i in range(width))), rows)


def _comparison(first: list[int], stuck: list[int]) -> str:
    text = (
        "These groups are sound, and rankgroups builds them as they are. For comparison, torch's "
        "own new_group(use_local_synchronization=True), called on them in ascending order, would "
        f"hang on {_core.rank_phrase(stuck)}, because torch would give the members of "
        f"{ranks_text(first)} different names for their group."
    )
    return textwrap.fill(text, 88, break_on_hyphens=False)
