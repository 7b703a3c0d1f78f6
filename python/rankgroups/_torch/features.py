"""What this torch offers, and how it is set up. Features are detected, not versions."""

import copy
import functools
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, TypeAlias, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Store
from torch.distributed.device_mesh import DeviceMesh

from rankgroups._torch import private
from rankgroups._torch.private import bindings, c10d

# torch.distributed has a function under this module's name.
_rendezvous = importlib.import_module("torch.distributed.rendezvous")

Backend: TypeAlias = torch._C._distributed_c10d.Backend
_Value = TypeVar("_Value")

_TESTED_RELEASES = re.compile(r"2\.(9|1[0-6])\.\d+(\+.*)?")

_OF_ONE_GROUP = {
    *("_timeout", "config", "global_ranks_in_group", "group_desc", "group_name"),
    *("split_color", "split_from"),
}

_backend_caches: list[Any] = []
_backend_tables: list[Any] = []


def is_tested_release() -> bool:
    """For what rests on the insides of gloo, where no feature shows a change."""
    return bool(_TESTED_RELEASES.fullmatch(torch.__version__))


def cached_by_backend(function: Callable[..., _Value]) -> Callable[..., _Value]:
    """For what follows from torch's tables of backends, which a program or a plug-in may change."""
    _backend_caches.append(cached := functools.cache(function))
    return cached


def notice_new_backends() -> None:
    """Each call starts with this."""
    defaults, served = dist.Backend.default_device_backend_map, dist.Backend.backend_capability
    if [defaults, served] != _backend_tables:
        _backend_tables[:] = dict(defaults), {name: kinds[:] for name, kinds in served.items()}
        for cached in _backend_caches:
            cached.cache_clear()


def default_timeout(backend: str) -> timedelta:
    """A program may assign torch's defaults at any time."""
    ask = getattr(c10d, "_get_default_timeout", lambda _: dist.default_pg_timeout)
    return cast(timedelta, ask(backend))


def barrier_after_init() -> bool | None:
    """Whether torch ends each call with a barrier. ``None`` if it refuses the setting."""
    try:
        return bool(c10d._is_barrier_after_init() == 1)
    except ValueError:
        return None


def can_be_renumbered(group: ProcessGroup) -> bool:
    """Whether the program may change the group's ranks and size in place."""
    options = [getattr(backend, "options", None) for backend in backends_of(group)]
    return any(getattr(each, "enable_reconfigure", False) for each in options)


def has_been_reconfigured(group: Any) -> bool:
    """Whether it has been given new members in place, which leaves torch's rank tables stale."""
    try:
        handle: str = group.get_reconfigure_handle() if group.supports_reconfigure else ""
        # The third field is the latest change's number.
        return bool(handle) and handle.split(":")[2] != "-1"
    except (AttributeError, IndexError, RuntimeError):
        return False


@functools.cache
def store_has_tls() -> bool:
    return "tls_psk" in (dist.TCPStore.__init__.__doc__ or "")


def backend_of(group: ProcessGroup, device: torch.device | None = None) -> Any:
    """The backend for this kind of device, or else the first, out of any checking wrapper."""
    backend: Any = group._get_backend(device or group._device_types[0])
    return getattr(backend, "wrapped_pg", backend)


def backends_of(group: ProcessGroup) -> list[Any]:
    return [backend_of(group, device) for device in group._device_types]


def distinct_backends(group: ProcessGroup) -> list[Any]:
    return list({id(backend): backend for backend in backends_of(group)}.values())


def has_connected(backend: Any) -> bool:
    return bool(getattr(backend, "_is_initialized", lambda: True)())


