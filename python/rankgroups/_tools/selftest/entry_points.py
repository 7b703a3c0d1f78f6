"""The same groups, built by stock torch and through each of rankgroups' entry points."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh as torch_mesh

from rankgroups._adapters import device_mesh, routing
from rankgroups._api import between, startup, subgroup, suspension
from rankgroups._api.comm_group import handles_of
from rankgroups._calls.engines import choice
from rankgroups._layout.layout import Layout, Mesh
from rankgroups._tools.selftest.results import Failed
from rankgroups._tools.selftest.trials import Trial
from rankgroups._tools.sums import check_sum
from rankgroups._torch import devices
from rankgroups.errors import Error

_WIDEST_TP = 8


def axes_for(world_size: int) -> dict[str, int]:
    widths = [n for n in range(2, min(_WIDEST_TP, world_size // 2) + 1) if world_size % n == 0]
    return {"dp": world_size // widths[-1], "tp": widths[-1]} if widths else {"tp": world_size}


def tuples_for(world_size: int) -> dict[str, list[list[int]]]:
    """By label: the mesh's axes, and one group that cuts across them."""
    axes = axes_for(world_size)
    grid = torch.arange(world_size).view(-1, axes["tp"])
    rows = {axis: (grid if axis == "tp" else grid.T).tolist() for axis in axes}
    return {**rows, "uneven": [sorted({0, (world_size - 1) // 2, world_size - 1})]}


@dataclass
class Built:
    #: A label, a group and the device to try it on, in an order that all ranks share.
    groups: list[tuple[str, dist.ProcessGroup, torch.device]] = field(default_factory=list)
    #: What was left to torch, and why.
    notes: list[str] = field(default_factory=list)

    def add(self, label: str, group: object, device: torch.device) -> None:
        """Leaves out what a non-member gets."""
        if isinstance(group, dist.ProcessGroup):
            self.groups.append((label, group, device))

    def add_mesh(self, mesh: torch_mesh.DeviceMesh, device: torch.device) -> None:
        for axis in mesh.mesh_dim_names or ():
            self.add(axis, mesh.get_group(axis), device)


def torchs_world(trial: Trial, bound: bool = True, **options: Any) -> None:
    if trial.torchs_interface:
        os.environ["GLOO_SOCKET_IFNAME"] = trial.torchs_interface
    if not bound:
        # Newer versions of torch then take this device, whichever the program has set.
        os.environ["LOCAL_RANK"] = str(trial.device.index)
    dist.init_process_group(
        devices.backend_for(trial.device, with_gloo=False),
        store=trial.store,
        rank=trial.rank,
        world_size=trial.world_size,
        device_id=trial.device if bound and trial.device.type != "cpu" else None,
        **options,
    )


def mesh_by(make: Callable[..., torch_mesh.DeviceMesh], trial: Trial) -> torch_mesh.DeviceMesh:
    axes = axes_for(trial.world_size)
    return make(trial.device.type, tuple(axes.values()), mesh_dim_names=tuple(axes))


def _own_tuples(trial: Trial) -> dict[str, list[int]]:
    tuples = tuples_for(trial.world_size).items()
    return {label: ranks for label, each in tuples for ranks in each if trial.rank in ranks}


def torchs_calls(trial: Trial) -> Built:
    """The uneven group comes last: torch names the others by how many groups a rank has."""
    built, tuples, own = Built(), tuples_for(trial.world_size), _own_tuples(trial)
    torchs_world(trial)
    built.add("world", dist.group.WORLD, trial.device)
    built.add_mesh(mesh_by(torch_mesh.init_device_mesh, trial), trial.device)
    try:
        built.add("tp", dist.split_group(split_ranks=tuples["tp"]), trial.device)
    except RuntimeError as error:
        # Older versions of torch split on CUDA alone.
        if trial.device.type == "cuda" or isinstance(error, Error | dist.DistError):
            raise
        built.notes.append(f"this torch has no split_group on {trial.device.type}: {error}")
    for label in tuples if trial.device.type != "cpu" else ():
        # Every rank joins a group, because in some versions a rank that is left out of a gloo
        # group splits a bound NCCL world by itself.
        ranks = own.get(label, [trial.rank])
        twin = dist.new_group(ranks, backend="gloo", use_local_synchronization=True)
        built.add(label, twin if label in own else None, devices.CPU)
    built.add("uneven", dist.new_group(tuples["uneven"][0]), trial.device)
    return built


def _routed(trial: Trial) -> Built:
    routing.install()
    built, report = torchs_calls(trial), routing.routing_report()
    if report.world is None or not (report.calls or report.skipped):
        raise Failed(f"torch's calls did not reach rankgroups:\n{report}")
    calls = (report.world, *report.calls, *report.splits)
    built.notes += [f"a routed call was left to torch: {c.reason}" for c in calls if not c.routed]
    return built


def share_all(shares: bool) -> None:
    os.environ.update(RANKGROUPS_SHARE=str(int(shares)), RANKGROUPS_LAZY="0")


def _routed_and_shared(trial: Trial) -> Built:
    share_all(True)
    return _routed(trial)


def _resumed(build: Callable[[Trial], Built], trial: Trial) -> Built:
    built = build(trial)
    for _, group, device in built.groups:
        check_sum(group, dist.get_process_group_ranks(group), device)
    trial.doing = "suspending and resuming its groups"
    suspension.suspend()
    suspension.resume()
    trial.doing = "aborting and resuming its groups"
    suspension.abort()
    suspension.resume()
    return built


def _routed_mesh(trial: Trial) -> Built:
    """The commonest GPU job, which leaves the choice of its device to the mesh."""
    routing.install()
    torchs_world(trial, bound=False)
    built = Built()
    built.add_mesh(mesh_by(torch_mesh.init_device_mesh, trial), trial.device)
    return built


def _init_dist(trial: Trial, **options: Any) -> Built:
    uneven = tuples_for(trial.world_size)["uneven"]
    layout = Layout(Mesh(None, **axes_for(trial.world_size)), uneven=uneven)
    groups = startup.init_dist(layout, device=trial.device, **options)
    built = Built(notes=list(groups.report.fallbacks))
    built.add("world", dist.group.WORLD, trial.device)
    for group in groups:
        device_group, twin = handles_of(group)
        built.add(str(group.label), device_group, trial.device)
        built.add(str(group.label), twin, devices.CPU)
    return built


def _new_group(trial: Trial) -> Built:
    built = Built()
    torchs_world(trial)
    for label, ranks in _own_tuples(trial).items():
        built.add(label, subgroup.new_group(ranks), trial.device)
        if trial.device.type != "cpu":
            built.add(label, subgroup.new_group(ranks, backend="gloo"), devices.CPU)
    return built


def _init_device_mesh(trial: Trial) -> Built:
    built = Built()
    mesh = mesh_by(device_mesh.init_device_mesh, trial)
    built.add("world", dist.group.WORLD, trial.device)
    built.add_mesh(mesh, trial.device)
    return built


def _connect_group(trial: Trial) -> Built:
    """All ranks once more, beside a default group that must go on working."""
    built, store = Built(), dist.PrefixStore("apart", trial.store)
    torchs_world(trial)
    group = between.connect_group(
        "selftest", store=store, rank=trial.rank, world_size=trial.world_size, device=trial.device
    )
    built.add("world", group, trial.device)
    built.add("world", dist.group.WORLD, trial.device)
    return built


def _unless_native(device: torch.device) -> str | None:
    return choice.unsupported(devices.backend_for(device, with_gloo=False))


def unless_nccl(device: torch.device) -> str | None:
    return None if device.type == "cuda" else "it is for NCCL"


@dataclass(frozen=True)
class EntryPoint:
    build: Callable[[Trial], Built]
    #: Why it cannot be tried on a device, if it cannot.
    refusal: Callable[[torch.device], str | None] = lambda _: None
    sets_device: bool = True


ENTRY_POINTS = {
    "init_dist": EntryPoint(_init_dist),
    "init_dist, mixed, on demand": EntryPoint(partial(_init_dist, mixed=True, connect="on_demand")),
    "init_dist, lazy": EntryPoint(partial(_init_dist, lazy=True), unless_nccl),
    "init_dist, partly lazy": EntryPoint(partial(_init_dist, lazy=["world", "tp"]), unless_nccl),
    "new_group": EntryPoint(_new_group, _unless_native),
    "init_device_mesh": EntryPoint(_init_device_mesh),
    "connect_group": EntryPoint(_connect_group, _unless_native),
    "routed torch calls": EntryPoint(_routed),
    "init_dist, resumed": EntryPoint(partial(_resumed, _init_dist), _unless_native),
    "routed torch calls, resumed": EntryPoint(partial(_resumed, _routed), _unless_native),
    "routed torch calls, shared": EntryPoint(_routed_and_shared, unless_nccl),
    "routed DeviceMesh, no device set": EntryPoint(_routed_mesh, unless_nccl, sets_device=False),
}
