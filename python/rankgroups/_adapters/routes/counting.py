"""Counts routed calls, so that the members of a group can tell whether they mean the same one."""

from rankgroups._calls.world import World
from rankgroups._recovery import startup
from rankgroups._torch import features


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


def new_group(world: World, is_ordinary: bool, splits: bool) -> None:
    """Counts a call, other than in torch's count."""
    world.ordinary_calls += is_ordinary
    world.world_splits += splits


def to_compare(world: World, is_ordinary: bool, splits: bool) -> tuple[int, ...] | None:
    """Returns what the members of a call compare, before it is counted."""
    if startup.is_joining(world):
        # It may leave out groups that the survivors have destroyed.
        return ()
    return world.counts()[: 3 if splits else 2] if is_ordinary else None
