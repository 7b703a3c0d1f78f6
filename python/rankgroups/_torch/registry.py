"""Every use of torch's private names. Features are detected, never versions."""

import copy
import functools
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias, cast

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d
from torch.distributed import ProcessGroup, Store, distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

Backend: TypeAlias = _distributed_c10d.Backend

_c10d: Any = distributed_c10d
_bindings: Any = _distributed_c10d

# Groups that rankgroups has entered in torch's tables, other than the world.
_ours: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()


def default_store() -> Store:
    return cast(Store, _c10d._get_default_store())


def is_registered(group: ProcessGroup) -> bool:
    return group in _c10d._world.pg_map


def group_store(group: ProcessGroup) -> Store:
    return cast(Store, _c10d._world.pg_map[group][1])


def default_timeout(backend: str) -> timedelta:
    return cast(timedelta, _c10d._get_default_timeout(backend))


def timeout_of(group: ProcessGroup) -> timedelta | None:
    try:
        backend: Any = group._get_backend(group._device_types[0])
        return cast(timedelta, getattr(backend, "wrapped_pg", backend).options._timeout)
    except (AttributeError, IndexError, RuntimeError):
        return None


@functools.cache
def _config(backend: str) -> Any:
    return _c10d.BackendConfig(backend)


@functools.cache
def backend_map(backend: str) -> dict[str, str]:
    """Which backend serves which kind of device, as in ``{"cpu": "gloo", "cuda": "gloo"}``."""
    return dict(_config(backend).get_device_backend_map())


def register(
    group: ProcessGroup, store: Store, backend: str, ranks: Sequence[int], is_world: bool
) -> None:
    """Enters a group in torch's tables as ``new_group`` or ``init_process_group`` would."""
    world, name = _c10d._world, group.group_name
    config, tag = _config(backend), f"ptd:{name}"
    world.pg_map[group] = (dist.Backend(backend), store)
    world.pg_names[group] = name
    world.pg_group_ranks[group] = dict(zip(ranks, range(len(ranks)), strict=True))
    world.pg_backend_config[group] = str(config)
    world.pg_to_tag[group] = tag
    for key in ("", tag):
        world.tags_to_pg.setdefault(key, []).append(group)
    _bindings._register_process_group(name, group)

    if hasattr(_c10d, "NanCheckHook") and os.environ.get("TORCH_DIST_NAN_CHECK") == "1":
        _c10d.NanCheckHook.attach(group)
    if hasattr(_c10d, "HealthCheckHook"):
        _c10d.HealthCheckHook.attach(group)
    if hasattr(_c10d, "_maybe_attach_flight_recorder"):
        _c10d._maybe_attach_flight_recorder(group, config, list(ranks))

    if is_world:
        _c10d._update_default_pg(group)
        world.group_count = 1
        _c10d._backend = dist.Backend(backend)
        if "torch._dynamo" in sys.modules:
            # Its rules were cached while torch.distributed was not initialised.
            torch._dynamo.trace_rules.clear_lru_cache()
    else:
        _ours.add(group)
        _keep_ours_out_of_the_salt()


_hash_ranks = _c10d._hash_ranks_to_str
_SALT_IS_TABLE_SIZE = "pg_names" in _hash_ranks.__code__.co_names


def _torch_groups() -> list[ProcessGroup]:
    return [group for group in _c10d._world.pg_names if group not in _ours]


def _keep_ours_out_of_the_salt() -> None:
    """Up to 2.13 torch salts its members-only names with the size of a table that holds our groups
    too. Ranks hold different numbers of ours, so its hash must not see them.
    """

    def hash_ranks(ranks: list[int]) -> Any:
        scope = {**vars(_c10d), "_world": types.SimpleNamespace(pg_names=_torch_groups())}
        return types.FunctionType(_hash_ranks.__code__, scope)(ranks)

    if _SALT_IS_TABLE_SIZE and _c10d._hash_ranks_to_str is _hash_ranks:
        _c10d._hash_ranks_to_str = hash_ranks


def name_counters(members_only: bool) -> str:
    """The counters that torch's next group names depend on."""
    text = f"{_c10d._world.group_count} made"
    if members_only and _SALT_IS_TABLE_SIZE:
        text += f", {len(_torch_groups())} held"
    return text


def debug_detail() -> bool:
    return dist.get_debug_level() == dist.DebugLevel.DETAIL


