"""This rank's group from a ``split_group``: split off by torch, or built afresh."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

import rankgroups
from rankgroups import _core
from rankgroups._adapters.routes import group as groups
from rankgroups._adapters.routes import reasons
from rankgroups._calls import arguments, pipeline, sharing
from rankgroups._calls import spec as communicator
from rankgroups._calls import world as worlds
from rankgroups._calls.engines import nccl
from rankgroups._calls.engines.base import Built
from rankgroups._calls.request import Request
from rankgroups._calls.spec import GroupSpec
from rankgroups._groups import records, register, usage_log
from rankgroups._torch import features, patches, stock_names

if TYPE_CHECKING:
    from rankgroups._recovery.joining import Joining


@dataclass(frozen=True)
class Child:
    world: worlds.World
    parent: dist.ProcessGroup
    #: Global ones. It is empty if this rank gets no group.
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
        is_asked = world.lazy or world.share or records.is_lazy(parent)
        # torch refuses to split a group that has no device.
        has_device = world.bound_device is not None
        return (
            bool(getattr(self._parents_options(), "lazy_init", False) or (is_asked and has_device))
            and features.libraries(backend) <= features.libraries(dist.get_backend(parent))
            and not (reasons.in_backend(backend, own) or reasons.shares_resources(backend, own))
        )

    def build_afresh(self, indices: list[int]) -> Any:
        """``indices`` are its ranks within the parent."""
        world, given = self.world, self.given
        name = stock_names.take(indices, patches.hashes_splits())
        if not self.ranks:
            return dist.GroupMember.NON_GROUP_MEMBER
        made = self._meet_survivors(world.joining) if world.joining else None
        if made is None:
            request = self._request(self.ranks)
            made = groups.build(request, given["timeout"], given["group_desc"] or None, "", None)
        stock_names.remember(made.group_name, name)
        return made

    def have_torch_split(self) -> Any:
        """The group gets a name from its ranks, since the members' counts of groups may differ. It
        is recorded as the group that would have been built afresh in its place.
        """
        world, (request, spec) = self.world, self._call_for(self.ranks)

        def name(indices: Sequence[int], hashed: bool) -> str:
            stock_names.remember(spec.name, stock_names.take(indices, hashed))
            self._count()
            return spec.name

        made = patches.split_naming(self.given, name)
        record = records.Record(spec, None, records.Call(request, [spec]))
        is_ours = records.is_ours(made)
        if native := rankgroups._host.communicator_of(made) if is_ours else None:
            device = nccl.device_for(request, spec)
            record.assignment = sharing.of_split(world, spec, device, native)
        records.add(world, made, record)
        if is_ours and usage_log.is_kept(world):
            usage_log.add(request, made)
        return made

    def _parents_options(self) -> object:
        backend = features.backend_of(self.parent, self.parent.bound_device_id)
        return getattr(backend, "options", None)

    def _options(self) -> object:
        """The parent's as the program gave them, if that is known: ours add its laziness."""
        if self.given["pg_options"] is not None:
            return self.given["pg_options"]
        if (record := records.of(self.parent)) and record.assignment:
            return record.spec.options
        return self._parents_options()

    def _request(self, ranks: tuple[int, ...]) -> Request:
        world, backend, timeout = self.world, self.backend, self.given["timeout"]
        device = self.parent.bound_device_id or world.bound_device
        options = self._options() if features.uses_nccl(backend) else None
        request = arguments.for_members(world, ranks, None, backend, timeout, device, options)
        request.description = f"{self.parent.group_desc}:split"
        return request

    def _call_for(self, ranks: tuple[int, ...]) -> tuple[Request, GroupSpec]:
        """What would build torch's split again. It uses up no name."""
        world, request, description = self.world, self._request(ranks), self.given["group_desc"]
        request.description = description or request.description
        request.is_routed, request.is_described = True, bool(description)
        request.connect = arguments.connect_mode(world.connect, world)
        request.is_local = len(ranks) == 1
        (planned,) = _core.Plan(request.layout, world.rank, True, world.occurrences).groups()
        spec = communicator.of_group(request, planned)[0]
        request.key = f"{_core.group_name(ranks, spec.number)}_split"
        return request, spec._replace(name=request.key, lazy=False, shares=False)

    def _count(self) -> None:
        world, ascending = self.world, tuple(sorted(self.ranks))
        world.splits[ascending] = world.splits.get(ascending, 0) + 1
        world.used_rank_sets.add(ascending)

    def _meet_survivors(self, joining: "Joining") -> dist.ProcessGroup | None:
        """In a new process: the group that torch split off for the survivors, if it did."""
        request, spec = self._call_for(self.ranks)
        if not joining.is_awaited(request.key):
            return None
        built: dict[str, Built] = {}
        with joining.taking_part(request):
            pipeline.run_named(request, [spec], lambda _, made: built.update(made))
        register.add(self.world, built[spec.name], records.Call(request, [spec]))
        self._count()
        joining.made(request.key, [group := built[spec.name].group])
        return group
