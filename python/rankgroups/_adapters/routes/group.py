"""``new_group``."""

import functools
from collections.abc import Callable, Iterator
from types import NoneType
from typing import Any, cast

import torch.distributed as dist

from rankgroups._adapters.routes import counting, reasons, timeouts
from rankgroups._api import subgroup
from rankgroups._calls import world as worlds
from rankgroups._calls.requests import NewGroups, Routed
from rankgroups._recovery import startup
from rankgroups._torch import features, patches, registry, stock_names
from rankgroups.errors import LayoutError

_KNOWN = {
    "ranks",
    "timeout",
    "backend",
    "backend_options",
    "pg_tag",
    "use_local_synchronization",
    "group_desc",
    "device_id",
    "sort_ranks",
}
_NO_LABEL = ("", "undefined")


def new_group(given: dict[str, Any], stock: Callable[[], Any], record: reasons.Record) -> Any:
    world = worlds.current()
    if world is None:
        return stock()
    features.notice_new_backends()
    spelt, ranks = given["backend"], given["ranks"]
    backend = str(dist.Backend(spelt)) if spelt else world.backend
    if type(ranks) not in (list, tuple) and isinstance(ranks, Iterator):
        ranks = given["ranks"] = list(ranks)
        stock = functools.partial(cast(Any, patches.new_group.original()), **given)
    request: NewGroups | tuple[int, ...] | None = None
    try:
        reason = _reason(world, given, backend)
    except ValueError:
        reason = reasons.UNUSUAL
    if not reason:
        options = given["backend_options"] if features.uses_nccl(backend) else None
        timeout, device = given["timeout"], given["device_id"]
        sort = given.get("sort_ranks", True)
        try:
            request = subgroup.request_for(
                world, ranks, timeout, backend, options, None, device, sort
            )
        except LayoutError:
            reason = reasons.UNUSUAL
        # torch alone says what a group of no ranks is.
        request = None if request == () else request
    is_local, is_outsider = bool(given["use_local_synchronization"]), type(request) is tuple
    if isinstance(request, NewGroups):
        startup.join_before(world, request)
    if is_outsider and given["group_desc"]:
        world.labels.add(given["group_desc"])
    if is_outsider and is_local:
        record()
        return stock()
    splits = reason != reasons.UNUSUAL and counting.splits_world(
        world, backend, given["backend_options"]
    )
    counts = counting.new_group(world, not is_local, splits)
    if request is None:
        group = stock()
        record(None if ranks is None else tuple(ranks), backend, None, reason or reasons.UNUSUAL)
        return group
    if not isinstance(request, NewGroups):
        stock_names.take(request, False)
        record()
        return registry.non_member(request)
    name = stock_names.take(request.members or (), is_local)
    routed = as_routed(world, request, given["group_desc"], f"{name}//cpu//0/", counts)
    group = startup.make(world, routed).first
    stock_names.remember(group.group_name, name)
    record(request.members, backend, group.group_name)
    return group


def as_routed(
    world: worlds.World,
    request: NewGroups,
    description: str | None,
    unrouted_key: str,
    counts: tuple[int, ...] | None,
) -> NewGroups:
    """Gives a request torch's timeout, and its indifference to descriptions."""
    backend, text = (
        request.options.backend,
        request.description if description is None else description,
    )
    limit = timeouts.for_members(world, request.options.timeout, backend)
    routed = Routed(
        None if world.is_routed else unrouted_key,
        timeouts.for_init(world, backend, limit),
        (text, counts),
    )
    is_described = description is not None and description not in _NO_LABEL
    return request._replace(
        startup_timeout=limit, routed=routed, description=text, is_described=is_described
    )


def _reason(world: worlds.World, given: dict[str, Any], backend: str) -> str | None:
    if not isinstance(given["group_desc"], (str, NoneType)):
        return reasons.UNUSUAL
    if (device := given["device_id"]) is not None and getattr(device, "type", "") != "cuda":
        return reasons.UNUSUAL
    if given["pg_tag"]:
        return "torch looks tagged groups up by their tag"
    if (barrier := features.barrier_after_init()) is None:
        return reasons.UNUSUAL
    if barrier and not given["use_local_synchronization"]:
        return "TORCH_DIST_INIT_BARRIER makes it a barrier for all ranks"
    options = given["backend_options"]
    return (
        reasons.in_arguments(patches.new_group, given, _KNOWN)
        or reasons.in_world(world)
        or reasons.in_backend(backend, options)
        or reasons.shares_resources(backend, options)
        or reasons.in_torch(backend)
    )
