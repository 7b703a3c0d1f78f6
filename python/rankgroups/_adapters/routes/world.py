"""``init_process_group``."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from rankgroups._adapters.routes import reasons
from rankgroups._runtime import pipeline, request
from rankgroups._runtime.engines.base import WORLD_NAME, Settings
from rankgroups._runtime.store import calls, endpoint, network
from rankgroups._torch import devices, features, meshes, patches, registry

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
    arguments: dict[str, Any], stock: Callable[[], Any], record: reasons.Record
) -> None:
    if dist.is_initialized():
        stock()
        return
    features.notice_new_backends()
    try:
        if registry.first_default() is not None:
            raise _LeftToTorch("an earlier default group has been set aside, and still lives")
        meshes.forget_names()
        asked = _request(arguments)
    except _LeftToTorch as left:
        reason = str(left)
    else:
        engine = pipeline.run(asked).engine
        asked.world.is_routed = True
        if engine.name == "torch":
            asked.world.native_unavailable = "the C++ module is not available"
        record(None, asked.settings.backend, WORLD_NAME)
        return
    record(None, str(arguments["backend"] or "undefined"), None, reason)
    stock()


def _request(arguments: dict[str, Any]) -> request.Request:
    options, store = arguments["pg_options"], arguments["store"]
    init_method = arguments["init_method"]
    try:
        device = _device(arguments["device_id"])
        default = device and dist.Backend.default_device_backend_map.get(device.type)
        if not (arguments["backend"] or arguments["backend"] is None):
            raise _LeftToTorch(reasons.UNUSUAL)
        if features.barrier_after_init() is None:
            raise _LeftToTorch(reasons.UNUSUAL)
        backend = dist.Backend(arguments["backend"] or default or "undefined")
        reason = reasons.in_arguments(patches.init_process_group, arguments, _KNOWN)
        if reason := reason or reasons.in_backend(backend, options):
            raise _LeftToTorch(reason)
        if features.uses_nccl(backend):
            devices.require(torch.device("cuda"))
        if device is not None and device.type not in features.backend_map(backend):
            raise _LeftToTorch(reasons.UNUSUAL)
        rank, size, source = _place(store, init_method, arguments["rank"], arguments["world_size"])
    except (ValueError, AssertionError):
        raise _LeftToTorch(reasons.UNUSUAL) from None

    settings = Settings(
        rank, size, device or devices.CPU, device is not None, backend, True, arguments["timeout"]
    )
    if features.uses_nccl(backend):
        settings.pg_options = options
    asked = request.for_new_world("init_process_group", source, settings, None)
    asked.world.init_method = None if store is not None else init_method or "env://"
    asked.world.device = device
    if not network.gloo_interfaces():
        asked.world.connection.gloo_address = network.torchs_address()
    asked.mark_routed(f"{WORLD_NAME}//cpu//0/")
    return asked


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


def _place(
    store: Any, init_method: Any, rank: Any, size: Any
) -> tuple[int, int, endpoint.Endpoint | dist.Store]:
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
    if isinstance(source, endpoint.HandlerEndpoint) or features.has_replaced_rendezvous(url):
        raise _LeftToTorch(
            "the program has its own rendezvous, which may choose the ranks and the store"
        )
    rank, size = endpoint.position(url, rank, size)
    if isinstance(source, endpoint.TcpEndpoint):
        source = replace(source, like_torch=True)
    return rank, size, source