def debug_wrapped(backend: Backend, name: str, store: Store, timeout: timedelta) -> Backend:
    """The checking wrapper of ``TORCH_DISTRIBUTED_DEBUG=DETAIL``. Blocks for every member."""
    wrap = _c10d._create_process_group_wrapper
    return cast(Backend, wrap(backend, name, store, backend.rank(), backend.size(), timeout))


def host_barrier(group: ProcessGroup) -> None:
    """``dist.barrier`` goes to the bound device even in a group that has gloo."""
    options = _bindings.BarrierOptions()
    options.device = torch.device("cpu")
    work = cast(Any, group).barrier(opts=options)
    if work is not None:
        work.wait()


def _nccl_creator() -> str | None:
    """The name of the function that torch makes "nccl" backends with, where it has a choice."""
    backend_map("nccl")
    plugin = _c10d.Backend._plugins.get("NCCL")
    return plugin and plugin.creator_fn.__name__  # type: ignore[no-any-return]


def uses_nccl2() -> bool:
    return _nccl_creator() == "_create_nccl2_process_group"


def nccl_class() -> Any:
    return _bindings.ProcessGroupNCCL2 if uses_nccl2() else _bindings.ProcessGroupNCCL


def nccl_build_version() -> tuple[int, ...]:
    return tuple(_bindings.ProcessGroupNCCL.get_build_nccl_version())


def is_nccl_options(options: object) -> bool:
    return isinstance(options, _bindings.ProcessGroupNCCL.Options)


def nccl_options(
    given: object, name: str, description: str, ranks: Sequence[int], timeout: timedelta
) -> object:
    """Options of its own for one backend, which will initialise from scratch and never split."""
    options: Any = _bindings.ProcessGroupNCCL.Options() if given is None else copy.copy(given)
    options._timeout = timeout
    options.group_name = name
    options.global_ranks_in_group = list(ranks)
    if options.split_from is not None:
        options.split_from = None
    if hasattr(options, "group_desc"):
        options.group_desc = description
    return options


def binds_nccl_always() -> bool:
    """Whether torch gives an NCCL group a device, and connects it, even if nobody chose one."""
    return uses_nccl2() and hasattr(_c10d, "_nccl2_device")


def device_mesh(
    device_type: str, ranks: torch.Tensor, names: Sequence[str] | None, groups: list[ProcessGroup]
) -> DeviceMesh:
    """As ``DeviceMesh.from_group``, which refuses nameless dimensions and ranks off the mesh."""
    dims = None if names is None else tuple(names)
    mesh: Any = DeviceMesh(device_type, ranks, mesh_dim_names=dims, _init_backend=False)
    mesh._dim_group_names = [group.group_name for group in groups]
    if hasattr(mesh, "_pg_registry"):
        mesh._pg_registry.update({group.group_name: group for group in groups})
    return cast(DeviceMesh, mesh)


def delegates_groups() -> bool:
    """Whether something other than c10d's own backends makes the world's subgroups."""
    use_torchcomms = getattr(_c10d, "_use_torchcomms_enabled", bool)
    return type(dist.group.WORLD) is not ProcessGroup or bool(use_torchcomms())


# Both `new_group` and the modules that imported it by name end up in this function.
_stock_new_group: Callable[..., Any] = _c10d._new_group_with_tag


class _Unrouted(threading.local):
    """While entered, this thread's calls to ``new_group`` reach torch whatever is installed."""

    active = False

    def __enter__(self) -> None:
        self.active = True

    def __exit__(self, *_: object) -> None:
        self.active = False


unrouted = _Unrouted()


def route_new_group(router: Callable[[dict[str, Any]], Any] | None) -> None:
    """Passes the arguments of each ``new_group``, by torch's inner names, to ``router``.

    The router returns ``NotImplemented`` to leave a call to torch.
    """
    code = _stock_new_group.__code__
    names = code.co_varnames[: code.co_argcount]

    def routed(*args: Any, **kwargs: Any) -> Any:
        assert router is not None
        arguments = dict(zip(names, args, strict=False), **kwargs)
        group = NotImplemented if unrouted.active else router(arguments)
        return _stock_new_group(*args, **kwargs) if group is NotImplemented else group

    _c10d._new_group_with_tag = _stock_new_group if router is None else routed
