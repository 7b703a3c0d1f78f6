"""Builds groups through c10d's C++ API. Import it only after ``load_host``."""

import contextlib
import functools
import os
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from rankgroups import _core, _host
from rankgroups._engines import nccl
from rankgroups._engines.base import (
    WORLD_NAME,
    Built,
    Communicator,
    RollCall,
    Settings,
    Step,
    Venue,
)
from rankgroups._engines.first_use import FirstUse
from rankgroups._store import network
from rankgroups._store.calls import OpenStore
from rankgroups._torch import features
from rankgroups.report import GroupReport

# A wait for NCCL's ids outlasts the call's deadline, whose error can name a rank.
_MARGIN = timedelta(minutes=1)
_TYPES = {"gloo": ProcessGroup.BackendType.GLOO, "nccl": ProcessGroup.BackendType.NCCL}


@functools.cache
def _served(backend: str) -> list[tuple[torch.device, ProcessGroup.BackendType, str]]:
    """NCCL goes last, which makes it the default backend."""
    served = sorted(features.backend_map(backend).items(), key=lambda pair: pair[1])
    return [(torch.device(kind), _TYPES[name], name) for kind, name in served]


def assemble(
    spec: Communicator,
    store: Store,
    backends: dict[str, features.Backend],
    device: torch.device | None,
    lazy: bool,
    checks_collectives: bool,
) -> ProcessGroup:
    """A group of these backends, by library. Unless it is ``lazy``, NCCL's init blocks here."""
    bare = backends.get("nccl")
    if checks_collectives:
        for library, backend in backends.items():
            own = dist.PrefixStore(f"{library}/", store)
            backends[library] = features.debug_wrapped(backend, spec.name, own, spec.timeout)
    bindings = [
        (kind, of_backend, backends[name]) for kind, of_backend, name in _served(spec.backend)
    ]
    if device is not None and device.type not in features.backend_map(spec.backend):
        device = None
    group = _host.assemble(store, spec.name, spec.description, bindings, device, not lazy)
    if bare is not None:
        nccl.finish(spec, bare, lazy)
    return group


class NativeEngine:
    name = "native"

    def __init__(
        self,
        settings: Settings,
        communicators: Sequence[Communicator],
        patience: timedelta,
        call_the_roll: RollCall,
    ) -> None:
        """``communicators`` are in connection order. None gives up on a peer within
        ``patience``.
        """
        self._settings, self._communicators, self._patience = settings, communicators, patience
        self._call_the_roll = call_the_roll
        self._interfaces = network.gloo_interfaces()
        self._gloo = [c for c in communicators if "gloo" in c.libraries]
        members = [c.members for c in self._gloo]
        connect = settings.connect if features.gloo_can_connect_late() else "eager"
        self._exchange = _core.Exchange(settings.rank, members, connect, _core.PREFETCH_LIMIT)
        names = [c.name for c in self._gloo]
        self._on_demand = dict(zip(names, self._exchange.on_demand(), strict=True))
        self._batch: _host.Batch | None = None
        self._groups: list[tuple[ProcessGroup, Store]] = []
        self._store: Store | None = None
        self.open_store: OpenStore = _host.open_store
        self.chooses_address = not self._interfaces
        self.reads_store_later = self._exchange.reads_later()
        self.terms = [
            ("gloo interfaces", str(len(self._interfaces) or 1)),
            ("gloo transport", os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP")),
        ]
        if settings.name != WORLD_NAME and "nccl" in features.libraries(settings.backend):
            # Separate jobs may run different versions of torch, whose classes cannot meet.
            self.terms.append(("torch's NCCL class", features.nccl_class().__name__))
        self.steps: Sequence[Step] = [
            ("gloo", "gloo's handshakes", None),
            *(c.step for c in communicators),
        ]
        self.step = 0

    def prepare(self, address: str) -> tuple[_core.Exchange, bytes, bytes]:
        settings = self._settings
        specs = [
            _host.GlooSpec(
                c.name, c.ranks, c.ranks.index(settings.rank), self._on_demand[c.name], c.timeout
            )
            for c in self._gloo
        ]
        # With this set, gloo tells a device's connections apart by rank alone.
        by_rank = os.environ.get("GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER") in ("1", "True")
        listen = _host.Listen(self._interfaces, address)
        self._batch = _host.Batch(specs, listen, settings.share_device and not by_rank)
        return self._exchange, self._batch.bundle(False), self._batch.bundle(True)

    def connect(self, venue: Venue, addresses: list[bytes]) -> None:
        batch, self._store = self._batch, venue.store
        assert batch is not None
        remote = _host.Remote(venue.store, venue.where, _core.later_prefix(venue.epoch))
        gloo = dict(zip(self._on_demand, batch.connect(addresses, remote), strict=True))
        groups: list[tuple[ProcessGroup, Store]] = []
        # One at a time, in the order that all ranks share: NCCL's initialisation blocks.
        for step, communicator in enumerate(self._communicators, 1):
            if self._batch is not batch:
                return
            self.step = step
            groups.append(self._assemble(communicator, venue, gloo.get(communicator.name)))
        self._groups = groups

    def _assemble(
        self, spec: Communicator, venue: Venue, gloo: features.Backend | None
    ) -> tuple[ProcessGroup, Store]:
        settings, prefix = self._settings, f"{_core.epoch_prefix(venue.epoch)}/{spec.name}/"
        store, device = dist.PrefixStore(prefix, venue.home), spec.device
        backends, first_use = {} if gloo is None else {"gloo": gloo}, None
        if "nccl" in spec.libraries:
            place = (
                store,
                spec.ranks.index(settings.rank),
                max(spec.timeout, self._patience) + _MARGIN,
            )
            if nccl.is_lazy(spec, settings):
                first_use = FirstUse(spec, f"{prefix}ids/", self._call_the_roll)
                ids = first_use.store(*place)
            else:
                ids = _host.id_store(
                    *place, dist.PrefixStore(f"{prefix}ids/", venue.ids(spec.name))
                )
            device = nccl.device_for(spec, settings)
            backends["nccl"] = nccl.create(spec, ids, settings, device, self._patience)
        group = assemble(
            spec, store, backends, device, bool(first_use), settings.checks_collectives
        )
        if first_use is not None:
            first_use.attach(group)
        return group, store

    def commit(self) -> dict[str, Built]:
        built = {
            spec.name: Built(group, self._report(spec), store)
            for spec, (group, store) in zip(self._communicators, self._groups, strict=True)
        }
        assert self._batch is not None
        assert self._store is not None
        for key in self._batch.stray_keys():
            with contextlib.suppress(dist.DistError):
                self._store.delete_key(key)
        self.cancel()
        return built

    def cancel(self) -> None:
        batch, self._batch, self._groups, self._store = self._batch, None, [], None
        if batch is not None:
            batch.cancel()

    def _report(self, spec: Communicator) -> GroupReport:
        on_demand, native = self._on_demand.get(spec.name, False), True
        if "nccl" in spec.libraries:
            on_demand, native = nccl.is_lazy(spec, self._settings), nccl.fallback_reason() is None
        connection, constructor = (
            "on_demand" if on_demand else "eager",
            "c++" if native else "torch",
        )
        return GroupReport(
            spec.name, spec.description, spec.ranks, spec.backend, connection, constructor
        )
