"""Counts routed calls, so that the members of a group can tell whether they mean the same one."""

from collections.abc import Sequence

import rankgroups
from rankgroups._calls.world import World
from rankgroups._torch import features, registry


def catch_up(world: World, members: Sequence[int]) -> None:
    """A new process takes the survivors' counts once its start-up is over: when it has run an
    operation, or asks for a group with a survivor that was not one of theirs.
    """
    if world.counts_to_reach is None:
        return
    _, new = world.counts_to_reach
    groups = filter(rankgroups._host.is_ours, registry.our_groups())
    has_run = any(rankgroups._host.tally_of(group).operations for group in groups)
    if has_run or (world.rank in members and not new.issuperset(members)):
        world.catch_up()


def splits_world(world: World, backend: str, options: object) -> bool:
    """Whether torch makes such a group by splitting the world. It then pairs the calls by their
    order among those, and not by their names.
    """
    return (
        features.uses_nccl(backend)
        and features.uses_nccl(world.backend)
        and world.bound_device is not None
        and not getattr(options, "lazy_init", False)
    )


def new_group(world: World, is_ordinary: bool, splits: bool) -> tuple[int, ...] | None:
    """Counts a call, other than in torch's count. Returns what its members are to compare."""
    counts = world.counts()[: 3 if splits else 2]
    world.ordinary_calls += is_ordinary
    world.world_splits += splits
    if world.joining is not None:
        # It may leave out groups that the survivors have destroyed.
        return ()
    return counts if is_ordinary else None
