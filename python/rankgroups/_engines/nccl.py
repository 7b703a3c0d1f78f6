"""Allocates NCCL and RCCL backends, which members then initialise without the rest of the world."""

import functools
from datetime import timedelta
from typing import cast

import torch
from torch.distributed import Store

from rankgroups import _environment
from rankgroups._engines.base import WORLD_NAME, Communicator, Settings
from rankgroups._extension import loader
from rankgroups._torch import features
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
    """The device that torch would bind this group to, unless that would keep it from being lazy."""
    if spec.lazy and (
        not features.nccl_can_wait() or (spec.name == WORLD_NAME and features.splits_a_lazy_world())
    ):
        return None
    if spec.device is not None or not features.binds_nccl_always():
        return spec.device
    local = _environment.local_rank()
    index = settings.rank if local is None else local
    return torch.device("cuda", index % torch.cuda.device_count())


def is_lazy(spec: Communicator, settings: Settings) -> bool:
    """Whether its communicator is initialised at first use."""
    return (
        spec.lazy or getattr(spec.options, "lazy_init", False) or device_for(spec, settings) is None
    )


def create(
    spec: Communicator,
    store: Store,
    settings: Settings,
    device: torch.device | None,
    patience: timedelta,
) -> features.Backend:
    """Until ``finish``, it waits for its peers for at least ``patience``."""
    # Each thread has its own current device, and the default would open a context on device 0.
    if (current := device or settings.device).type == "cuda" and not is_lazy(spec, settings):
        torch.cuda.set_device(current)
    timeout = max(spec.timeout, patience)
    options = features.nccl_options(spec.options, spec.name, spec.description, spec.ranks, timeout)
    if spec.lazy and hasattr(options, "lazy_init"):
        options.lazy_init = True
    arguments = (store, spec.ranks.index(settings.rank), len(spec.ranks), options)
    if fallback_reason() is not None:
        return cast(features.Backend, features.nccl_class()(*arguments))
    from rankgroups import _nccl

    return _nccl.create(*arguments)


def finish(spec: Communicator, backend: features.Backend, lazy: bool) -> None:
    """Waits for a non-blocking init, and gives the backend its own timeout."""
    if not lazy:
        if fallback_reason() is not None:
            features.await_nccl_init(backend)
        else:
            from rankgroups import _nccl

            _nccl.await_init(backend)
    backend.set_timeout(spec.timeout)
