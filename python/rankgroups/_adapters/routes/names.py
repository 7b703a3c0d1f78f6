"""The names that a job's groups would have on stock torch, where every call is counted."""

from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist

import rankgroups
from rankgroups._runtime.world import World
from rankgroups._torch import meshes, patches, registry


def catch_up(world: World, members: Sequence[int]) -> None:
    """In a new process, counts the calls that only the survivors made. Its own start-up is over
    once it has run an operation, or asks for a group with a survivor that is not one of theirs.
    """
    if world.count_to_reach is None:
        return
    count, torchs, new = world.count_to_reach
    tallies = [
        rankgroups._host.tally_of(g) for g in registry.our_groups() if rankgroups._host.is_ours(g)
    ]
    if (world.rank in members and not new.issuperset(members)) or any(
        t.operations for t in tallies
    ):
        registry.count_groups(max(torchs - dist.get_pg_count(), 0))
        world.routed_calls += max(count - world.groups_counted(), 0)
        world.count_to_reach = None


class Counts(NamedTuple):
    """What torch's next name would go by."""

    made: int
    held: int

    @classmethod
    def before_call(cls, world: World) -> "Counts":
        return cls(world.groups_counted(), registry.group_count())

    def remember(self, group: object, hashed: bool, ranks: Sequence[int] | None = None) -> None:
        """For what the call has returned. ``ranks`` are what torch hashes, if not the group's."""
        if not (isinstance(group, dist.ProcessGroup) and registry.is_registered(group)):
            return
        name = str(self.made)
        if hashed:
            name, _ = patches.name_for(ranks or dist.get_process_group_ranks(group), True, *self)
        meshes.remember_name(group.group_name, name)
