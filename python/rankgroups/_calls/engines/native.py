"""Describes a call's groups to the C++ module, which builds them through c10d's API."""

import itertools
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
from torch.distributed import ProcessGroup

import rankgroups
from rankgroups import _core
from rankgroups._calls import sharing
from rankgroups._calls.engines import nccl
from rankgroups._calls.engines.base import Built
from rankgroups._calls.engines.first_use import FirstUse, RollCall
from rankgroups._calls.request import Request
from rankgroups._calls.sharing import Assignment, NcclComm
from rankgroups._calls.spec import GroupSpec, Step
from rankgroups._calls.world import WORLD_NAME
from rankgroups._layout import environment
from rankgroups._torch import devices, features

if TYPE_CHECKING:
    from rankgroups import _host

_HANDSHAKES: Step = ("gloo", "gloo's handshakes", None, False)
_TYPES = {"gloo": ProcessGroup.BackendType.GLOO, "nccl": ProcessGroup.BackendType.NCCL}


@features.cached_by_backend
def _served(backend: str) -> "_host.Served":
    """NCCL goes last, which makes it the default backend."""
    served = sorted(features.backend_map(backend).items(), key=lambda pair: pair[1])
    return rankgroups._host.Served([(torch.device(kind), _TYPES[name]) for kind, name in served])


def _nccl_fields(
    request: Request, spec: GroupSpec, device: torch.device | None, own: Assignment | None
) -> "_host.NcclFields":
    comm, is_lazy = own.comm if own else NcclComm(spec.name), nccl.is_lazy(spec)
    timeout = max(spec.timeout, request.connect_timeout)
    is_deferred = spec.lazy and not nccl.is_lazy(spec._replace(lazy=False))
    return (
        nccl.maker(spec, device, timeout),
        timeout + timedelta(seconds=_core.seconds("store_margin")),
        is_lazy,
        comm.first_use.callback() if comm.first_use else None,
        is_lazy and not features.nccl_can_wait(),
        comm.native,
        bool(own and own.borrows),
        is_deferred,
        str(own) if (request.share or spec.shares) and request.members is None else "",
    )


def fields(
    request: Request, spec: GroupSpec, on_demand: bool, assignment: Assignment | None
) -> "_host.GroupFields":
    device, of_nccl = spec.device, None
    if "nccl" in spec.libraries:
        device = nccl.device_for(request, spec)
        of_nccl = _nccl_fields(request, spec, device, assignment)
    if device is not None and device.type not in features.backend_map(spec.backend):
        device = None
    return (
        spec.name,
        spec.description,
        spec.ranks,
        spec.ranks.index(request.world.rank),
        spec.timeout,
        on_demand,
        _served(spec.backend),
        device,
        of_nccl,
        features.debug_wrapped if request.checks_collectives else None,
    )


class NativeEngine:
    name = "native"
    placeholders: Sequence[ProcessGroup] = ()

    def __init__(
        self, request: Request, specs: Sequence[GroupSpec], call_the_roll: RollCall
    ) -> None:
        """``specs`` are in connection order."""
        interfaces = environment.gloo_interfaces()
        transport = _core.getenv("GLOO_DEVICE_TRANSPORT") or "TCP"
        # gloo's TLS, UV and ibverbs transports cannot connect late.
        connect = request.connect if transport == "TCP" else "eager"
        on_gloo = [spec.members for spec in specs if "gloo" in spec.libraries]
        exchange = _core.Exchange(request.world.rank, on_gloo, connect, _core.PREFETCH_LIMIT)
        on_demand, groups, steps = iter(exchange.on_demand()), [], [_HANDSHAKES]
        terms = [("gloo interfaces", str(len(interfaces) or 1)), ("gloo transport", transport)]
        self._planned: list[tuple[GroupSpec, bool, Assignment | None]] = []
        for spec, own in sharing.assign(request, specs):
            is_late = "gloo" in spec.libraries and next(on_demand)
            is_lazy = own is not None and nccl.is_lazy(spec)
            if own and is_lazy and not own.borrows:
                own.comm.first_use = FirstUse(spec, call_the_roll)
            if own and (request.share or spec.shares) and request.members is not None:
                terms.append(("for NCCL", str(own)))
            groups.append(fields(request, spec, is_late, own))
            steps.append(
                spec.step(own is not None and bool(request.share or spec.shares or not is_lazy))
            )
            waits = is_lazy and not own.comm.native.is_whole if own else is_late
            self._planned.append((spec, waits, own))
        # With this set, gloo tells a device's connections apart by rank alone.
        by_rank = _core.getenv("GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER") in ("1", "True")
        # Each thread has a current device of its own.
        needs_device = request.checks_collectives or any("nccl" in s.libraries for s in specs)
        self._builder = rankgroups._host.Builder(
            groups,
            interfaces,
            request.share_device and not by_rank,
            transport == "TCP" and features.is_tested_release(),
            devices.chosen_accelerator() if needs_device else None,
        )
        self.builder: object = self._builder
        self._taken: list[list[ProcessGroup]] = []
        self.exchange: _core.Exchange | None = exchange
        self.steps: Sequence[Step] = steps
        if request.name != WORLD_NAME and features.uses_nccl(request.backend):
            # Separate jobs may run different versions of torch, whose classes cannot meet.
            terms.append(("torch's NCCL class", features.nccl_class().__name__))
        self.terms: Sequence[tuple[str, str]] = terms

    def commit(self) -> dict[str, Built]:
        # No signal handler can run between taking the groups and keeping them.
        self._taken.extend(itertools.starmap(self._builder.take_groups, [()]))
        built = {}
        for group, (spec, on_demand, own) in zip(self._taken[0], self._planned, strict=True):
            by_extension = "nccl" not in spec.libraries or nccl.fallback_reason() is None
            built[spec.name] = Built(group, spec, on_demand, by_extension, own)
        return built

    def release(self) -> None:
        self._planned, self._taken = [], []

    def cancel(self) -> None:
        self._builder.cancel()