def sequence_number(backend: Any) -> int:
    try:
        return int(backend._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return 0


def timeout_in(options: Any) -> timedelta | None:
    return cast(timedelta | None, getattr(options, "_timeout", None))


def timeout_of(group: ProcessGroup) -> timedelta | None:
    try:
        return timeout_in(backend_of(group).options)
    except (AttributeError, IndexError, RuntimeError):
        return None


@cached_by_backend
def backend_config(backend: str) -> Any:
    return c10d.BackendConfig(backend)


@cached_by_backend
def backend_map(backend: str) -> dict[str, str]:
    """Which backend serves which kind of device, as in ``{"cpu": "gloo", "cuda": "gloo"}``."""
    return dict(backend_config(backend).get_device_backend_map())


@cached_by_backend
def libraries(backend: str) -> frozenset[str]:
    return frozenset(backend_map(backend).values())


@cached_by_backend
def uses_nccl(*backends: str) -> bool:
    return any("nccl" in libraries(backend) for backend in backends)


def default_init_method() -> str | None:
    return cast(str | None, getattr(c10d, "_default_pg_init_method", None))


def has_rendezvous_handler(scheme: str) -> bool:
    return scheme in getattr(_rendezvous, "_rendezvous_handlers", {})


def new_group_keeps_order() -> bool:
    return "sort_ranks" in inspect.signature(dist.new_group).parameters


def debug_detail() -> bool:
    return bool(c10d.get_debug_level() == dist.DebugLevel.DETAIL)


def debug_wrapped(backend: Backend, name: str, store: Store, timeout: timedelta) -> Backend:
    """The checking wrapper of ``TORCH_DISTRIBUTED_DEBUG=DETAIL``. Blocks for every member."""
    wrap = private.require(c10d, "_create_process_group_wrapper")
    return cast(Backend, wrap(backend, name, store, backend.rank(), backend.size(), timeout))


def host_barrier(group: ProcessGroup) -> None:
    """``dist.barrier`` goes to the bound device even in a group that has gloo."""
    options = bindings.BarrierOptions()
    options.device = torch.device("cpu")
    work = cast(Any, group).barrier(opts=options)
    if work is not None:
        work.wait()


def untraced(function: Callable[..., _Value]) -> Callable[..., _Value]:
    """Wraps a function that C++ may call inside a compiled one, whose tracer would follow it."""

    def call(*arguments: object) -> _Value:
        is_traced = "torch._dynamo" in sys.modules
        return cast(
            _Value, (torch.compiler.disable(function) if is_traced else function)(*arguments)
        )

    return call


def uses_torchcomms() -> bool:
    return bool(vars(c10d).get("_use_torchcomms_enabled", bool)())


def delegates_groups(default: ProcessGroup) -> bool:
    """Whether something other than c10d's own backends makes the world's subgroups."""
    return type(default) is not ProcessGroup or uses_torchcomms()


def has_context(device: torch.device) -> bool:
    """Whether the program has chosen or used this GPU, rather than only asked about it."""
    probe = getattr(torch._C, f"_{device.type}_hasPrimaryContext", None)
    return probe is not None and bool(probe(device.index))


def _creator(library: str) -> Any:
    """The function that torch makes such backends with, where it keeps a table of them."""
    plugin = getattr(dist.Backend, "_plugins", {}).get(library.upper())
    return plugin and plugin.creator_fn


def replaced_library(backend: str) -> str | None:
    """One of torch's names under which the program has registered a backend of its own."""
    for library in libraries(backend):
        creator = _creator(library)
        if creator is not None and getattr(creator, "__globals__", None) is not vars(c10d):
            return library
    return None


def uses_nccl2() -> bool:
    # torch enters its own backends in the table when it first reads their names.
    backend_map("nccl")
    return getattr(_creator("nccl"), "__name__", None) == "_create_nccl2_process_group"


def chooses_nccl_class() -> bool:
    """Whether ``TORCH_DIST_USE_NCCL2`` picks one of two classes."""
    has_older = getattr(c10d, "_NCCL_LEGACY_AVAILABLE", True)
    return has_older and "TORCH_DIST_USE_NCCL2" in inspect.getsource(c10d)


def nccl_class() -> Any:
    return bindings.ProcessGroupNCCL2 if uses_nccl2() else bindings.ProcessGroupNCCL


def nccl_build_version() -> tuple[int, ...]:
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
    on_nccl = [each for each in backends_of(group) if hasattr(each, "get_error")]
    return any(backend.get_error().name != "SUCCESS" for backend in on_nccl)


def has_completion_hooks(group: ProcessGroup) -> bool:
    return bool(group._has_hooks())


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
