"""This rank's group from a ``split_group``: split off by torch, or built afresh."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from rankgroups import _core
from rankgroups._adapters.routes import group as groups
from rankgroups._adapters.routes import reasons
from rankgroups._build.loader import host
from rankgroups._calls import arguments, planning, sharing
from rankgroups._calls import world as worlds
from rankgroups._calls.engines import nccl
from rankgroups._calls.requests import NewGroups
from rankgroups._groups import making, records
from rankgroups._recovery import startup
from rankgroups._torch import features, patches, registry, stock_names


@dataclass(frozen=True)
class Child:
    world: worlds.World
    parent: dist.ProcessGroup
    #: Its global ranks, or none if this rank gets no group.
    ranks: tuple[int, ...]
    backend: str
    #: The arguments of the call.
    given: dict[str, Any]

    def is_better_built_afresh(self) -> bool:
        """A split is neither lazy nor shared, and would first have to connect a lazy parent. All
        the parent's ranks must decide alike, so which groups the settings name makes no difference.
        """
        world, parent, backend = self.world, self.parent, self.backend
        own = self.given["pg_options"]
        is_asked = world.settings.lazy or world.settings.share or records.is_lazy(parent)
        # torch refuses to split a group that has no device.
        has_device = world.bound_device is not None
        return (
            bool(getattr(self._parents_options(), "lazy_init", False) or (is_asked and has_device))
            and features.libraries(backend) <= features.libraries(dist.get_backend(parent))
            and not (reasons.in_backend(backend, own) or reasons.shares_resources(backend, own))
        )

    def build_afresh(self, indices: list[int]) -> Any:
        """``indices`` are its ranks within the parent."""
        name = stock_names.take(indices, patches.hashes_splits())
        if not self.ranks:
            return dist.GroupMember.NON_GROUP_MEMBER
        made = startup.make(self.world, self.request()).first
        stock_names.remember(made.group_name, name)
        return made

    def have_torch_split(self) -> Any:
        """The group gets a name from its ranks, since the members' counts of groups may differ. It
        is recorded as the group that would have been built afresh in its place.
        """
        world, request = self.world, self.request()
        (spec,) = planning.plan(world, request).at_once
        own_name = f"{_core.group_name(self.ranks, spec.number)}_split"
        spec = spec._replace(name=own_name, lazy=False, shares=False)

        def name(indices: Sequence[int], hashed: bool) -> str:
            stock_names.remember(own_name, stock_names.take(indices, hashed))
            world.occurrences.count_split(self.ranks)
            return own_name

        made = patches.split_naming(self.given, name)
        if not records.is_ours(made):
            records.add(world, made, records.Record(spec))
            return made
        record = records.Record(nccl.placed(world, request, spec))
        if native := host.communicator_of(made):
            record.assignment = sharing.of_split(world.duplicates, record.spec, native)
        records.add(world, made, record)
        if world.first_call is not None:
            host.set_store(made, world.store_for(own_name))
            registry.notice_store(made)
        making.log_usage(world, world.settings, made)
        return made

    def _parents_options(self) -> object:
        backend = features.backend_of(self.parent, self.parent.bound_device_id)
        return getattr(backend, "options", None)

    def _options(self) -> object:
        """The parent's as the program gave them, if that is known: ours add its laziness."""
        if self.given["pg_options"] is not None:
            return self.given["pg_options"]
        if records.is_ours(self.parent) and (record := records.find(self.parent)):
            return record.spec.options
        return self._parents_options()

    def request(self) -> NewGroups:
        """Returns the request that builds it afresh."""
        world, backend, timeout = self.world, self.backend, self.given["timeout"]
        device = self.parent.bound_device_id or world.bound_device
        options = self._options() if features.uses_nccl(backend) else None
        request = arguments.for_members(world, self.ranks, None, backend, timeout, device, options)
        request = request._replace(description=f"{self.parent.group_desc}:split")
        return groups.as_routed(world, request, self.given["group_desc"] or None, "", None)
