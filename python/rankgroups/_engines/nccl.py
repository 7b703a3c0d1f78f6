"""Allocates NCCL and RCCL backends, which members then initialise without the rest of the world."""

import functools
from typing import cast

import torch
from torch.distributed import ProcessGroup, Store

from rankgroups._engines.base import Communicator, Settings
from rankgroups._extension import loader
from rankgroups._store import endpoint
from rankgroups._torch import registry
from rankgroups.errors import NativeUnavailable


@functools.cache
def fallback_reason() -> str | None:
    """Loads the C++ module, or says why torch's class has to allocate the backends."""
    try:
        loader.load_nccl()
    except NativeUnavailable as error:
        return f"torch's class allocates the NCCL backends, because {error}"
    return None


def device_for(spec: Communicator, settings: Settings) -> torch.device | None:
    """The device that torch would bind this group to."""
    if spec.device is not None or not registry.binds_nccl_always():
        return spec.device
    local = endpoint.local_rank()
    index = settings.rank if local is None else local
    return torch.device("cuda", index % torch.cuda.device_count())


def is_lazy(spec: Communicator, group: ProcessGroup) -> bool:
    return group.bound_device_id is None or getattr(spec.options, "lazy_init", False)


def create(spec: Communicator, store: Store, settings: Settings) -> registry.Backend:
    # Each thread has its own current device, and the default would open a context on device 0.
    if settings.device.type == "cuda":
        torch.cuda.set_device(settings.device)
    timeout = settings.timeout_for(spec.backend)
    options = registry.nccl_options(spec.options, spec.name, spec.description, spec.ranks, timeout)
    arguments = (store, spec.ranks.index(settings.rank), len(spec.ranks), options)
    if fallback_reason() is not None:
        return cast(registry.Backend, registry.nccl_class()(*arguments))
    from rankgroups import _nccl

    return _nccl.create(*arguments)
