"""Allocates NCCL and RCCL backends, which members then initialise without the rest of the world."""

import functools
from datetime import timedelta

import torch
from torch.distributed import Store

from rankgroups._build import loader
from rankgroups._calls.request import Request
from rankgroups._calls.spec import GroupSpec
from rankgroups._torch import devices, features
from rankgroups.errors import NativeUnavailable


@functools.cache
def fallback_reason() -> str | None:
    """Loads the C++ module, or says why torch's class has to allocate the backends."""
    try:
        loader.load_nccl()
    except NativeUnavailable as error:
        return f"torch's class allocates the NCCL backends, because {error}"
    return None


def device_for(request: Request, spec: GroupSpec) -> torch.device | None:
    """The device that this group is bound to. Newer versions of torch always have one."""
    if spec.device is not None or not features.binds_nccl_always():
        return spec.device
    if request.is_routed:
        return features.torchs_gpu(request.world.rank)
    asked = request.device if request.device.type == "cuda" else torch.device("cuda")
    devices.require(device := devices.choose(asked, request.world.rank))
    return device


def is_lazy(spec: GroupSpec) -> bool:
    """Whether its communicator is initialised at first use."""
    is_unbound = spec.device is None and not features.binds_nccl_always()
    return spec.lazy or getattr(spec.options, "lazy_init", False) or is_unbound


def maker(spec: GroupSpec, device: torch.device | None, timeout: timedelta) -> object:
    """What the C++ has make this backend, which then waits for its peers for ``timeout``."""
    options = features.nccl_options(spec.options, spec.name, spec.description, spec.ranks, timeout)
    if spec.lazy and hasattr(options, "lazy_init"):
        options.lazy_init = True
    if fallback_reason() is not None:
        return _TorchsMaker(options, device)
    from rankgroups import _nccl

    return _nccl.maker(options, features.nccl_keeps_thread_state())


class _TorchsMaker:
    """As the C++'s ``NcclMaker``."""

    def __init__(self, options: object, device: torch.device | None) -> None:
        self._options, self._device = options, device

    def create(self, ids: Store, index: int, size: int) -> object:
        # A class that is always bound connects as it is made, and would guess the device.
        place = [self._device] if features.binds_nccl_always() else []
        return features.nccl_class()(ids, index, size, self._options, *place)

    def connect(self, backend: object, device: torch.device) -> None:
        features.connect_nccl(backend, device)

    def await_init(self, backend: object) -> bool:
        features.await_nccl_init(backend)
        return features.keeps_thread_state(backend)
