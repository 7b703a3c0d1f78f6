"""Builds groups with torch's public calls alone: the fallback, and the tests' oracle."""

import contextlib
import copy
import inspect
import os
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from rankgroups import _core
from rankgroups._engines.base import Built, Communicator, Settings
from rankgroups._store.calls import OpenStore, open_stock_store
from rankgroups._torch import devices, registry
from rankgroups.errors import Error, LayoutError
from rankgroups.report import GroupReport


class StockEngine:
    name = "torch"
    chooses_address = keeps_address = reads_store_later = False

    def __init__(
        self, settings: Settings, everyones: Sequence[_core.PlannedGroup], makes_world: bool
    ) -> None:
        """``everyones`` are the groups of all ranks, in connection order."""
        self._settings, self._makes_world = settings, makes_world
        self._members_only: list[Communicator] = []
        self._collective: list[Communicator] = []
        for group in everyones:
            _require_expressible(group.ranks)
            first, *twin = settings.communicators(group)
            by_members = group.host_only and not settings.single
            (self._members_only if by_members else self._collective).append(first)
            self._members_only += twin
        self._made: list[tuple[Communicator | None, ProcessGroup]] = []
        self._connecting = self._cancelled = False
        self.open_store: OpenStore = open_stock_store
        self.terms = [("torch's groups", registry.name_counters(bool(self._members_only)))]
        #: One-rank groups that keep torch's counters level, and must live as long as the others.
        self.stand_ins: list[ProcessGroup] = []

    def prepare(self, address: str) -> None:
        self._cancelled = False

    def connect(self, store: Store, where: str, epoch: int, addresses: list[bytes]) -> None:
        settings = self._settings
        self._connecting = True
        try:
            devices.select(settings.device)
            if self._makes_world:
                self._make_world(dist.PrefixStore(_core.epoch_prefix(epoch), store))
            for spec in self._members_only:
                # torch salts these names with a count of groups, which every rank must keep level.
                member = settings.rank in spec.ranks
                ranks = spec.ranks if member else [settings.rank]
                group = self._new_group(spec, ranks, use_local_synchronization=True)
                self._made.append((spec if member else None, group))
            for spec in self._collective:
                group = self._new_group(spec, spec.ranks)
                if settings.rank in spec.ranks:
                    self._made.append((spec, group))
        finally:
            self._connecting = False
            if self._cancelled:
                self.cancel()

    def _make_world(self, store: Store) -> None:
        settings, world = self._settings, self._settings.world()
        dist.init_process_group(
            world.backend,
            store=store,
            rank=settings.rank,
            world_size=settings.world_size,
            timeout=settings.timeout,
            device_id=world.device,
            pg_options=copy.copy(world.options),
        )
        assert dist.group.WORLD is not None
        self._made.append((world, dist.group.WORLD))

    def _new_group(self, spec: Communicator, ranks: Sequence[int], **extra: Any) -> Any:
        if self._cancelled:
            raise Error("the call has already failed")
        if list(ranks) != sorted(ranks):
            extra["sort_ranks"] = False
        with registry.unrouted:
            return dist.new_group(
                list(ranks),
                timeout=self._settings.timeout,
                backend=spec.backend,
                pg_options=copy.copy(spec.options),
                group_desc=spec.description,
                device_id=spec.device,
                **extra,
            )

    def commit(self) -> dict[str, Built]:
        lazy = os.environ.get("TORCH_GLOO_LAZY_INIT", "0").lower() in ("1", "y", "yes", "t", "true")
        built = {}
        for spec, group in self._made:
            if not lazy:
                _delete_gloo_address(group)
            if spec is None:
                self.stand_ins.append(group)
                continue
            on_demand = lazy if spec.libraries == {"gloo"} else group.bound_device_id is None
            how = (spec.backend, "on_demand" if on_demand else "eager", "torch")
            report = GroupReport(group.group_name, spec.description, spec.ranks, *how)
            built[spec.name] = Built(group, report)
        self._made = []
        return built

    def cancel(self) -> None:
        """torch registers each group as it is made, so they are taken back out: now, or by a
        ``connect`` that is still under way once it can.
        """
        self._cancelled = True
        while not self._connecting and self._made:
            dist.destroy_process_group(self._made.pop()[1])


def _require_expressible(ranks: tuple[int, ...]) -> None:
    if (
        list(ranks) != sorted(ranks)
        and "sort_ranks" not in inspect.signature(dist.new_group).parameters
    ):
        raise LayoutError(
            f"the group {ranks} is not in ascending order, which this torch's new_group cannot "
            'keep; sort it, use engine="native", or upgrade to torch 2.12'
        )


def _delete_gloo_address(group: ProcessGroup) -> None:
    """torch never does, so they would pile up in a store that outlives the job."""
    with contextlib.suppress(dist.DistError):
        registry.group_store(group).delete_key(f"cpu//0/{group.rank()}")
