"""Show a layout's groups, their names and order, and what they cost each rank."""

import argparse
import itertools
import math
from collections import Counter, defaultdict

from rankgroups import _core
from rankgroups._tools.tables import ranks_text, table
from rankgroups.cli.common import Output, add_job_arguments, job_from
from rankgroups.layout import Mesh, core_of

_DRAWN_RANKS = 64
_SHOWN_GROUPS = 64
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
    hang = _core.members_only_hang(core_of(layout), world_size)

    rows = [
        (order, _label(group), ranks_text(group.ranks), group.name, _twin(group))
        for order, group in enumerate(groups[:_SHOWN_GROUPS], 1)
    ]
    listing = table(("order", "label", "ranks", "name", "twin"), rows)
    if len(groups) > len(rows):
        listing += f"\n... and {len(groups) - len(rows)} more; --json lists all"
    sections = [
        f"{len(groups)} groups in a world of {world_size} ranks",
        *(_grid(mesh) for mesh in layout.meshes if math.prod(mesh.axes.values()) <= _DRAWN_RANKS),
        listing,
        table(
            ("", "groups", "gloo sockets", "gloo threads", "NCCL inits"),
            ((_core.rank_phrase(ranks), *row) for row, ranks in alike.items()),
        ),
        _verdict(hang),
    ]
    fields = ("label", "ranks", "host_only", "name", "twin")
    data = {
        "world_size": world_size,
        "groups": [{field: getattr(group, field) for field in fields} for group in groups],
        "per_rank": {kind: costs[kind] for kind in _COSTS},
        "members_only_hangs_on": hang[1] if hang else [],
    }
    return Output("\n\n".join(sections), data)


def _label(group: _core.PlannedGroup) -> str:
    return (group.label or "-") + " (host only)" * group.host_only


def _twin(group: _core.PlannedGroup) -> str:
    return "-" if group.twin is None else f"..._{group.occurrence + 1}"


def _grid(mesh: Mesh) -> str:
    """The last axis runs across, and all the others down."""
    *outer, (across, width) = mesh.axes.items()
    ranks = iter(mesh.ranks or range(math.prod(mesh.axes.values())))
    places = itertools.product(*([f"{axis}={i}" for i in range(size)] for axis, size in outer))
    rows = [(" ".join(place), *itertools.islice(ranks, width)) for place in places]
    return table(("", *(f"{across}={i}" for i in range(width))), rows)


def _verdict(hang: tuple[list[int], list[int]] | None) -> str:
    subject = "torch's members-only new_group, over these tuples in ascending order,"
    if hang is None:
        return f"{subject} would not hang."
    first, stuck = hang
    return (
        f"{subject} would hang on {_core.rank_phrase(stuck)}:\n"
        f"the members of {ranks_text(first)} would give it different names."
    )
