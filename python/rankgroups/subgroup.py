"""``new_group``, for members alone."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rankgroups import _core, _values
from rankgroups._call import pipeline
from rankgroups._call import world as _world
from rankgroups._checkin import attempt
from rankgroups._clock import Clock
from rankgroups._engines.base import Settings
from rankgroups._torch import devices, registry
from rankgroups.errors import Error, LayoutError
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
    world, default = _world.current(), dist.group.WORLD
    if world is None or default is None:
        raise LayoutError(
            "Default process group has not been initialized; call init_dist or "
            "init_process_group before new_group"
        )
    limit = _values.duration(timeout, "timeout")
    members = _members(ranks, default.size(), sort_ranks)
    device = _device(devices.parse(device_id), default.bound_device_id)
    if not members:
        return dist.GroupMember.NON_GROUP_MEMBER
    layout = _core.Layout([], [(group_desc or None, members, False)])
    layout.check(default.size())
    if default.rank() not in members:
        return dist.GroupMember.NON_GROUP_MEMBER

    name = dist.Backend(backend or dist.get_backend())
    if pipeline.unsupported(name) or registry.delegates_groups():
        raise LayoutError(
            f"rankgroups does not build {name!r} groups; use torch.distributed.new_group"
        )
    settings = Settings(
        default.rank(),
        default.size(),
        device or devices.CPU,
        bound=device is not None,
        backend=name,
        single=True,
        timeout=limit,
        connect=world.connect,
        share_device=world.share_device,
        pg_options=pg_options,
    )
    return _create(layout, world, settings, limit or world.startup_timeout)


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


def _create(
    layout: _core.Layout, world: _world.World, settings: Settings, deadline: timedelta
) -> dist.ProcessGroup:
    plan = _core.Plan(layout, settings.rank, True, world.occurrences)
    (group,) = plan.groups()
    (spec,) = settings.communicators(group)
    key = world.key(group.name)
    call = attempt.Call(key, f"group {group}", group.ranks, settings.rank, layout, False)
    try:
        pipeline.require_devices(settings)
        for reason in pipeline.load([settings.backend]):
            pipeline.log.info("%s", reason)
    except Error as error:
        attempt.herald(call, world.meeting, error, deadline.total_seconds())
        raise
    if len(group.ranks) == 1:
        (made,) = pipeline.alone(world, settings, [spec])
        world.occurrences.commit(plan)
        return made.group
    engine, clock = pipeline.native_engine(settings, [spec]), Clock(deadline.total_seconds())
    return pipeline.together(call, world, engine, plan, settings, clock)[spec.name].group
