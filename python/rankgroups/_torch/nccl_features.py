"""What this torch's NCCL class offers, and how it is set up."""

import copy
import functools
import inspect
import os
from collections.abc import Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from rankgroups._torch import private
from rankgroups._torch.features import backend_map, backend_of, creator_of
from rankgroups._torch.private import bindings, c10d

_OF_ONE_GROUP = {
    *("_timeout", "config", "global_ranks_in_group", "group_desc", "group_name"),
    *("split_color", "split_from"),
}


def uses_nccl2() -> bool:
    # torch enters its own backends in the table when it first reads their names.
    backend_map("nccl")
    return getattr(creator_of("nccl"), "__name__", None) == "_create_nccl2_process_group"


def chooses_nccl_class() -> bool:
    """Whether ``TORCH_DIST_USE_NCCL2`` picks one of two classes."""
    has_older = getattr(c10d, "_NCCL_LEGACY_AVAILABLE", True)
    return has_older and "TORCH_DIST_USE_NCCL2" in inspect.getsource(c10d)


def nccl_class() -> Any:
    return bindings.ProcessGroupNCCL2 if uses_nccl2() else bindings.ProcessGroupNCCL


def nccl_build_version() -> tuple[int, ...]:
    """Returns nothing for a torch without NCCL."""
    if not dist.is_nccl_available():
        return ()
    return tuple(bindings.ProcessGroupNCCL.get_build_nccl_version())


def is_nccl_options(options: object) -> bool:
    return dist.is_nccl_available() and isinstance(options, bindings.ProcessGroupNCCL.Options)


def nccl_options(
    given: object, name: str, description: str, ranks: Sequence[int], timeout: timedelta
) -> Any:
    """Options of its own for one backend, which will initialise from scratch and never split."""
    options: Any = bindings.ProcessGroupNCCL.Options() if given is None else copy.copy(given)
    options._timeout = timeout
    options.group_name = name
    options.global_ranks_in_group = list(ranks)
    if options.split_from is not None:
        options.split_from = None
    if hasattr(options, "group_desc"):
        options.group_desc = description
    return options


def nccl_settings(given: Any) -> tuple[object, ...]:
    """The values in NCCL's options that do not only say which group they are for."""
    if given is None:
        return _default_nccl_settings()
    return tuple(
        getattr(owner, name)
        for owner in (given, given.config)
        for name in dir(type(owner))
        if name not in _OF_ONE_GROUP and isinstance(getattr(type(owner), name), property)
    )


@functools.cache
def _default_nccl_settings() -> tuple[object, ...]:
    return nccl_settings(bindings.ProcessGroupNCCL.Options())


def connect_nccl(backend: Any, device: torch.device) -> None:
    """With ``lazy_init`` torch would ignore the request."""
    if was_lazy := getattr(backend.options, "lazy_init", False):
        backend.options.lazy_init = False
    try:
        backend.eager_connect_single_device(device)
    finally:
        if was_lazy:
            backend.options.lazy_init = True


def await_nccl_init(backend: Any) -> None:
    """For a non-blocking init of the older class. It holds the GIL while it waits."""
    if not uses_nccl2() and not backend._is_initialized():
        backend._comm_ptr()


def nccl_can_suspend() -> bool:
    version = tuple(bindings.ProcessGroupNCCL.get_runtime_nccl_version())
    return hasattr(nccl_class(), "suspend") and version >= (2, 29, 7)


def shares_resources(options: object) -> bool:
    """Whether an NCCL communicator with these options does so with those that are split from it."""
    by_options = getattr(getattr(options, "config", None), "split_share", None) == 1
    return by_options or os.environ.get("NCCL_COMM_SPLIT_SHARE_RESOURCES") == "1"


def symmetric_memory() -> Any:
    return private.require(bindings, "_SymmetricMemory")


def has_nccl_error(group: ProcessGroup) -> bool:
    backend = backend_of(group, torch.device("cuda"))
    return bool(backend.get_error().name != "SUCCESS")


def nccl_can_wait() -> bool:
    """Whether a backend that is bound to a device can put off its init."""
    return not uses_nccl2() or hasattr(bindings.ProcessGroupNCCL.Options, "lazy_init")


def splits_a_lazy_world() -> bool:
    """Whether torch tries to split groups from a bound world even if that is not connected. With
    the older class ``new_group`` does, and before 2.16 so does ``DeviceMesh``.
    """
    one_dimension = getattr(DeviceMesh, "_init_one_process_group", None)
    names = one_dimension.__code__.co_names if one_dimension else ()
    return not (uses_nccl2() and "supports_splitting" in names)


def binds_nccl_always() -> bool:
    """Whether torch gives an NCCL group a device, and connects it, even if nobody chose one."""
    return uses_nccl2() and hasattr(c10d, "_nccl2_device")


def torchs_gpu(rank: int) -> torch.device:
    """The device that such a torch gives this rank."""
    group = SimpleNamespace(
        process_group=None, enable_reconfigure=False, global_ranks_in_group=[rank], group_rank=0
    )
    return cast(torch.device, c10d._nccl2_device(group))


def keeps_thread_state(backend: Any) -> bool:
    """Whether a backend's communicator points into the storage of the thread that initialised or
    split it, as a non-blocking one does before NCCL 2.27.
    """
    config = getattr(getattr(backend, "options", None), "config", None)
    return getattr(config, "blocking", None) == 0 and nccl_keeps_thread_state()


@functools.cache
def nccl_keeps_thread_state() -> bool:
    return tuple(bindings.ProcessGroupNCCL.get_runtime_nccl_version()) < (2, 27)
