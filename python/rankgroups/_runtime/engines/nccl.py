"""Allocates NCCL and RCCL backends, which members then initialise without the rest of the world."""

import functools
from datetime import timedelta
from typing import cast

import torch
from torch.distributed import Store

from rankgroups._build import loader
from rankgroups._runtime import threads
from rankgroups._runtime.engines.base import Communicator, Settings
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


def device_for(spec: Communicator, settings: Settings) -> torch.device | None:
    """The device that this group is bound to. Newer versions of torch always have one."""
    if spec.device is not None or not features.binds_nccl_always():
        return spec.device
    if settings.is_routed:
        return features.torchs_gpu(settings.rank)
    asked = settings.device if settings.device.type == "cuda" else torch.device("cuda")
    devices.require(device := devices.choose(asked, settings.rank))
    return device


def is_lazy(spec: Communicator) -> bool:
    """Whether its communicator is initialised at first use."""
    is_unbound = spec.device is None and not features.binds_nccl_always()
    return spec.lazy or getattr(spec.options, "lazy_init", False) or is_unbound


def create(
    spec: Communicator,
    store: Store,
    settings: Settings,
    device: torch.device | None,
    patience: timedelta,
) -> features.Backend:
    """Until ``finish``, it waits for its peers for at least ``patience``."""
    timeout = max(spec.timeout, patience)
    options = features.nccl_options(spec.options, spec.name, spec.description, spec.ranks, timeout)
    if spec.lazy and hasattr(options, "lazy_init"):
        options.lazy_init = True
    arguments = (store, spec.ranks.index(settings.rank), len(spec.ranks), options)
    if fallback_reason() is not None:
        # A class that is always bound connects as it is made, and would guess the device.
        place = [device] if features.binds_nccl_always() else []
        return cast(features.Backend, features.nccl_class()(*arguments, *place))
    from rankgroups import _nccl

    return _nccl.create(*arguments)


def finish(spec: Communicator, backend: features.Backend, lazy: bool) -> None:
    """Waits for a non-blocking init, and gives the backend its own timeout."""
    if not lazy:
        keep_thread_for(backend)
        if fallback_reason() is not None:
            features.await_nccl_init(backend)
        else:
            from rankgroups import _nccl

            _nccl.await_init(backend)
    backend.set_timeout(spec.timeout)


def keep_thread_for(backend: features.Backend) -> None:
    """Keeps the worker that has begun an init, if NCCL will read its storage later."""
    if features.keeps_thread_state(backend):
        threads.never_end()
