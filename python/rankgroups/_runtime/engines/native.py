"""Builds groups through c10d's C++ API. Import it only after ``load_host``."""

import contextlib
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from rankgroups import _core, _host
from rankgroups._core import epoch_prefix, later_prefix
from rankgroups._runtime.engines import nccl
from rankgroups._runtime.engines.base import (
    WORLD_NAME,
    Addresses,
    Built,
    Communicator,
    RollCall,
    Settings,
    Step,
    Venue,
)
from rankgroups._runtime.engines.first_use import FirstUse
from rankgroups._runtime.store import network
from rankgroups._runtime.store.calls import OpenStore
from rankgroups._torch import features

# A wait for NCCL's ids outlasts the call's deadline, whose error can name a rank.
_MARGIN = timedelta(minutes=1)
_HANDSHAKES: Step = ("gloo", "gloo's handshakes", None)
_TYPES = {"gloo": ProcessGroup.BackendType.GLOO, "nccl": ProcessGroup.BackendType.NCCL}


@features.cached_by_backend
def _served(backend: str) -> _host.Served:
    """NCCL goes last, which makes it the default backend."""
    served = sorted(features.backend_map(backend).items(), key=lambda pair: pair[1])
    return _host.Served([(torch.device(kind), _TYPES[name], name) for kind, name in served])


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
    if device is not None and device.type not in features.backend_map(spec.backend):
        device = None
    parts = store, spec.name, spec.description, _served(spec.backend), backends
    if lazy and device is not None and not features.nccl_can_wait():
        group = _host.assemble(*parts, None, False)
        _host.bind_unconnected(group, device)
    else:
        group = _host.assemble(*parts, device, not lazy)
    if bare is not None:
        nccl.finish(spec, bare, lazy)
    return group


class NativeEngine:
    name = "native"
    open_store: OpenStore = staticmethod(_host.open_store)
    step = 0

    def __init__(
        self,
        settings: Settings,
        communicators: Sequence[Communicator],
        patience: timedelta,
        call_the_roll: RollCall,
        awaits_all: bool,
    ) -> None:
        """``communicators`` are in connection order. None gives up on a peer within
        ``patience``. If the call ``awaits_all``, every member has connected before any commits.
        """
        self._settings, self._communicators, self._patience = settings, communicators, patience
        self._call_the_roll, self._awaits_all = call_the_roll, awaits_all
        self._interfaces = interfaces = network.gloo_interfaces()
        self._gloo = [spec for spec in communicators if "gloo" in spec.libraries]
        self.steps: Sequence[Step] = [_HANDSHAKES, *(spec.step for spec in communicators)]
        members = [spec.members for spec in self._gloo]
        transport = _core.getenv("GLOO_DEVICE_TRANSPORT") or "TCP"
        # gloo's TLS, UV and ibverbs transports cannot connect late.
        connect = settings.connect if transport == "TCP" else "eager"
        self._exchange = _core.Exchange(settings.rank, members, connect, _core.PREFETCH_LIMIT)
        self._on_demand: dict[str, bool] = {}
        self._batch: _host.Batch | None = None
        self._built: dict[str, Built] = {}
        self._store: Store | None = None
        self.chooses_address = not interfaces
        self.reads_store_later = self._exchange.reads_later()
        self.starts_threads = settings.checks_collectives or features.uses_nccl(*settings.backends)
        self.terms: tuple[tuple[str, str], ...] = (
            ("gloo interfaces", str(len(interfaces) or 1)),
            ("gloo transport", transport),
        )
        if settings.name != WORLD_NAME and features.uses_nccl(settings.backend):
            # Separate jobs may run different versions of torch, whose classes cannot meet.
            self.terms += (("torch's NCCL class", features.nccl_class().__name__),)

    def prepare(self, address: str) -> Addresses:
        settings, specs = self._settings, []
        for spec, on_demand in zip(self._gloo, self._exchange.on_demand(), strict=True):
            self._on_demand[spec.name] = on_demand
            index = spec.ranks.index(settings.rank)
            specs.append((spec.name, spec.ranks, index, on_demand, spec.timeout))
        # With this set, gloo tells a device's connections apart by rank alone.
        by_rank = _core.getenv("GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER") in ("1", "True")
        shares = settings.share_device and not by_rank
        self._batch = batch = _host.Batch(specs, self._interfaces, address, shares)
        return self._exchange, *batch.bundles()

    def connect(self, venue: Venue, addresses: list[bytes]) -> None:
        batch, self._store = self._batch, venue.store
        assert batch is not None
        gloo = iter(batch.connect(addresses, venue.store, venue.where, later_prefix(venue.epoch)))
        built = {}
        # One at a time, in the order that all ranks share: NCCL's initialisation blocks.
        for step, spec in enumerate(self._communicators, 1):
            if self._batch is not batch:
                return
            self.step = step
            backends = {"gloo": next(gloo)} if "gloo" in spec.libraries else {}
            built[spec.name] = self._assemble(spec, venue, backends)
        self._built = built

    def _assemble(
        self, spec: Communicator, venue: Venue, backends: dict[str, features.Backend]
    ) -> Built:
        settings, prefix = self._settings, f"{epoch_prefix(venue.epoch)}/{spec.name}/"
        store, device, first_use = dist.PrefixStore(prefix, venue.home), spec.device, None
        on_demand, by_extension = self._on_demand.get(spec.name, False), True
        if "gloo" in backends:
            _host.set_store(backends["gloo"], store)
        if "nccl" in spec.libraries:
            place = (
                store,
                spec.ranks.index(settings.rank),
                max(spec.timeout, self._patience) + _MARGIN,
            )
            if nccl.is_lazy(spec):
                first_use = FirstUse(spec, f"{prefix}ids/", self._call_the_roll)
                ids = first_use.store(*place)
            else:
                ids = _host.id_store(
                    *place, dist.PrefixStore(f"{prefix}ids/", venue.ids(spec.name))
                )
            device = nccl.device_for(spec, settings)
            backends["nccl"] = nccl.create(spec, ids, settings, device, self._patience)
            on_demand, by_extension = bool(first_use), nccl.fallback_reason() is None
        group = assemble(
            spec, store, backends, device, bool(first_use), settings.checks_collectives
        )
        if first_use is not None:
            first_use.attach(group)
        return Built(group, spec, on_demand, by_extension, store)

    def commit(self) -> dict[str, Built]:
        batch, built, store = self._batch, self._built, self._store
        assert batch is not None
        assert store is not None
        self._batch, self._built, self._store = None, {}, None
        # These hold the addresses of further interfaces, which a slower peer has yet to read.
        for key in batch.stray_keys() if self._awaits_all else ():
            with contextlib.suppress(dist.DistError):
                store.delete_key(key)
        return built

    def cancel(self) -> None:
        batch, self._batch, self._built, self._store = self._batch, None, {}, None
        if batch is not None:
            batch.cancel()
