"""``new_group``."""

import functools
from collections.abc import Callable, Iterator
from datetime import timedelta
from types import NoneType
from typing import Any, cast

import torch.distributed as dist

from rankgroups._adapters.routes import reasons
from rankgroups._adapters.routes.names import Counts
from rankgroups._api import subgroup
from rankgroups._layout import environment
from rankgroups._runtime import pipeline, request
from rankgroups._runtime import world as worlds
from rankgroups._torch import features, patches, registry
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


def new_group(arguments: dict[str, Any], stock: Callable[[], Any], record: reasons.Record) -> Any:
    world = worlds.current()
    if world is None:
        return stock()
    features.notice_new_backends()
    given, ranks = arguments["backend"], arguments["ranks"]
    backend = str(dist.Backend(given)) if given else world.backend
    if type(ranks) not in (list, tuple) and isinstance(ranks, Iterator):
        ranks = arguments["ranks"] = list(ranks)
        stock = functools.partial(cast(Any, patches.new_group.original()), **arguments)
    asked: request.Request | tuple[int, ...] | None = None
    try:
        reason = _reason(world, arguments, backend)
    except ValueError:
        reason = reasons.UNUSUAL
    if not reason:
        options = arguments["backend_options"] if features.uses_nccl(backend) else None
        timeout, device = arguments["timeout"], arguments["device_id"]
        sort = arguments.get("sort_ranks", True)
        try:
            asked = subgroup.request_for(
                world, ranks, timeout, backend, options, None, device, sort
            )
        except LayoutError:
            reason = reasons.UNUSUAL
        # torch alone says what a group of no ranks is.
        asked = asked or None
    is_local = arguments["use_local_synchronization"]
    if isinstance(asked, tuple) and is_local:
        record()
        return stock()
    is_counted = not is_local or patches.counts_hashed_names()
    if isinstance(asked, tuple):
        world.routed_calls += is_counted
        record()
        return registry.non_member(asked)

    counts = Counts.before_call(world)
    if asked is None:
        counts.remember(group := stock(), is_local)
        record(None if ranks is None else tuple(ranks), backend, None, reason or reasons.UNUSUAL)
        return group
    world.routed_calls += is_counted
    timeout, description, number = arguments["timeout"], arguments["group_desc"], counts.made
    group = build(asked, timeout, description, f"{number}//cpu//0/", None if is_local else number)
    counts.remember(group, is_local)
    record(asked.members, backend, group.group_name)
    return group


def build(
    asked: request.Request,
    timeout: timedelta | None,
    description: str | None,
    unrouted_key: str | None,
    number: int | None,
) -> dist.ProcessGroup:
    """With torch's patience, and its indifference to descriptions. ``number`` is what torch would
    name the group by, unless it would go by its ranks.
    """
    settings = asked.settings
    if description is not None:
        settings.description = description
    rank_set = asked.world.rank_sets[tuple(sorted(asked.members or ()))]
    kind = settings.description, features.libraries(settings.backend), asked.members
    asked.place, asked.all_or_nothing = rank_set.add(number, kind), False
    asked.startup_timeout = patience(asked.world, timeout, asked.settings.backend)
    asked.mark_routed(unrouted_key)
    return pipeline.run(asked).groups[0].first()


def patience(world: worlds.World, timeout: timedelta | None, backend: str) -> timedelta:
    """A subgroup of torch's has the backend's default timeout, however short the world's."""
    if timeout is not None:
        return environment.startup_timeout() or timeout
    if world.has_own_startup_timeout:
        return world.startup_timeout
    return max(world.startup_timeout, features.default_timeout(backend))


def _reason(world: worlds.World, arguments: dict[str, Any], backend: str) -> str | None:
    if not isinstance(arguments["group_desc"], (str, NoneType)):
        return reasons.UNUSUAL
    if (device := arguments["device_id"]) is not None and getattr(device, "type", "") != "cuda":
        return reasons.UNUSUAL
    if arguments["pg_tag"]:
        return "torch looks tagged groups up by their tag"
    if (barrier := features.barrier_after_init()) is None:
        return reasons.UNUSUAL
    if barrier and not arguments["use_local_synchronization"]:
        return "TORCH_DIST_INIT_BARRIER makes it a barrier for all ranks"
    options = arguments["backend_options"]
    return (
        reasons.in_arguments(patches.new_group, arguments, _KNOWN)
        or reasons.in_world(world)
        or reasons.in_backend(backend, options)
        or reasons.shares_resources(backend, options)
    )
