"""Allocates NCCL and RCCL backends, which members then initialise without the rest of the world."""

import functools
from datetime import timedelta

import torch
from torch.distributed import Store

from rankgroups._build import loader
from rankgroups._calls.planning import Request
from rankgroups._calls.spec import GroupSpec
from rankgroups._calls.world import World
from rankgroups._torch import devices, nccl_features
from rankgroups.errors import NativeUnavailable


@functools.cache
def fallback_reason() -> str | None:
    """Loads the C++ module, or says why torch's class has to allocate the backends."""
    try:
        loader.load_nccl()
    except NativeUnavailable as error:
        return f"torch's class allocates the NCCL backends, because {error}"
    return None


def placed(world: World, request: Request, spec: GroupSpec) -> GroupSpec:
    """Fills in what an NCCL group takes from the process as it is now: its device, which newer
    versions of torch always choose, and NCCL's variables unless torch would connect it later.
    """
    if "nccl" not in spec.libraries:
        return spec
    device = spec.device
    if device is None and nccl_features.binds_nccl_always():
        device = (
            nccl_features.torchs_gpu(world.rank) if request.routed else _our_gpu(world, request)
        )
    variables = None if is_lazy_anyway(spec) else loader.host.nccl_environment()
    return spec._replace(device=device, environment=variables)


def _our_gpu(world: World, request: Request) -> torch.device:
    asked = request.options.device
    device = devices.choose(asked if asked.type == "cuda" else torch.device("cuda"), world.rank)
    devices.require(device)
    return device


def is_lazy_anyway(spec: GroupSpec) -> bool:
    """Whether torch would initialise its communicator at first use."""
    is_unbound = spec.device is None and not nccl_features.binds_nccl_always()
    return is_unbound or getattr(spec.options, "lazy_init", False)


def is_lazy(spec: GroupSpec) -> bool:
    return spec.lazy or is_lazy_anyway(spec)


def maker(spec: GroupSpec, timeout: timedelta, dumps: bool) -> object:
    """Returns what the C++ has make this backend, which then waits for its peers for ``timeout``.
    If it ``dumps``, it is the one of the process that dumps the flight recorder on a failure.
    """
    name = spec.torchs_name or spec.name
    options = nccl_features.nccl_options(spec.options, name, spec.description, spec.ranks, timeout)
    if spec.lazy and hasattr(options, "lazy_init"):
        options.lazy_init = True
    if fallback_reason() is not None:
        return _TorchsMaker(options, spec.device)
    return loader.nccl.maker(options, nccl_features.nccl_keeps_thread_state(), dumps)


class _TorchsMaker:
    """Does through torch's Python class what the C++'s ``NcclMaker`` does."""

    def __init__(self, options: object, device: torch.device | None) -> None:
        self._options, self._device = options, device

    def create(self, ids: Store, index: int, size: int) -> object:
        # A class that is always bound connects as it is made, and would guess the device.
        place = [self._device] if nccl_features.binds_nccl_always() else []
        return nccl_features.nccl_class()(ids, index, size, self._options, *place)

    def connect(self, backend: object, device: torch.device) -> None:
        nccl_features.connect_nccl(backend, device)

    def await_init(self, backend: object) -> bool:
        nccl_features.await_nccl_init(backend)
        return nccl_features.keeps_thread_state(backend)
