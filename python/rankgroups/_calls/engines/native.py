"""Describes a call's groups to the C++ module, which builds them through c10d's API."""

import itertools
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

import torch
from torch.distributed import ProcessGroup

from rankgroups import _core
from rankgroups._build.loader import host
from rankgroups._calls import sharing
from rankgroups._calls.engines import base, first_use, nccl
from rankgroups._calls.engines.base import Built
from rankgroups._calls.requests import Members, Settings, Terms
from rankgroups._calls.sharing import Assignment
from rankgroups._calls.spec import GroupSpec, Step
from rankgroups._calls.world import World
from rankgroups._layout import environment
from rankgroups._torch import devices, features, nccl_features

_HANDSHAKES: Step = ("gloo", "gloo's handshakes", None, False)
_TYPES = {"gloo": ProcessGroup.BackendType.GLOO, "nccl": ProcessGroup.BackendType.NCCL}


class Connecting(NamedTuple):
    """How one call connects its groups."""

    settings: Settings
    members: Members
    #: The least that anything waits for a peer: in the call, and at a lazy group's first use.
    timeout: timedelta
    first_use_timeout: timedelta
    is_resume: bool = False


@features.cached
def _served(backend: str) -> "host.Served":
    """Lists a group's kinds of device. NCCL goes last, which makes it the default backend."""
    served = sorted(features.backend_map(backend).items(), key=lambda pair: pair[1])
    return host.Served([(torch.device(kind), _TYPES[name]) for kind, name in served])


class _Gloo(NamedTuple):
    """How gloo's backends are to be built, given the variables."""

    connect: str
    interfaces: list[str]
    shares_device: bool
    #: Whether the C++ may rely on the insides of this gloo.
    is_known: bool
    #: What members must agree on, apart from their groups.
    terms: Terms


@features.cached
def _gloo(settings: Settings, checks_collectives: bool) -> _Gloo:
    interfaces = environment.gloo_interfaces()
    transport = _core.getenv("GLOO_DEVICE_TRANSPORT") or "TCP"
    # With this set, gloo tells a device's connections apart by rank alone.
    by_rank = _core.getenv("GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER") in ("1", "True")
    terms = base.common_terms(NativeEngine.name, checks_collectives)
    terms += [("gloo interfaces", str(len(interfaces) or 1)), ("gloo transport", transport)]
    return _Gloo(
        # gloo's TLS, UV and ibverbs transports cannot connect late.
        settings.connect if transport == "TCP" else "eager",
        interfaces,
        settings.share_device and not by_rank,
        transport == "TCP" and features.is_tested_release(),
        terms,
    )


def fields(
    world: World, spec: GroupSpec, on_demand: bool, of_nccl: "host.NcclFields | None"
) -> "host.GroupFields":
    is_bound = spec.device is not None and spec.device.type in features.backend_map(spec.backend)
    # torch's own splits have no checking wrapper.
    is_checked = world.checks_collectives and "_split" not in spec.name
    return (
        spec.name,
        spec.description,
        spec.ranks,
        spec.ranks.index(world.rank),
        spec.timeout,
        on_demand,
        _served(spec.backend),
        spec.device if is_bound else None,
        of_nccl,
        features.debug_wrapped if is_checked else None,
    )


def nccl_fields(
    spec: GroupSpec,
    own: Assignment,
    least_timeout: timedelta,
    roll_call: _core.FirstUse | None = None,
    agreement: str = "",
    dumps: bool = False,
) -> "host.NcclFields":
    is_lazy, timeout = nccl.is_lazy(spec), max(spec.timeout, least_timeout)
    return (
        nccl.maker(spec, timeout, dumps),
        timeout + timedelta(seconds=_core.seconds("store_margin")),
        is_lazy,
        roll_call,
        spec.reconnects_on,
        is_lazy and not nccl_features.nccl_can_wait(),
        own.comm.native,
        own.borrows,
        spec.lazy and not nccl.is_lazy_anyway(spec),
        agreement,
    )


class NativeEngine:
    name = "native"
    placeholders: Sequence[ProcessGroup] = ()

    def __init__(self, world: World, specs: Sequence[GroupSpec], how: Connecting) -> None:
        """``specs`` are in connection order."""
        world.connection.go_native()
        settings, is_checked = how.settings, world.checks_collectives
        gloo = _gloo(settings, is_checked)
        on_gloo = [spec.members for spec in specs if "gloo" in spec.libraries]
        exchange = _core.Exchange(world.rank, on_gloo, gloo.connect, _core.PREFETCH_LIMIT)
        on_demand, groups, steps = iter(exchange.on_demand()), [], [_HANDSHAKES]
        terms, has_nccl = list(gloo.terms), False
        # A world that is made again has given up the process's first NCCL backend.
        dumps = how.is_resume and how.members is None
        self._planned: list[tuple[GroupSpec, bool, Assignment | None]] = []
        for spec, own in sharing.assign(world.duplicates, specs):
            is_late = "gloo" in spec.libraries and next(on_demand)
            of_nccl, waits, exchanges_ids = None, is_late, False
            if own is not None:
                has_nccl = True
                roll_call, may_share = None, bool(settings.share or spec.shares)
                if nccl.is_lazy(spec) and not own.borrows:
                    own.comm.is_lazy = True
                    roll_call = first_use.prepare(world, spec, how.first_use_timeout, how.is_resume)
                # The check-in can compare this only if all its members build the same groups.
                agreement = str(own) if may_share else ""
                if may_share and how.members is not None and not how.is_resume:
                    terms.append(("for NCCL", agreement))
                    agreement = ""
                of_nccl = nccl_fields(spec, own, how.timeout, roll_call, agreement, dumps)
                dumps = dumps and own.borrows
                waits = nccl.is_lazy(spec) and not (own.comm.native.is_whole or spec.reconnects_on)
                exchanges_ids = may_share or not waits
            groups.append(fields(world, spec, is_late, of_nccl))
            steps.append(spec.step(exchanges_ids))
            self._planned.append((spec, waits, own))
        self._builder = host.Builder(
            groups,
            gloo.interfaces,
            gloo.shares_device,
            gloo.is_known,
            # Each thread has a current device of its own.
            devices.chosen_accelerator() if has_nccl or is_checked else None,
        )
        self.builder: object = self._builder
        self._taken: list[list[ProcessGroup]] = []
        self.exchange: _core.Exchange | None = exchange
        self.steps: Sequence[Step] = steps
        if world.is_between_jobs and has_nccl:
            # Separate jobs may run different versions of torch, whose classes cannot meet.
            terms.append(("torch's NCCL class", nccl_features.nccl_class().__name__))
        self.terms: Terms = terms

    def commit(self) -> dict[str, Built]:
        # No signal handler can run between taking the groups and keeping them.
        self._taken.extend(itertools.starmap(self._builder.take_groups, [()]))
        built = {}
        for group, (spec, on_demand, own) in zip(self._taken[0], self._planned, strict=True):
            by_extension = own is None or nccl.fallback_reason() is None
            built[spec.name] = Built(group, spec, on_demand, by_extension, own, self.exchange)
        return built

    def release(self) -> None:
        self._planned, self._taken = [], []

    def cancel(self) -> None:
        self._builder.cancel()
