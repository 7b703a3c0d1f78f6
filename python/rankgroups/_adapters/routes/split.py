"""``split_group``. A split of a connected communicator is one collective and needs no store, so it
stays torch's, and a roll call before it names whoever would have made it hang.
"""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from rankgroups import _core
from rankgroups._adapters.routes import counting, reasons, timeouts
from rankgroups._adapters.routes.child import Child
from rankgroups._calls import pipeline
from rankgroups._calls import world as worlds
from rankgroups._calls.aborts import AbortCheck
from rankgroups._calls.engines import choice
from rankgroups._calls.requests import RollCall, Routed
from rankgroups._groups import records
from rankgroups._layout import values
from rankgroups._recovery import startup
from rankgroups._torch import features, patches, registry, replaced

_KNOWN = {"parent_pg", "split_ranks", "timeout", "pg_options", "group_desc", "backend"}


def split_group(given: dict[str, Any], stock: Callable[[], Any], record: reasons.Record) -> Any:
    parent = given["parent_pg"] or dist.group.WORLD
    world = worlds.current()
    if not (world and isinstance(parent, dist.ProcessGroup) and registry.is_registered(parent)):
        return stock()
    features.notice_changes()
    backend, everyone = dist.get_backend(parent), dist.get_process_group_ranks(parent)
    own = _own_part(given["split_ranks"], everyone)
    reason = (
        reasons.in_arguments(patches.split_group, given, _KNOWN)
        or reasons.in_world(world)
        or choice.unsupported(backend)
        or ("its parent has been reconfigured" if features.has_been_reconfigured(parent) else None)
        or reasons.in_torch(backend, replaced.SPLIT)
    )
    child = Child(world, parent, own or (), str(given.get("backend") or backend), given)
    if own and not reason and startup.is_joining(world):
        startup.join_before(world, child.request())
    if parent is dist.group.WORLD:
        world.world_splits += counting.splits_world(world, backend, None)
    if isinstance(given["group_desc"], str):
        world.labels.add(given["group_desc"])
    if own is None or reason:
        record(own, backend, None, reason or reasons.UNUSUAL)
        return stock()
    on_nccl = features.uses_nccl(backend)
    if records.is_suspended(parent) and not startup.is_joining(world):
        made = stock()
    elif world.has_replaced_a_rank or (on_nccl and child.is_better_built_afresh()):
        # A new process's start-up cannot tell which splits the survivors are making now.
        made = child.build_afresh([everyone.index(rank) for rank in own])
    else:
        # NCCL's split blocks for the whole parent, and gloo's for the child alone.
        _call_the_roll(world, tuple(everyone) if on_nccl else own, backend, given)
        made = child.have_torch_split() if own else stock()
        if parents := records.find(parent):
            parents.routed_splits += 1
    record(own, backend, getattr(made, "group_name", "no group of this rank's"))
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
        part = next((part for part in indices if own in part), ())
        return tuple(everyone[i] for i in (sorted(part) if patches.sorts_splits() else part))
    except (ValueError, IndexError):
        return None


def _call_the_roll(
    world: worlds.World,
    members: tuple[int, ...],
    backend: str,
    given: dict[str, Any],
) -> None:
    if len(members) < 2:
        return
    subject = f"split_group of group {_core.group_title(None, members)}"
    series = f"split-{_core.group_name(members, 0)}"
    limit = timeouts.for_members(world, given["timeout"], backend)
    request = RollCall(
        subject, limit, members, series, routed=Routed(None if world.is_routed else "")
    )
    pipeline.roll_call(world, request, AbortCheck(subject))
