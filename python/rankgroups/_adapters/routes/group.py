"""``new_group``."""

import functools
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import NoneType
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist

from rankgroups._adapters.routes import counting, reasons, timeouts
from rankgroups._api import subgroup
from rankgroups._calls import arguments
from rankgroups._calls import world as worlds
from rankgroups._calls.requests import NewGroups, Routed
from rankgroups._calls.world import World
from rankgroups._layout import values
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


class _Route(NamedTuple):
    """What the calls have in common that differ only in their ranks, description and options."""

    backend: str
    #: Why they are left to torch.
    reason: str | None
    #: Whether torch would split their groups from the world.
    splits: bool = False
    timeout: timedelta | None = None
    device: torch.device | None = None


def new_group(given: dict[str, Any], stock: Callable[[], Any], record: reasons.Record) -> Any:
    world = worlds.current()
    if world is None:
        return stock()
    if type(given["ranks"]) not in (list, tuple) and isinstance(given["ranks"], Iterator):
        given["ranks"] = list(given["ranks"])
        stock = functools.partial(cast(Any, patches.new_group.original()), **given)
    ranks, description, options = given["ranks"], given["group_desc"], given["backend_options"]
    route = _route(world, given)
    reason = route.reason
    members: tuple[int, ...] = ()
    if not reason:
        try:
            members = subgroup.members_of(ranks, None, world.size, given.get("sort_ranks", True))
        except LayoutError:
            reason = reasons.UNUSUAL
    is_local = bool(given["use_local_synchronization"])
    # torch alone says what a group of no ranks is.
    if not members:
        counting.new_group(world, not is_local, route.splits and reason != reasons.UNUSUAL)
        group = stock()
        listed = None if ranks is None else tuple(ranks)
        record(listed, route.backend, None, reason or reasons.UNUSUAL)
        return group
    if world.rank in members:
        group = _as_member(world, route, members, description, options, is_local)
        record(members, route.backend, group.group_name)
        return group
    if description:
        world.labels.add(description)
    record()
    if is_local:
        return stock()
    counting.new_group(world, True, route.splits)
    stock_names.take(members, False)
    return registry.non_member(members)


def counts_of_outsider(world: World, given: dict[str, Any]) -> tuple[bool, bool] | None:
    """Returns whether a non-member's call is an ordinary one, and whether torch would split for
    it; or ``None`` if it is left to torch.
    """
    if (route := _route(world, given)).reason:
        return None
    if given["group_desc"]:
        world.labels.add(given["group_desc"])
    return not given["use_local_synchronization"], route.splits


def _as_member(
    world: World,
    route: _Route,
    members: tuple[int, ...],
    description: str | None,
    options: object,
    is_local: bool,
) -> dist.ProcessGroup:
    backend, timeout, device = route.backend, route.timeout, route.device
    options = options if features.uses_nccl(backend) else None
    request = arguments.for_members(world, members, None, backend, timeout, device, options)
    startup.join_before(world, request)
    counts = counting.to_compare(world, not is_local, route.splits)
    counting.new_group(world, not is_local, route.splits)
    name = stock_names.take(members, is_local)
    request = as_routed(world, request, description, f"{name}//cpu//0/", counts)
    group = startup.make(world, request).first
    stock_names.remember(group.group_name, name)
    return group


def as_routed(
    world: World,
    request: NewGroups,
    description: str | None,
    unrouted_key: str,
    counts: tuple[int, ...] | None,
) -> NewGroups:
    """Gives a request torch's timeout, and its indifference to descriptions."""
    backend, text = request.options.backend, description
    if text is None:
        text = request.description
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


def _route(world: World, given: dict[str, Any]) -> _Route:
    features.notice_changes()
    common, options = dict(given), given["backend_options"]
    del common["ranks"], common["group_desc"], common["backend_options"]
    try:
        route = _worked_out(weakref.ref(world), world.bound_device, **common)
    except (TypeError, ValueError, AssertionError):
        return _Route(str(given["backend"]), reasons.UNUSUAL)
    backend, reason, splits = route.backend, route.reason, False
    if reason == reasons.UNUSUAL or not isinstance(given["group_desc"], (str, NoneType)):
        return _Route(backend, reasons.UNUSUAL)
    # The program may change its options and the world's between calls.
    if features.uses_nccl(backend):
        reason = reason or reasons.in_nccl_options(options)
        reason = reason or reasons.shares_resources(backend, options)
        splits = counting.splits_world(world, backend, options)
    reason = reason or world.change() or reasons.in_torch(backend)
    return _Route(backend, reason, splits, route.timeout, route.device)


@features.cached
def _worked_out(made_in: Callable[[], World], bound: torch.device | None, **given: Any) -> _Route:
    """Raises for arguments that torch is to judge."""
    world = made_in()
    backend = str(dist.Backend(given["backend"])) if given["backend"] else world.backend
    if reason := _reason(world, given, backend):
        return _Route(backend, reason)
    timeout = values.duration(given["timeout"], "timeout")
    return _Route(backend, None, False, timeout, subgroup.device_of(given["device_id"], bound))


def _reason(world: World, given: dict[str, Any], backend: str) -> str | None:
    if (device := given["device_id"]) is not None and getattr(device, "type", "") != "cuda":
        return reasons.UNUSUAL
    if given["pg_tag"]:
        return "torch looks tagged groups up by their tag"
    if (barrier := features.barrier_after_init()) is None:
        return reasons.UNUSUAL
    if barrier and not given["use_local_synchronization"]:
        return "TORCH_DIST_INIT_BARRIER makes it a barrier for all ranks"
    return (
        reasons.in_arguments(patches.new_group, given, _KNOWN)
        or reasons.in_world(world)
        or reasons.in_backend(backend, None)
    )
