"""The names that a job's groups would have on stock torch, where every call is counted."""

from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist

from rankgroups._runtime.world import World
from rankgroups._torch import meshes, patches, registry


class Counts(NamedTuple):
    """What torch's next name would go by."""

    made: int
    held: int

    @classmethod
    def before_call(cls, world: World) -> "Counts":
        return cls(dist.get_pg_count() + world.uncounted_calls(), registry.group_count())

    def remember(self, group: object, hashed: bool, ranks: Sequence[int] | None = None) -> None:
        """For what the call has returned. ``ranks`` are what torch hashes, if not the group's."""
        if not (isinstance(group, dist.ProcessGroup) and registry.is_registered(group)):
            return
        name = str(self.made)
        if hashed:
            name, _ = patches.name_for(ranks or dist.get_process_group_ranks(group), True, *self)
        meshes.remember_name(group.group_name, name)
