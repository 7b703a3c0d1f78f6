"""``split_group``. A split of a connected communicator is one collective and needs no store, so it
stays torch's, and a roll call before it names whoever would have made it hang.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

import rankgroups
from rankgroups import _core
from rankgroups._adapters.routes import group as groups
from rankgroups._adapters.routes import reasons
from rankgroups._adapters.routes.names import Counts, catch_up
from rankgroups._layout import values
from rankgroups._runtime import (
    arguments,
    communicator,
    pipeline,
    records,
    register,
    sharing,
    usage_log,
)
from rankgroups._runtime import world as worlds
from rankgroups._runtime.communicator import Communicator
from rankgroups._runtime.engines import choice, nccl
from rankgroups._runtime.engines.base import Built
from rankgroups._runtime.request import Request
from rankgroups._torch import features, patches, registry

_KNOWN = {"parent_pg", "split_ranks", "timeout", "pg_options", "group_desc", "backend"}


def split_group(given: dict[str, Any], stock: Callable[[], Any], record: reasons.Record) -> Any:
    parent = given["parent_pg"] or dist.group.WORLD
    world = worlds.current()
    if not (world and isinstance(parent, dist.ProcessGroup) and registry.is_registered(parent)):
        return stock()
    backend, everyone = dist.get_backend(parent), dist.get_process_group_ranks(parent)
    own = _own_part(given["split_ranks"], everyone)
    reason = (
        reasons.in_arguments(patches.split_group, given, _KNOWN)
        or reasons.in_world(world)
        or choice.unsupported(backend)
        or "its parent has been reconfigured" * features.has_been_reconfigured(parent)
    )
    catch_up(world, own or ())
    counts, on_nccl = Counts.before_call(world), features.uses_nccl(backend)
    if isinstance(given["group_desc"], str):
        world.labels.add(given["group_desc"])
    childs = str(given.get("backend") or backend)
    if own is None or reason:
        record(own, backend, None, reason or reasons.UNUSUAL)
        made = stock()
    else:
        if _is_suspended(parent):
            made = stock()
        elif world.suspensions.has_replaced or (
            on_nccl and _is_better_built_afresh(world, parent, childs, given)
        ):
            # A new process's start-up cannot tell which splits the survivors are making now.
            made = _build_afresh(world, parent, own, childs, given)
        else:
            # NCCL's split blocks for the whole parent, and gloo's for the child alone.
            _call_the_roll(world, parent, tuple(everyone) if on_nccl else own, backend, given)
            made = stock()
            if parents := records.of(parent):
                parents.routed_splits += 1
            if isinstance(made, dist.ProcessGroup):
                _remember(world, parent, made, childs, given)
        record(own, backend, getattr(made, "group_name", "no group of this rank's"))
    if own:
        places = dict(zip(everyone, itertools.count(), strict=False))
        counts.remember(made, patches.hashes_splits(), [places[rank] for rank in own])
    return made


def _own_part(parts: Any, everyone: list[int]) -> tuple[int, ...] | None:
    """In global ranks: empty if this rank is in no part, and ``None`` if the parts are amiss."""
    if not isinstance(parts, list | tuple) or not parts:
        return None
    try:
        indices = list(map(values.rank_tuple, parts))
        if any(not part or len(set(part)) < len(part) or min(part) < 0 for part in indices):
            return None
        own = everyone.index(dist.get_rank())
        return tuple(everyone[index] for index in next((p for p in indices if own in p), ()))
    except (ValueError, IndexError):
        return None


def _call_the_roll(
    world: worlds.World,
    parent: dist.ProcessGroup,
    members: tuple[int, ...],
    backend: str,
    given: dict[str, Any],
) -> None:
    if len(members) < 2:
        return
    subject = f"split_group of group {_core.group_title(None, members)}"
    series = f"split-{parent.group_name}-{_core.group_name(members, 0)}"
    request = arguments.for_roll_call(world, subject, members, backend, series)
    request.unrouted_key = None if world.is_routed else ""
    request.startup_timeout = groups.startup_timeout(world, given["timeout"], backend)
    pipeline.run(request)


def _is_suspended(parent: dist.ProcessGroup) -> bool:
    record = records.of(parent)
    return record is not None and record.state != "live"


def _options(parent: dist.ProcessGroup, given: dict[str, Any]) -> object:
    """The parent's as the program gave them, if that is known: ours add the parent's laziness."""
    if given["pg_options"] is not None:
        return given["pg_options"]
    if (record := records.of(parent)) and record.assignment:
        return record.spec.options
    return getattr(features.backend_of(parent, parent.bound_device_id), "options", None)


def _is_better_built_afresh(
    world: worlds.World, parent: dist.ProcessGroup, backend: str, given: dict[str, Any]
) -> bool:
    """A split is neither lazy nor shared, and would first have to connect a lazy parent. All the
    parent's ranks must decide alike, so which groups the settings name makes no difference.
    """
    options = getattr(features.backend_of(parent, parent.bound_device_id), "options", None)
    own, is_asked = given["pg_options"], world.lazy or world.share or records.is_lazy(parent)
    # torch refuses to split a group that has no device.
    has_device = world.bound_device is not None
    return (
        bool(getattr(options, "lazy_init", False) or (is_asked and has_device))
        and features.libraries(backend) <= features.libraries(dist.get_backend(parent))
        and not (reasons.in_backend(backend, own) or reasons.shares_resources(backend, own))
    )


def _request(
    world: worlds.World,
    parent: dist.ProcessGroup,
    own: tuple[int, ...],
    backend: str,
    given: dict[str, Any],
) -> Request:
    device = parent.bound_device_id or world.bound_device
    options = _options(parent, given) if features.uses_nccl(backend) else None
    request = arguments.for_members(world, own, None, backend, given["timeout"], device, options)
    request.description = f"{parent.group_desc}:split"
    return request


def _build_afresh(
    world: worlds.World,
    parent: dist.ProcessGroup,
    own: tuple[int, ...],
    backend: str,
    given: dict[str, Any],
) -> Any:
    is_counted = not patches.hashes_splits() or patches.counts_hashed_names()
    is_starting = world.joining is not None or world.count_to_reach is not None
    if is_starting and not _is_better_built_afresh(world, parent, backend, given):
        # The process that this one replaces had torch split it off.
        registry.count_groups(is_counted)
    else:
        world.routed_calls += is_counted
    if not own:
        return dist.GroupMember.NON_GROUP_MEMBER
    if world.joining and (served := _meet_survivors(world, parent, own, backend, given)):
        return served
    request = _request(world, parent, own, backend, given)
    return groups.build(request, given["timeout"], given["group_desc"] or None, "", None)


def _call_for(
    world: worlds.World,
    parent: dist.ProcessGroup,
    own: tuple[int, ...],
    backend: str,
    given: dict[str, Any],
) -> tuple[Request, Communicator]:
    """What would build torch's split again. It uses up no name."""
    request = _request(world, parent, own, backend, given)
    request.description = given["group_desc"] or request.description
    request.is_routed, request.is_described = True, bool(given["group_desc"])
    request.connect, request.is_local = arguments.connect_mode(world.connect, world), len(own) == 1
    (planned,) = _core.Plan(request.layout, world.rank, True, world.occurrences).groups()
    spec = communicator.of_group(request, planned)[0]
    request.key = f"{_core.group_name(own, spec.number)}_split"
    return request, spec._replace(name=request.key, lazy=False, shares=False)


