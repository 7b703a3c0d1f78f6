"""``new_group``, for members alone."""

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from rankgroups import _core
from rankgroups._calls import arguments
from rankgroups._calls import world as worlds
from rankgroups._calls.engines import choice
from rankgroups._layout import values
from rankgroups._recovery import startup
from rankgroups._torch import devices, features, registry
from rankgroups.errors import LayoutError

if TYPE_CHECKING:
    from rankgroups._layout.layout import Ranks


class _NotIntegers(LayoutError, TypeError):
    """torch raises ``TypeError`` here, and its callers may expect that."""


def new_group(
    ranks: "Ranks | None" = None,
    timeout: values.Seconds | None = None,
    backend: str | None = None,
    pg_options: object = None,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    device_id: devices.Device = None,
    sort_ranks: bool = True,
) -> Any:
    """Like ``torch.distributed.new_group``, but only the members need to call it.

    A rank outside ``ranks`` gets ``GroupMember.NON_GROUP_MEMBER`` at once. Members must make their
    calls over one rank set in the same order, and compare ``group_desc`` to catch it if they do
    not. ``timeout`` also bounds the wait for members, which otherwise has the world's start-up
    timeout. ``use_local_synchronization`` makes no difference.
    """
    if (world := worlds.current()) is None:
        raise LayoutError(
            "Default process group has not been initialized; call init_dist or "
            "init_process_group before new_group"
        )
    world.require_unchanged()
    name = dist.Backend(backend) if backend else world.backend
    limit, label = values.duration(timeout, "timeout"), group_desc or None
    members = members_of(ranks, label, world.size, sort_ranks)
    device = device_of(device_id, world.bound_device)
    if world.rank not in members:
        world.labels.update(filter(None, [label]))
        return registry.non_member(members)
    if choice.unsupported(name) or features.delegates_groups(world.group()):
        raise LayoutError(
            f"rankgroups does not build {name!r} groups; use torch.distributed.new_group"
        )
    request = arguments.for_members(world, members, label, name, limit, device, pg_options)
    return startup.make(world, request).first


def members_of(ranks: Any, label: str | None, world_size: int, sort: bool) -> tuple[int, ...]:
    # In a large job a rank comes here for thousands of other ranks' groups.
    if label is None and type(ranks) in (list, tuple) and {*map(type, ranks)} == {int}:
        ascending = sorted({*ranks})
        if len(ascending) == len(ranks) and ascending[0] >= 0 and ascending[-1] < world_size:
            return tuple(ascending if sort else ranks)
    try:
        members = values.rank_tuple(range(world_size) if ranks is None else ranks)
    except LayoutError as error:
        raise _NotIntegers(str(error)) from None
    if members:
        _core.Layout([], [(label, members, False)]).check(world_size)
    return tuple(sorted(members)) if sort else members


def device_of(device_id: devices.Device, bound: torch.device | None) -> torch.device | None:
    """Returns the device that a group is bound to, given the world's."""
    asked = devices.parse(device_id)
    if asked is not None and asked.index is None:
        raise LayoutError(f"device_id {asked} has no index; pass one such as {asked.type}:0")
    if asked is not None and bound is not None and asked != bound:
        raise LayoutError(f"device_id {asked} is not the world's device; pass {bound}, or none")
    return asked or bound
