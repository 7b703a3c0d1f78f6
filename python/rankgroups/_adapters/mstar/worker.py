"""``init_worker``: starts an M* worker, whoever defined the classes that describe it."""

import os
import reprlib
from collections.abc import Iterable, Mapping
from datetime import timedelta
from fnmatch import fnmatchcase
from typing import Any

import torch

from rankgroups._api.comm_group import CommGroup, attach, handles_of
from rankgroups._api.groups import Groups
from rankgroups._api.startup import init_dist
from rankgroups._layout import values
from rankgroups._layout.layout import Layout, as_layout
from rankgroups._torch import devices
from rankgroups.errors import LayoutError

DIST_TIMEOUT_ENV = "MSTAR_DIST_TIMEOUT_S"

_REQUIRED = ("num_workers", "global_rank", "any_parallelism", "world_parallel_groups")


def resolve_dist_timeout(dist_timeout_s: float | None = None) -> dict[str, timedelta]:
    """The ``timeout`` keyword for torch, if one is set. ``MSTAR_DIST_TIMEOUT_S`` comes first."""
    what = "dist_timeout_s"
    if text := os.environ.get(DIST_TIMEOUT_ENV, "").strip():
        what = DIST_TIMEOUT_ENV
        try:
            dist_timeout_s = float(text)
        except ValueError:
            raise LayoutError(f"{what} is {text!r}; set it to a number of seconds") from None
    timeout = values.duration(dist_timeout_s, what)
    return {} if timeout is None else {"timeout": timeout}


def init_worker(
    view: Any, init_method: str, device: devices.Device = None, *, engine: str = "auto"
) -> Groups | None:
    """Selects the device and, if any worker has parallelism, fills in the groups of ``view``.

    Args:
        view: A ``WorkerParallelGroups``, M*'s or ours. Each group in its ``node_to_*_group``
            mappings gets a ``device_group``, a ``cpu_group`` and ``initialized``.
        init_method: As for ``init_dist``.
        device: By default the accelerator at the worker's global rank, else the CPU.
        engine: As for ``init_dist``.

    Returns:
        What ``init_dist`` built, or ``None`` without parallelism.
    """
    if missing := [name for name in _REQUIRED if not hasattr(view, name)]:
        raise LayoutError(
            f"{reprlib.repr(view)} has no {', '.join(missing)}; pass a WorkerParallelGroups"
        )
    values.choice(engine, "engine", ("auto", "native", "torch"))
    rank = values.integer(view.global_rank, "global_rank")
    chosen = _device(devices.parse(device), rank)
    if not view.any_parallelism:
        devices.require(chosen)
        devices.select(chosen)
        return None

    layout, members = as_layout(view.world_parallel_groups), _axis_groups(view)
    declared = set(map(values.rank_tuple, view.world_parallel_groups))
    _require_declared(members, rank, declared, "world_parallel_groups")
    # Where M* has a group for a node's whole instance, it uses that group on the host only.
    instances = []
    if hasattr(view, "node_to_instance_comm"):
        instances = list(view.node_to_instance_comm.values())
        replicas = getattr(view, "node_to_instance_groups", {}).values()
        blocks = {tuple(ranks) for each in replicas for ranks in each if len(ranks) > 1}
        _require_declared(instances, rank, declared | blocks, "node_to_instance_groups")
        layout = Layout(layout, host_only=list(blocks))

    groups = init_dist(
        layout,
        init_method,
        chosen,
        rank=rank,
        world_size=view.num_workers,
        timeout=resolve_dist_timeout(getattr(view, "dist_timeout_s", None)).get("timeout"),
        engine=engine,
    )
    for member in instances:
        _fill(member, groups, chosen, host_only=True)
    for member in members:
        _fill(member, groups, chosen, host_only=False)
    return groups


def _device(asked: torch.device | None, rank: int) -> torch.device:
    device = asked or torch.accelerator.current_accelerator(check_available=True)
    if device is None or device.type == "cpu":
        return devices.CPU
    if asked is not None and asked.index is not None:
        return asked
    if rank < 0:
        raise LayoutError(f"global_rank is {rank}; ranks count from 0")
    return torch.device(device.type, rank)


def _axis_groups(view: Any) -> list[Any]:
    """M* keeps a mapping per axis: each under a name of its own, or all in ``axis_groups``."""
    found = [getattr(view, name) for name in dir(view) if fnmatchcase(name, "node_to_*_group")]
    found += getattr(view, "axis_groups", {}).values()
    mappings = [each for each in found if isinstance(each, Mapping)]
    # node_to_joint_group only bundles groups that the other mappings hold.
    members = [g for each in mappings for g in each.values() if hasattr(g, "group_members")]
    if not members and all(each is getattr(view, "node_to_joint_group", None) for each in mappings):
        raise LayoutError(
            f"this {type(view).__name__} has no mapping from nodes to groups; give it one for "
            "each axis, named like node_to_tp_group"
        )
    return members


def _require_declared(
    members: Iterable[Any], rank: int, declared: set[tuple[int, ...]], where: str
) -> None:
    for member in members:
        ranks = values.rank_tuple(member.group_members)
        if len(ranks) != 1 and (ranks not in declared or rank not in ranks):
            raise LayoutError(
                f"worker {rank} has the group {ranks}; it must be a member, and {where} must "
                "list that group"
            )


def _fill(member: Any, groups: Groups, device: torch.device, host_only: bool) -> None:
    """As in M*, a group of one rank has no handles."""
    handles: list[Any] = [None, None]
    if len(member.group_members) > 1:
        built = groups[member.group_members]
        handles = [None, built.cpu_group] if host_only else handles_of(built)
    if not isinstance(member, CommGroup):
        member.device_group, member.cpu_group = handles
    elif member.world_size > 1:
        attach(member, handles, host_only, device.type)
    member.initialized = True
