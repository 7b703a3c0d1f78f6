"""``init_process_group``."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from rankgroups._adapters.routes import reasons, timeouts
from rankgroups._calls import arguments
from rankgroups._calls.requests import NewWorld, Options, Routed
from rankgroups._calls.spec import WORLD_NAME
from rankgroups._calls.store import calls, endpoint
from rankgroups._calls.world import World
from rankgroups._recovery import startup
from rankgroups._torch import devices, features, patches, registry, replaced, stock_names
from rankgroups.errors import LayoutError

_KNOWN = {
    "backend",
    "init_method",
    "timeout",
    "world_size",
    "rank",
    "store",
    "group_name",
    "pg_options",
    "device_id",
}


class _LeftToTorch(Exception):
    pass


def init_process_group(
    given: dict[str, Any], stock: Callable[[], Any], record: reasons.Record
) -> None:
    if dist.is_initialized():
        stock()
        return
    features.notice_changes()
    try:
        if registry.first_default() is not None:
            raise _LeftToTorch("an earlier default group has been set aside, and still lives")
        stock_names.forget()
        world, request = _request(given)
    except _LeftToTorch as left:
        reason = str(left)
    else:
        count = dist.get_pg_count()
        engine = startup.make(world, request).engine
        registry.set_group_count(count)
        stock_names.remember(WORLD_NAME, stock_names.take((), False))
        world.is_routed = True
        if engine == "torch":
            world.native_unavailable = "the C++ module is not available"
        record(None, request.options.backend, WORLD_NAME)
        return
    if startup.around_new_world:
        raise LayoutError(
            "a restartable function's world must be routed, since torch's own could meet the keys "
            f"of an earlier attempt; this one would be left to torch: {reason}"
        )
    record(None, str(given["backend"] or "undefined"), None, reason)
    stock()


def _request(given: dict[str, Any]) -> tuple[World, NewWorld]:
    options, store = given["pg_options"], given["store"]
    init_method = given["init_method"]
    try:
        device = _device(given["device_id"])
        default = device and dist.Backend.default_device_backend_map.get(device.type)
        if not (given["backend"] or given["backend"] is None):
            raise _LeftToTorch(reasons.UNUSUAL)
        if features.barrier_after_init() is None:
            raise _LeftToTorch(reasons.UNUSUAL)
        backend = dist.Backend(given["backend"] or default or "undefined")
        reason = reasons.in_arguments(patches.init_process_group, given, _KNOWN)
        reason = reason or reasons.in_backend(backend, options)
        if reason := reason or reasons.in_torch(backend, replaced.WORLD):
            raise _LeftToTorch(reason)
        if features.uses_nccl(backend):
            devices.require(torch.device("cuda"))
        if device is not None and device.type not in features.backend_map(backend):
            raise _LeftToTorch(reasons.UNUSUAL)
        position = _position(store, init_method, given["rank"], given["world_size"])
    except (ValueError, AssertionError):
        raise _LeftToTorch(reasons.UNUSUAL) from None

    world = arguments.new_world(position, backend, given["timeout"], None, follows_torch=True)
    world.init_method = None if store is not None else init_method or "env://"
    world.device, limit = device, world.startup_timeout
    # The store that torch serves on rank 0 waits `timeout` for its clients, whatever the backend.
    if not world.connection.rank_0_serves:
        limit = timeouts.for_members(world, limit, backend)
    asked = Options(
        backend,
        device or devices.CPU,
        device is not None,
        given["timeout"],
        world.settings,
        pg_options=options if features.uses_nccl(backend) else None,
    )
    routed = Routed(f"{WORLD_NAME}//cpu//0/", timeouts.for_init(world, backend, limit))
    return world, NewWorld("init_process_group", limit, asked, routed=routed)


def _device(device_id: object) -> torch.device | None:
    if device_id is None:
        return None
    device = torch.device("cuda", device_id) if isinstance(device_id, int) else device_id
    if not isinstance(device, torch.device) or device.index is None:
        raise _LeftToTorch(reasons.UNUSUAL)
    if device.type != "cuda" or not torch.cuda.is_available():
        raise _LeftToTorch(f"rankgroups does not bind a world to {device}")
    devices.require(device)
    return device


def _position(store: Any, init_method: Any, rank: Any, size: Any) -> arguments.Position:
    if store is not None:
        if init_method is not None or not isinstance(store, dist.Store) or -1 in (rank, size):
            raise _LeftToTorch(reasons.UNUSUAL)
        if method := calls.missing_method(store):
            raise _LeftToTorch(f"the store has no {method}")
        return *endpoint.position("", rank, size), store
    url = "env://" if init_method is None else init_method
    if not isinstance(url, str):
        raise _LeftToTorch(reasons.UNUSUAL)
    source = endpoint.parse(url, folder_may_come=True)
    if isinstance(source, endpoint.HandlerEndpoint):
        raise _LeftToTorch(
            "the program has its own rendezvous, which may choose the ranks and the store"
        )
    if name := replaced.in_rendezvous(url):
        raise _LeftToTorch(reasons.is_replaced(name))
    rank, size = endpoint.position(url, rank, size)
    if isinstance(source, endpoint.TcpEndpoint):
        source = source._replace(like_torch=True)
    if replaced.STORE_MAKERS.replaced():
        return rank, size, endpoint.HandlerEndpoint(url, source)
    return rank, size, source
