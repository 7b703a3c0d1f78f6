"""The ways to build a mesh's groups that the benchmark compares."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from rankgroups._adapters import routing
from rankgroups._api.comm_group import handles_of
from rankgroups._api.startup import init_dist
from rankgroups._layout.layout import Mesh
from rankgroups._torch import devices
from rankgroups.errors import Error

# Its result for a non-member is never used.
_new_group: Callable[..., Any] = dist.new_group


@dataclass(frozen=True)
class Task:
    mesh: Mesh
    #: Every rank's tuples, ascending. Listing them is not charged to any contender.
    tuples: Sequence[tuple[int, ...]]
    device: torch.device
    #: Keeps this trial's keys apart in a store that outlives it.
    trial: str | None


@dataclass
class Made:
    #: This rank's groups, in an order that all members share, with the device to test each on.
    groups: list[tuple[dist.ProcessGroup, torch.device]] = field(default_factory=list)
    phases: dict[str, float] = field(default_factory=dict)
    destroy: Callable[[], None] = dist.destroy_process_group
    #: Raises if the contender has not done what it stands for.
    verify: Callable[[], None] = lambda: None


def _native(task: Task, mixed: bool = False) -> Made:
    groups = init_dist(task.mesh, device=task.device, engine="native", mixed=mixed)
    made = Made(phases=groups.report.phases, destroy=groups.destroy)
    for axis in task.mesh.axes:
        if groups[axis].world_size > 1:
            device_group, twin = handles_of(groups[axis])
            made.groups += [(device_group, task.device), *[(twin, devices.CPU)] * (not mixed)]
    return made


def binding(device: torch.device, lazy: bool) -> dict[str, Any]:
    """What makes torch connect an NCCL world at once, or only at its first use."""
    if device.type == "cpu":
        return {}
    if not lazy:
        return {"device_id": device}
    options: Any = dist.ProcessGroupNCCL.Options()
    if not hasattr(options, "lazy_init"):
        return {}
    options.lazy_init = True
    return {"pg_options": options}


def _init_torch(task: Task, mixed: bool = False, lazy: bool = False) -> int:
    """``init_process_group("env://")``, but for the prefix."""
    arguments = binding(task.device, lazy)
    if task.trial is not None:
        store, rank, size = next(dist.rendezvous("env://"))
        arguments.update(store=dist.PrefixStore(task.trial, store), rank=rank, world_size=size)
    devices.select(task.device)
    dist.init_process_group(devices.backend_for(task.device, mixed), **arguments)
    return dist.get_rank()


def _axis_by_axis(made: Made) -> Made:
    """Every contender uses its groups in the same order: the widest stride first."""

    def stride(pair: tuple[dist.ProcessGroup, torch.device]) -> int:
        first, second, *_ = dist.get_process_group_ranks(pair[0])
        return second - first

    made.groups.sort(key=stride, reverse=True)
    return made


def _stock(task: Task, mixed: bool = False, lazy: bool = False) -> Made:
    rank, made = _init_torch(task, mixed, lazy), Made()
    for ranks in task.tuples:
        pairs = [(_new_group(ranks), task.device)]
        if not mixed:
            pairs.append((_new_group(ranks, backend="gloo"), devices.CPU))
        if rank in ranks:
            made.groups += pairs
    return _axis_by_axis(made)


def _tuned(task: Task, mixed: bool = False) -> Made:
    os.environ.update(TORCH_GLOO_LAZY_INIT="1", GLOO_ENABLE_STORE_V2_API="1")
    return _stock(task, mixed)


def _routed(task: Task, mixed: bool = False) -> Made:
    """A world of ours keeps its keys apart from earlier ones by itself."""
    routing.install()
    made = _stock(replace(task, trial=None), mixed)
    made.verify = _require_routed
    return made


def _require_routed() -> None:
    report = routing.routing_report()
    if not all(call and call.routed for call in (report.world, *report.calls)):
        raise Error(f"some calls were left to torch, so this is no routed job:\n{report}")


def _workaround(task: Task) -> Made:
    """Members-only twins, with a throwaway one-rank group on every non-member."""
    rank, made = _init_torch(task), Made()
    for ranks in task.tuples:
        own = ranks if rank in ranks else [rank]
        twin = _new_group(own, backend="gloo", use_local_synchronization=True)
        made.groups += [(twin, devices.CPU)] * (rank in ranks)
    for ranks in task.tuples:
        group = _new_group(ranks)
        made.groups += [(group, task.device)] * (rank in ranks)
    return _axis_by_axis(made)


def _device_mesh(task: Task) -> Made:
    _init_torch(task, mixed=True)
    mesh = init_device_mesh(task.device.type, tuple(task.mesh.axes.values()))
    return Made([(group, task.device) for group in mesh.get_all_groups() if group.size() > 1])


@dataclass(frozen=True)
class Contender:
    build: Callable[[Task], Made]
    #: The contender that builds the same groups with ``init_dist``.
    baseline: str
    #: Those that run the same code without routing.
    unrouted: tuple[str, ...] = ()
    needs_nccl: bool = False


CONTENDERS = {
    "native": Contender(_native, "native"),
    "routed": Contender(_routed, "native", ("stock", "tuned", "stock-lazy")),
    "workaround": Contender(_workaround, "native"),
    "stock": Contender(_stock, "native"),
    "tuned": Contender(_tuned, "native"),
    "stock-lazy": Contender(partial(_stock, lazy=True), "native", needs_nccl=True),
    "native-mixed": Contender(partial(_native, mixed=True), "native-mixed"),
    "routed-mixed": Contender(
        partial(_routed, mixed=True), "native-mixed", ("stock-mixed", "tuned-mixed")
    ),
    "stock-mixed": Contender(partial(_stock, mixed=True), "native-mixed"),
    "tuned-mixed": Contender(partial(_tuned, mixed=True), "native-mixed"),
    "device-mesh": Contender(_device_mesh, "native-mixed"),
}
