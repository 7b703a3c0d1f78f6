"""Why a call is left to torch. Each depends only on what is the same on every rank, so that all of
them take the same path.
"""

from collections.abc import Callable, Set
from datetime import timedelta
from typing import Any, cast

import torch.distributed as dist

from rankgroups._calls.engines import choice
from rankgroups._calls.world import World
from rankgroups._torch import features, nccl_features, replaced
from rankgroups._torch.patching import Patch

#: Takes a call's ranks, backend, name and reason; or nothing, for a non-member's call.
Record = Callable[..., None]

#: Stands for whatever torch will refuse with an error of its own, or knows better than we do.
UNUSUAL = "its arguments are for torch to judge"
# Nothing can be added to a longer timeout.
_FOR_EVER = timedelta(days=timedelta.max.days)


def in_arguments(patch: Patch, arguments: dict[str, Any], known: Set[str]) -> str | None:
    timeout = arguments.get("timeout")
    if timeout is not None and not (
        isinstance(timeout, timedelta) and timedelta() < timeout < _FOR_EVER
    ):
        return UNUSUAL
    for name in arguments.keys() - known:
        if name not in patch.defaults or arguments[name] != patch.defaults[name]:
            return f"rankgroups does not know the argument {name}"
    return None


def in_backend(backend: str, options: object) -> str | None:
    if features.uses_torchcomms():
        return "torchcomms is switched on"
    if reason := choice.unsupported(backend):
        return reason
    if features.uses_nccl(backend):
        if not dist.is_nccl_available():
            return UNUSUAL
        return in_nccl_options(options) or choice.forbids_fresh_inits()
    return None


def in_nccl_options(options: object) -> str | None:
    if not (options is None or nccl_features.is_nccl_options(options)):
        return UNUSUAL
    if getattr(options, "split_from", None) is not None:
        return "its options name a communicator to split"
    return None


def in_torch(backend: str, further: replaced.Names | None = None) -> str | None:
    """The one reason that a rank finds by itself: ranks are taken to run the same patches."""
    for names in _reached(backend, further):
        if name := names.replaced():
            return is_replaced(name)
    return None


@features.cached
def _reached(backend: str, further: replaced.Names | None) -> list[replaced.Names]:
    libraries = map(replaced.BY_LIBRARY.get, features.libraries(backend))
    return list(filter(None, (replaced.GROUP, further, *libraries)))


def is_replaced(name: str) -> str:
    reason = f"the program has replaced {name}"
    choice.warn_once(f"{reason}, so rankgroups leaves the calls that reach it to torch")
    return reason


def in_world(world: World) -> str | None:
    if features.delegates_groups(world.group()):
        return "the default group makes its own subgroups"
    if world.backend in ("fake", "mpi"):
        return f"a {world.backend} world has no store to meet in"
    if world.can_be_renumbered:
        return "the default group can be reconfigured"
    if change := world.change():
        return change
    if method := world.connection.missing_method():
        return f"the store has no {method}"
    return world.native_unavailable


def shares_resources(backend: str, options: object) -> str | None:
    """A fresh communicator would take the memory that a split one is to share."""
    if (
        not features.uses_nccl(backend)
        or getattr(dist.group.WORLD, "bound_device_id", None) is None
    ):
        return None
    if nccl_features.shares_resources(options) or world_shares_resources():
        return "NCCL is to share resources between split communicators"
    return None


def world_shares_resources() -> bool:
    """For a world that is bound to a device."""
    default = cast(dist.ProcessGroup, dist.group.WORLD)
    backend = features.backend_of(default, default.bound_device_id)
    return nccl_features.shares_resources(getattr(backend, "options", None))
