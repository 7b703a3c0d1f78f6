"""Builds groups with torch's public calls alone: the fallback, and the tests' oracle."""

import contextlib
import copy
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from rankgroups import _core
from rankgroups._calls import planning
from rankgroups._calls.engines import base
from rankgroups._calls.engines.base import Built
from rankgroups._calls.requests import NewWorld, Terms
from rankgroups._calls.spec import GroupSpec, Step
from rankgroups._calls.world import World
from rankgroups._layout import environment
from rankgroups._torch import devices, features, nccl_features, patches, registry
from rankgroups.errors import Error, LayoutError


class StockEngine:
    name = "torch"
    exchange: _core.Exchange | None = None
    builder: object = None

    def __init__(self, world: World, request: planning.Request, connect_timeout: timedelta) -> None:
        world.connection.go_native()
        self._world, self._connect_timeout = world, connect_timeout
        options, rank = request.options, world.rank
        self._of_world = (
            planning.of_world(world, request) if isinstance(request, NewWorld) else None
        )
        # On a bound world, even a rank outside a group takes part in NCCL's split for it.
        self._splits = options.bound and options.device.type == "cuda"
        self._members_only: list[GroupSpec] = []
        self._collective: list[GroupSpec] = []
        for group in _core.Plan(request.layout, None, options.mixed, world.occurrences).groups():
            _require_expressible(group.ranks)
            first, *twin = planning.of_group(request, group)
            by_members = group.host_only and (self._splits or not options.mixed)
            (self._members_only if by_members else self._collective).append(first)
            self._members_only += twin
        entered = (
            ([self._of_world] if self._of_world else [])
            + [spec for spec in self._members_only if rank in spec.ranks]
            + [spec for spec in self._collective if self._splits or rank in spec.ranks]
        )
        self.steps: Sequence[Step] = [spec.step() for spec in entered]
        self._step_of = {spec.name: index for index, spec in enumerate(entered)}
        # Each thread has a current device of its own.
        self._callers_device = devices.chosen_accelerator() or devices.CPU
        self._rendezvous: _core.Rendezvous
        self._gate: Store | None = None
        self._made: list[tuple[GroupSpec | None, ProcessGroup]] = []
        self._connecting = self._cancelled = False
        counters = registry.name_counters(bool(self._members_only))
        terms = base.common_terms(self.name, world.checks_collectives)
        self.terms: Terms = [*terms, ("torch's groups", counters)]
        self.placeholders: Sequence[ProcessGroup] = ()

    def connect(self, rendezvous: _core.Rendezvous) -> None:
        rank, store = self._world.rank, rendezvous.store
        self._rendezvous, self._connecting = rendezvous, True
        try:
            devices.select(self._callers_device)
            if self._of_world is not None:
                self._make_world(self._of_world, dist.PrefixStore(rendezvous.prefix, store))
            if self._splits and (world := dist.group.WORLD) and world.bound_device_id:
                self._keep_thread_for(features.backend_of(world, world.bound_device_id))
            for spec in self._members_only:
                # torch salts these names with a count of groups, which every rank must keep level.
                member = rank in spec.ranks
                ranks = spec.ranks if member else [rank]
                group = self._new_group(spec, ranks, use_local_synchronization=True)
                self._made.append((spec if member else None, group))
            self._gate = gate = dist.PrefixStore(f"{rendezvous.prefix}/split", store)
            for number, spec in enumerate(self._collective):
                if self._splits:
                    self._await_everyone(gate, number, spec)
                group = self._new_group(spec, spec.ranks)
                if rank in spec.ranks:
                    self._made.append((spec, group))
        finally:
            self._connecting = False
            if self._cancelled:
                self.cancel()

    def _require_live_call(self) -> None:
        if self._cancelled:
            raise Error("the call has already failed")

    def _await_everyone(self, gate: Store, number: int, spec: GroupSpec) -> None:
        """torch holds the GIL in a split for others' groups, where no deadline could end it."""
        self._rendezvous.enter(self._step_of[spec.name])
        if gate.add("entered", 1) == (number + 1) * self._world.size:
            gate.delete_key(str(number - 1))
            gate.set(str(number), "")
        gate.wait([str(number)])

    def _make_world(self, world: GroupSpec, store: Store) -> None:
        self._require_live_call()
        with patches.unrouted():
            dist.init_process_group(
                world.backend,
                store=store,
                rank=self._world.rank,
                world_size=self._world.size,
                timeout=self._timeout_to_connect(world),
                device_id=world.device,
                pg_options=copy.copy(world.options),
            )
        assert dist.group.WORLD is not None
        self._made.append((world, dist.group.WORLD))
        self._finish(world, dist.group.WORLD)

    def _new_group(self, spec: GroupSpec, ranks: Sequence[int], **extra: Any) -> Any:
        self._require_live_call()
        if spec.name in self._step_of:
            self._rendezvous.enter(self._step_of[spec.name])
        if list(ranks) != sorted(ranks):
            extra["sort_ranks"] = False
        with patches.unrouted():
            group = dist.new_group(
                list(ranks),
                timeout=self._timeout_to_connect(spec),
                backend=spec.backend,
                pg_options=copy.copy(spec.options),
                group_desc=spec.description,
                device_id=spec.device,
                **extra,
            )
        if isinstance(group, ProcessGroup):
            self._finish(spec, group)
        return group

    def _timeout_to_connect(self, spec: GroupSpec) -> timedelta:
        """Only gloo and NCCL are known to take another timeout later."""
        can_change = spec.libraries <= {"gloo", "nccl"}
        return max(spec.timeout, self._connect_timeout) if can_change else spec.timeout

    def _finish(self, spec: GroupSpec, group: ProcessGroup) -> None:
        if "nccl" in spec.libraries and group.bound_device_id is not None:
            self._keep_thread_for(backend := features.backend_of(group, group.bound_device_id))
            nccl_features.await_nccl_init(backend)
        if self._timeout_to_connect(spec) != spec.timeout:
            for backend in features.backends_of(group):
                backend.set_timeout(spec.timeout)

    def _keep_thread_for(self, backend: object) -> None:
        if nccl_features.keeps_thread_state(backend):
            self._rendezvous.keep_thread()

    def commit(self) -> dict[str, Built]:
        if self._splits and self._gate is not None and self._world.rank == 0:
            with contextlib.suppress(dist.DistError):
                for key in ("entered", str(len(self._collective) - 1)):
                    self._gate.delete_key(key)
        lazy, self._gate = environment.is_on("TORCH_GLOO_LAZY_INIT"), None
        built = {}
        self.placeholders = self.placeholders or [g for spec, g in self._made if spec is None]
        for spec, group in self._made:
            if not lazy:
                _delete_gloo_address(group)
            if spec is None:
                continue
            on_demand = lazy if spec.libraries == {"gloo"} else group.bound_device_id is None
            built[spec.name] = Built(group, spec, on_demand, False)
        return built

    def release(self) -> None:
        if not self._cancelled:
            self._made = []

    def cancel(self) -> None:
        """torch registers each group as it is made, so they are taken back out: now, or by a
        ``connect`` that is still under way once it can.
        """
        self._cancelled, self._gate = True, None
        while not self._connecting and self._made:
            registry.abort(self._made.pop()[1])


def _require_expressible(ranks: tuple[int, ...]) -> None:
    if list(ranks) != sorted(ranks) and not features.new_group_keeps_order():
        raise LayoutError(
            f"the group {ranks} is not in ascending order, which this torch's new_group cannot "
            'keep; sort it, use engine="native", or upgrade to torch 2.12'
        )


def _delete_gloo_address(group: ProcessGroup) -> None:
    """torch never does, so they would pile up in a store that outlives the job."""
    with contextlib.suppress(dist.DistError):
        registry.store_of(group).delete_key(f"cpu//0/{group.rank()}")