def _count(world: worlds.World, own: tuple[int, ...]) -> None:
    ascending = tuple(sorted(own))
    world.splits[ascending] = world.splits.get(ascending, 0) + 1
    world.used_rank_sets.add(ascending)


def _meet_survivors(
    world: worlds.World,
    parent: dist.ProcessGroup,
    own: tuple[int, ...],
    backend: str,
    given: dict[str, Any],
) -> dist.ProcessGroup | None:
    """In a new process: the group that torch split off for the survivors, if it did."""
    (request, spec), joining = _call_for(world, parent, own, backend, given), world.joining
    if joining is None or (name := joining.name_of_split(request.key)) is None:
        return None
    built: dict[str, Built] = {}
    with joining.taking_part(request):
        pipeline.run_named(request, [spec], lambda _, made: built.update(made))
    registry.rename(built[spec.name].group, name or spec.name)
    register.add(world, built[spec.name], records.Call(request, [spec], name))
    _count(world, own)
    joining.made(request.key, [group := built[spec.name].group])
    return group


def _remember(
    world: worlds.World,
    parent: dist.ProcessGroup,
    made: dist.ProcessGroup,
    backend: str,
    given: dict[str, Any],
) -> None:
    """Records torch's split as the group that would have been built afresh in its place."""
    own = tuple(dist.get_process_group_ranks(made))
    request, spec = _call_for(world, parent, own, backend, given)
    _count(world, own)
    record = records.Record(spec, None, records.Call(request, [spec], made.group_name))
    is_ours = records.is_ours(made)
    if native := rankgroups._host.communicator_of(made) if is_ours else None:
        record.assignment = sharing.of_split(world, spec, nccl.device_for(request, spec), native)
    records.add(world, made, record)
    if is_ours and usage_log.is_kept(world):
        usage_log.add(request, made)
