"""What this torch offers, and how it is set up. Features are detected, not versions."""

import functools
import gc
import importlib
import inspect
import operator
import re
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeAlias, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from rankgroups import _core
from rankgroups._torch import private
from rankgroups._torch.private import bindings, c10d

# torch.distributed has a function under this module's name.
_rendezvous = importlib.import_module("torch.distributed.rendezvous")

Backend: TypeAlias = torch._C._distributed_c10d.Backend
_Value = TypeVar("_Value")

HAS_TORCHCOMMS = hasattr(c10d, "_use_torchcomms_enabled")
_TESTED_RELEASES = re.compile(r"2\.(9|1[0-6])\.\d+(\+.*)?")

_asked = operator.attrgetter(
    "_is_barrier_after_init",
    "Backend",
    "BackendConfig",
    "BackendConfig.__init__",
    "BackendConfig.get_device_backend_map",
)
_caches: list[Any] = []
_snapshot = _core.Snapshot([], [])
_functions: tuple[object, ...] = ()


def is_tested_release() -> bool:
    """For what rests on the insides of gloo, where no feature shows a change."""
    return bool(_TESTED_RELEASES.fullmatch(torch.__version__))


def cached(function: Callable[..., _Value]) -> Callable[..., _Value]:
    """For what follows from its arguments and from the settings that ``notice_changes`` reads."""
    _caches.append(wrapper := functools.lru_cache(typed=True)(function))
    return wrapper


def notice_changes() -> None:
    """Each call starts with this. A program may change variables, torch's tables of backends, its
    switch for torchcomms and the functions that we ask at any time.
    """
    global _snapshot, _functions
    functions = uses_torchcomms(), *map(id, _asked(c10d))
    if functions != _functions or not _snapshot.is_current():
        _snapshot, _functions = _core.Snapshot(*tables()), functions
        for each in _caches:
            each.cache_clear()


def tables() -> tuple[list[tuple[dict[str, Any], set[str]]], list[list[str]]]:
    """Returns torch's tables of backends for a ``Snapshot``: dicts with their keys, and lists."""
    names = {"default_device_backend_map", "backend_capability", "_plugins"}
    found = [getattr(dist.Backend, name) for name in names]
    dicts = [(namespace(dist.Backend), names), *((table, set(table)) for table in found)]
    return dicts, list(dist.Backend.backend_capability.values())


def namespace(owner: type) -> dict[str, Any]:
    """Returns the dict itself, of which ``vars`` gives only a view."""
    found: dict[str, Any] = gc.get_referents(vars(owner))[0]
    return found


def default_timeout(backend: str) -> timedelta:
    """A program may assign torch's defaults at any time."""
    ask = getattr(c10d, "_get_default_timeout", None)
    return ask(backend) if ask else dist.default_pg_timeout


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


@cached
def backend_config(backend: str) -> Any:
    return c10d.BackendConfig(backend)


@cached
def backend_map(backend: str) -> dict[str, str]:
    """Which backend serves which kind of device, as in ``{"cpu": "gloo", "cuda": "gloo"}``."""
    return dict(backend_config(backend).get_device_backend_map())


@cached
def libraries(backend: str) -> frozenset[str]:
    return frozenset(backend_map(backend).values())


@cached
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
    return HAS_TORCHCOMMS and bool(c10d._use_torchcomms_enabled())


def delegates_groups(default: ProcessGroup) -> bool:
    """Whether something other than c10d's own backends makes the world's subgroups."""
    return type(default) is not ProcessGroup or uses_torchcomms()


def has_context(device: torch.device) -> bool:
    """Whether the program has chosen or used this GPU, rather than only asked about it."""
    probe = getattr(torch._C, f"_{device.type}_hasPrimaryContext", None)
    return probe is not None and bool(probe(device.index))


def creator_of(library: str) -> Any:
    """The function that torch makes such backends with, where it keeps a table of them."""
    plugin = dist.Backend._plugins.get(library.upper())
    return plugin and plugin.creator_fn


def replaced_library(backend: str) -> str | None:
    """One of torch's names under which the program has registered a backend of its own."""
    for library in libraries(backend):
        creator = creator_of(library)
        if creator is not None and getattr(creator, "__globals__", None) is not vars(c10d):
            return library
    return None


def has_completion_hooks(group: ProcessGroup) -> bool:
    return bool(group._has_hooks())
