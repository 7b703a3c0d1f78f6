"""``new_group``, for members alone."""

from typing import Any

import torch
import torch.distributed as dist

from rankgroups import _core, _values
from rankgroups._call import pipeline, request, world
from rankgroups._engines import choice
from rankgroups._torch import devices, features, registry
from rankgroups.errors import LayoutError
from rankgroups.layout import Ranks


class _NotIntegers(LayoutError, TypeError):
    """torch raises ``TypeError`` here, and its callers may expect that."""


def new_group(
    ranks: Ranks | None = None,
    timeout: _values.Seconds | None = None,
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
    asked = request_for(
        ranks, timeout, backend, pg_options, group_desc or None, device_id, sort_ranks
    )
    return (
        registry.non_member(asked)
        if isinstance(asked, tuple)
        else pipeline.run(asked).groups[0].first()
    )


def request_for(
    ranks: Ranks | None,
    timeout: _values.Seconds | None,
    backend: str | None,
    pg_options: object,
    label: str | None,
    device_id: devices.Device,
    sort_ranks: bool,
) -> request.Request | tuple[int, ...]:
    """The request that a member makes; for any other rank, the members."""
    default = dist.group.WORLD
    if default is None:
        raise LayoutError(
            "Default process group has not been initialized; call init_dist or "
            "init_process_group before new_group"
        )
    limit = _values.duration(timeout, "timeout")
    members = _members(ranks, default.size(), sort_ranks)
    device = _device(devices.parse(device_id), worlds_device())
    if members:
        _core.Layout([], [(label, members, False)]).check(default.size())
    if default.rank() not in members:
        return members
    name = dist.Backend(backend or dist.get_backend())
    if choice.unsupported(name) or features.delegates_groups():
        raise LayoutError(
            f"rankgroups does not build {name!r} groups; use torch.distributed.new_group"
        )
    return request.for_members(members, label, name, limit, device, pg_options)


def worlds_device() -> torch.device | None:
    """The accelerator that the world was made for, even if a lazy world is not bound to it."""
    state, default = world.current(), dist.group.WORLD
    assert state is not None
    assert default is not None
    return default.bound_device_id or (None if state.device == devices.CPU else state.device)


def _members(ranks: Ranks | None, world_size: int, sort: bool) -> tuple[int, ...]:
    try:
        members = _values.rank_tuple(range(world_size) if ranks is None else ranks)
    except LayoutError as error:
        raise _NotIntegers(str(error)) from None
    return tuple(sorted(members)) if sort else members


def _device(asked: torch.device | None, bound: torch.device | None) -> torch.device | None:
    if asked is not None and asked.index is None:
        raise LayoutError(f"device_id {asked} has no index; pass one such as {asked.type}:0")
    if asked is not None and bound is not None and asked != bound:
        raise LayoutError(f"device_id {asked} is not the world's device; pass {bound}, or none")
    return asked or bound
