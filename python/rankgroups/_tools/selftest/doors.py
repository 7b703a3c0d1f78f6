"""The same groups, built by stock torch and through each of rankgroups' doors."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh as torch_mesh

from rankgroups._adapters import device_mesh, routing
from rankgroups._api import between, startup, subgroup
from rankgroups._api.comm_group import handles_of
from rankgroups._layout.layout import Layout, Mesh
from rankgroups._runtime.engines import choice
from rankgroups._tools.selftest.results import Failed
from rankgroups._tools.selftest.turns import Turn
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


def torchs_world(turn: Turn, bound: bool = True, **options: Any) -> None:
    if turn.torchs_interface:
        os.environ["GLOO_SOCKET_IFNAME"] = turn.torchs_interface
    if not bound:
        # Newer versions of torch then take this device, whichever the program has set.
        os.environ["LOCAL_RANK"] = str(turn.device.index)
    dist.init_process_group(
        devices.backend_for(turn.device, with_gloo=False),
        store=turn.store,
        rank=turn.rank,
        world_size=turn.world_size,
        device_id=turn.device if bound and turn.device.type != "cpu" else None,
        **options,
    )


def mesh_by(make: Callable[..., torch_mesh.DeviceMesh], turn: Turn) -> torch_mesh.DeviceMesh:
    axes = axes_for(turn.world_size)
    return make(turn.device.type, tuple(axes.values()), mesh_dim_names=tuple(axes))


def _own_tuples(turn: Turn) -> dict[str, list[int]]:
    tuples = tuples_for(turn.world_size).items()
    return {label: ranks for label, each in tuples for ranks in each if turn.rank in ranks}


def torchs_calls(turn: Turn) -> Built:
    """The uneven group comes last: torch names the others by how many groups a rank has."""
    built, tuples, own = Built(), tuples_for(turn.world_size), _own_tuples(turn)
    torchs_world(turn)
    built.add("world", dist.group.WORLD, turn.device)
    built.add_mesh(mesh_by(torch_mesh.init_device_mesh, turn), turn.device)
    try:
        built.add("tp", dist.split_group(split_ranks=tuples["tp"]), turn.device)
    except RuntimeError as error:
        # Older versions of torch split on CUDA alone.
        if turn.device.type == "cuda" or isinstance(error, Error | dist.DistError):
            raise
        built.notes.append(f"this torch has no split_group on {turn.device.type}: {error}")
    for label in tuples if turn.device.type != "cpu" else ():
        # Every rank joins a group, because in some versions a rank that is left out of a gloo
        # group splits a bound NCCL world by itself.
        ranks = own.get(label, [turn.rank])
        twin = dist.new_group(ranks, backend="gloo", use_local_synchronization=True)
        built.add(label, twin if label in own else None, devices.CPU)
    built.add("uneven", dist.new_group(tuples["uneven"][0]), turn.device)
    return built


def _routed(turn: Turn) -> Built:
    routing.install()
    built, report = torchs_calls(turn), routing.routing_report()
    if report.world is None or not (report.calls or report.skipped):
        raise Failed(f"torch's calls did not reach rankgroups:\n{report}")
    calls = (report.world, *report.calls, *report.splits)
    built.notes += [f"a routed call was left to torch: {c.reason}" for c in calls if not c.routed]
    return built


def _routed_mesh(turn: Turn) -> Built:
    """The commonest GPU job, which leaves the choice of its device to the mesh."""
    routing.install()
    torchs_world(turn, bound=False)
    built = Built()
    built.add_mesh(mesh_by(torch_mesh.init_device_mesh, turn), turn.device)
    return built


def _init_dist(turn: Turn, **options: Any) -> Built:
    uneven = tuples_for(turn.world_size)["uneven"]
    layout = Layout(Mesh(None, **axes_for(turn.world_size)), uneven=uneven)
    groups = startup.init_dist(layout, device=turn.device, **options)
    built = Built(notes=list(groups.report.fallbacks))
    built.add("world", dist.group.WORLD, turn.device)
    for group in groups:
        device_group, twin = handles_of(group)
        built.add(str(group.label), device_group, turn.device)
        built.add(str(group.label), twin, devices.CPU)
    return built


def _new_group(turn: Turn) -> Built:
    built = Built()
    torchs_world(turn)
    for label, ranks in _own_tuples(turn).items():
        built.add(label, subgroup.new_group(ranks), turn.device)
        if turn.device.type != "cpu":
            built.add(label, subgroup.new_group(ranks, backend="gloo"), devices.CPU)
    return built


def _init_device_mesh(turn: Turn) -> Built:
    built = Built()
    mesh = mesh_by(device_mesh.init_device_mesh, turn)
    built.add("world", dist.group.WORLD, turn.device)
    built.add_mesh(mesh, turn.device)
    return built


def _connect_group(turn: Turn) -> Built:
    """All ranks once more, beside a default group that must go on working."""
    built, store = Built(), dist.PrefixStore("apart", turn.store)
    torchs_world(turn)
    group = between.connect_group(
        "selftest", store=store, rank=turn.rank, world_size=turn.world_size, device=turn.device
    )
    built.add("world", group, turn.device)
    built.add("world", dist.group.WORLD, turn.device)
    return built


def _unless_native(device: torch.device) -> str | None:
    return choice.unsupported(devices.backend_for(device, with_gloo=False))


def _unless_nccl(device: torch.device) -> str | None:
    return None if device.type == "cuda" else "it is for NCCL"


@dataclass(frozen=True)
class Door:
    build: Callable[[Turn], Built]
    #: Why it cannot be tried on a device, if it cannot.
    refusal: Callable[[torch.device], str | None] = lambda _: None
    sets_device: bool = True


DOORS = {
    "init_dist": Door(_init_dist),
    "init_dist, mixed, on demand": Door(partial(_init_dist, mixed=True, connect="on_demand")),
    "init_dist, lazy": Door(partial(_init_dist, lazy=True), _unless_nccl),
    "init_dist, partly lazy": Door(partial(_init_dist, lazy=["world", "tp"]), _unless_nccl),
    "new_group": Door(_new_group, _unless_native),
    "init_device_mesh": Door(_init_device_mesh),
    "connect_group": Door(_connect_group, _unless_native),
    "routed torch calls": Door(_routed),
    "routed DeviceMesh, no device set": Door(_routed_mesh, _unless_nccl, sets_device=False),
}
