"""Plans and names, without torch."""

from dataclasses import dataclass
from typing import SupportsIndex

from rankgroups import _core
from rankgroups._core import PlannedGroup
from rankgroups._layout import values
from rankgroups._layout.layout import LayoutLike, Ranks, as_layout, core_of, sized
from rankgroups.errors import LayoutError


@dataclass(frozen=True)
class Plan:
    """What one rank builds. ``groups`` are in connection order, and leave out the world."""

    rank: int
    world_size: int
    groups: tuple[PlannedGroup, ...]


def plan(
    layout: LayoutLike, rank: SupportsIndex, world_size: SupportsIndex, *, mixed: bool = False
) -> Plan:
    """The groups that the first ``init_dist`` of a world gives ``rank``, and their names."""
    size = values.integer(world_size, "world_size")
    own = _core.check_rank(values.integer(rank, "rank"), size)
    core = core_of(sized(as_layout(layout), size))
    core.check(size)
    return Plan(own, size, tuple(_core.Plan(core, own, mixed, _core.Occurrences()).groups()))


def group_name(ranks: Ranks, occurrence: SupportsIndex = 0) -> str:
    """The name of a group over this set of ranks, after ``occurrence`` others over the same set."""
    count = values.integer(occurrence, "occurrence")
    if count < 0:
        raise LayoutError(f"occurrence is {count}; occurrences count from 0")
    return _core.group_name(values.rank_tuple(ranks), count)
