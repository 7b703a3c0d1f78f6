"""``init_device_mesh``, from one batched build."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh as torch_mesh
from torch.distributed.device_mesh import DeviceMesh

from rankgroups._calls import arguments
from rankgroups._calls.engines import choice
from rankgroups._calls.requests import Override
from rankgroups._groups import making
from rankgroups._layout import values
from rankgroups._layout.layout import Layout, Mesh, core_of
from rankgroups._recovery import startup
from rankgroups._torch import devices, features, meshes, nccl_features, stock_names
from rankgroups.errors import LayoutError


def init_device_mesh(
    device_type: str,
    mesh_shape: Sequence[int],
    *,
    mesh_dim_names: Sequence[str] | None = None,
    backend_override: Mapping[int | str, Any] | None = None,
) -> DeviceMesh:
    """Like ``torch.distributed.init_device_mesh``, with each rank building only its own groups.

    Every rank of the world calls it. Without a default group it makes one from the environment.
    Backends that rankgroups does not build are left to torch.
    """
    shape = [values.integer(size, "a size in mesh_shape") for size in mesh_shape]
    names = _dim_names(shape, mesh_dim_names)
    if not device_type.isalpha():
        raise LayoutError(f'device_type {device_type!r} must be bare, such as "cuda"')
    labels = [f"mesh_{name}" for name in names]
    overrides = dict(zip(labels, _overrides(backend_override or {}, names), strict=True))

    # An adopted world keeps its own device and backend, as it does under torch.
    adopted = dist.is_initialized()
    world, request = arguments.for_all_ranks(
        "init_device_mesh", device=None if adopted else device_type
    )
    options = request.options._replace(
        overrides={
            label: Override(backend, features.timeout_in(given))
            for label, (backend, given) in overrides.items()
        },
        pg_options={
            label: given
            for label, (_, given) in overrides.items()
            if nccl_features.is_nccl_options(given)
        },
    )
    if options.device.type != device_type:
        # The mesh's own kind of device is selected, whichever the adopted world is for.
        options = options._replace(selects_device=devices.is_present(device_type))
        if options.selects_device:
            options = options._replace(device=devices.choose(torch.device(device_type), world.rank))
    if any(map(choice.unsupported, options.backends)) or (
        adopted and features.delegates_groups(world.group())
    ):
        given = None if backend_override is None else dict(backend_override)
        dims = None if mesh_dim_names is None else tuple(mesh_dim_names)
        return torch_mesh.init_device_mesh(
            device_type, tuple(shape), mesh_dim_names=dims, backend_override=given
        )

    if -1 in shape:
        raise LayoutError(f"mesh_shape {tuple(shape)} holds -1; write every size, as torch needs")
    axes = dict(zip(labels, shape, strict=True))
    mesh = Mesh(None, **axes)
    if math.prod(shape) < world.size:
        mesh = Mesh(range(math.prod(shape)), **axes)
    request = request._replace(layout=core_of(Layout(mesh)), options=options)
    counted = stock_names.count() if adopted else 0
    result = startup.make(world, request)
    by_label = {planned.label: specs for planned, specs in result.planned.groups}
    ranks = torch.arange(math.prod(shape), dtype=torch.int, device="cpu").view(shape)
    found = [
        making.handles(world, request, result, by_label[own]) for own in labels if own in by_label
    ]
    handles = [(own() if callable(own) else own)[0] for own in found]
    asked = {"mesh_dim_names": mesh_dim_names, "backend_override": tuple(overrides.values())}
    stock_names.add_mesh(handles, counted, device_type, ranks, **asked)
    return meshes.device_mesh(device_type, ranks, mesh_dim_names, handles)


def _dim_names(shape: list[int], given: Sequence[str] | None) -> list[str]:
    if given is None:
        return [f"dim_{dim}" for dim in range(len(shape))]
    if len(given) != len(shape) or len(set(given)) != len(shape):
        raise LayoutError(
            f"mesh_dim_names {given} must give each size in {shape} a name of its own"
        )
    return list(given)


def _overrides(given: Mapping[int | str, Any], names: list[str]) -> list[tuple[str | None, object]]:
    """Per dimension, the backend and the options that are asked for."""
    chosen: dict[int, tuple[str | None, object]] = {}
    for key, value in given.items():
        dim = names.index(key) if isinstance(key, str) and key in names else key
        if not isinstance(dim, int) or not 0 <= dim < len(names) or dim in chosen:
            raise LayoutError(
                f"backend_override names {key!r}; name each of {names} at most once, or its index"
            )
        if isinstance(value, tuple):
            chosen[dim] = (value[0], value[1])
        else:
            chosen[dim] = (value, None) if isinstance(value, str) else (None, value)
    return [chosen.get(dim, (None, None)) for dim in range(len(names))]
