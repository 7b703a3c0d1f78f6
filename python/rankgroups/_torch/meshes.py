"""``DeviceMesh``, which refers to its groups by name."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from rankgroups._torch import patches, registry, stock_names

# Unpickled meshes for which not every group has been made yet.
_waiting: list[weakref.ref[DeviceMesh]] = []


@functools.cache
def watch_pickling() -> None:
    patches.around_pickling_a_mesh(stock_names.of, stock_names.own_name, relink)


def device_mesh(
    device_type: str, ranks: torch.Tensor, names: Sequence[str] | None, groups: list[ProcessGroup]
) -> DeviceMesh:
    """As ``DeviceMesh.from_group``, which refuses nameless dimensions and ranks off the mesh."""
    dims = None if names is None else tuple(names)
    mesh: Any = DeviceMesh(device_type, ranks, mesh_dim_names=dims, _init_backend=False)
    _link(mesh, groups)
    return cast(DeviceMesh, mesh)


def _link(mesh: Any, groups: list[ProcessGroup]) -> None:
    mesh._dim_group_names = [group.group_name for group in groups]
    if hasattr(mesh, "_pg_registry"):
        mesh._pg_registry.update({group.group_name: group for group in groups})


def relink(mesh: Any) -> None:
    """Points a mesh that was saved under other names at this job's groups of the same ranks."""
    names = getattr(mesh, "_dim_group_names", ())
    groups = [
        _group_for(mesh, dim, name) for dim, name in enumerate(names) if dist.is_initialized()
    ]
    found = [group for group in groups if group is not None]
    if len(found) < len(names):
        _waiting[:] = [reference for reference in _waiting if reference() is not None]
        _waiting.append(weakref.ref(mesh))
    elif found:
        _link(mesh, found)


def relink_waiting() -> None:
    waiting, _waiting[:] = _waiting[:], []
    for reference in waiting:
        if (mesh := reference()) is not None:
            relink(mesh)


def _group_for(mesh: Any, dim: int, name: str) -> ProcessGroup | None:
    lines = mesh.mesh.movedim(dim, -1).reshape(-1, mesh.mesh.size(dim)).tolist()
    own = next((set(line) for line in lines if dist.get_rank() in line), set())
    fitting = [
        group
        for group in registry.all_groups()
        if not registry.is_between_jobs(group)
        and group.size() == len(own)
        and set(dist.get_process_group_ranks(group)) == own
    ]
    description = f"mesh_{mesh.mesh_dim_names[dim]}" if mesh.mesh_dim_names else f"mesh_dim_{dim}"

    def merit(group: ProcessGroup) -> tuple[bool, ...]:
        serves = torch.device(mesh.device_type) in group._device_types
        is_named = group.group_name == name, stock_names.of(group.group_name) == name
        return *is_named, serves, group.group_desc == description

    # Of equals it takes the first made, which is the same on all members.
    return max(fitting, key=merit, default=None)
