"""Meshes and DTensors open in any job of the same shape, whether or not either is routed."""

import copy
import functools
import os
import pickle

import gpu
import harness
import pytest
import torch
import torch.distributed as dist
from checks import SPLITS_ON_CPU
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import rankgroups as rg
from rankgroups._torch import nccl_features, stock_names

WHOLE = torch.arange(8.0)


def start(how):
    if how != "stock":
        rg.install()
    dist.init_process_group("gloo")


def grid(function=init_device_mesh):
    dist.new_group([0, 3])
    return function("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def in_turn(*functions):
    for function in functions:
        with harness.Job() as job:
            job.run(4, function)


@pytest.mark.parametrize("loads_first", [False, True])
@pytest.mark.parametrize(
    ("saver", "loader"),
    [("stock", "routed"), ("stock", "ours"), ("routed", "routed"), ("own names", "routed")],
)
def test_shards_can_be_gathered_by_a_job_of_ours(saver, loader, loads_first, tmp_path):
    def save(rank):
        start(saver)
        shards = distribute_tensor(WHOLE, grid(), [Replicate(), Shard(0)])
        if saver == "own names":
            # As the first release with routing saved them.
            stock_names.forget()
        torch.save(shards, tmp_path / str(rank))
        assert (b"rg_" in (tmp_path / str(rank)).read_bytes()) == (saver == "own names")
        dist.barrier()

    def resume(rank):
        start(loader)
        early = torch.load(tmp_path / str(rank), weights_only=False) if loads_first else None
        live = grid(init_device_mesh if loader == "routed" else rg.init_device_mesh)
        loaded = early if loads_first else torch.load(tmp_path / str(rank), weights_only=False)
        assert torch.equal(loaded.full_tensor(), WHOLE)
        for mesh in (loaded.device_mesh, pickle.loads(pickle.dumps(live)), copy.deepcopy(live)):
            assert mesh.get_all_groups() == live.get_all_groups()
        dist.barrier()

    in_turn(save, resume)


def meshes_of_every_origin(rank):
    # Older versions of torch name the pair by how many groups a rank holds.
    dist.new_group()
    pair = [rank % 2, rank % 2 + 2]
    groups = [
        dist.new_group(pair, use_local_synchronization=True),
        # Routing leaves a group with a tag to torch.
        dist.distributed_c10d._new_group_with_tag([0, 1, 2, 3], pg_tag="tagged"),
    ]
    if SPLITS_ON_CPU:
        groups.append(dist.split_group(groups[-1], [[0, 1], [2, 3]]))
        groups.append(dist.split_group(None, [[0, 3], [1, 2]]))
    whole = grid()
    groups.append(dist.new_group())
    flat = init_device_mesh("cpu", (2, 2, 1), mesh_dim_names=("a", "b", "c"))["b", "c"]._flatten()
    return [whole["tp"], flat, *(DeviceMesh.from_group(group, "cpu") for group in groups)]


def test_shards_that_a_routed_job_saved_can_be_gathered_on_stock_torch(tmp_path):
    def save(rank):
        start("routed")
        shards = [distribute_tensor(WHOLE, m, [Shard(0)]) for m in meshes_of_every_origin(rank)]
        dist.barrier()
        dist.destroy_process_group()
        torch.save(shards, tmp_path / str(rank))

    def resume(rank):
        start("stock")
        live = meshes_of_every_origin(rank)
        for mesh, shards in zip(live, torch.load(tmp_path / str(rank)), strict=True):
            assert shards.device_mesh.get_group() is mesh.get_group()
            assert torch.equal(shards.full_tensor(), WHOLE)
        dist.barrier()

    in_turn(save, resume)


def meshes_and_later_groups(function, device_type):
    """They come from ``function``, or from torch's own calls after it."""
    grid = function(device_type, (2, 2), mesh_dim_names=("dp", "tp"))
    cube = function(device_type, (2, 1, 2), mesh_dim_names=("a", "b", "c"))
    line, tall = function(device_type, (4,)), function(device_type, (4, 1))
    pair = [dist.get_rank() % 2, dist.get_rank() % 2 + 2]
    later = [DeviceMesh.from_group(dist.new_group(), device_type)]
    # docs/routing.md has the exception.
    if device_type == "cpu" or "IS_BOUND" in os.environ or nccl_features.binds_nccl_always():
        later.append(cube["a", "b"]._flatten())
    if device_type == "cpu":
        local = dist.new_group(pair, use_local_synchronization=True)
        later.append(DeviceMesh.from_group(local, "cpu"))
    return [grid, cube, line, tall, *later, function(device_type, (2, 2))]


def shards_over(mesh):
    return DTensor.from_local(torch.ones(2), mesh, [Partial()] * mesh.ndim, run_check=False)


def save_shards(folder, rank, device_type):
    meshes = meshes_and_later_groups(rg.init_device_mesh, device_type)
    for mesh in meshes:
        assert copy.deepcopy(mesh).get_all_groups() == mesh.get_all_groups()
    torch.save(list(map(shards_over, meshes)), folder / str(rank))
    dist.barrier()


def open_on_stock(folder, rank, device_type):
    live = meshes_and_later_groups(init_device_mesh, device_type)
    for mesh, shards in zip(live, torch.load(folder / str(rank)), strict=True):
        assert shards.device_mesh._dim_group_names == mesh._dim_group_names
        assert shards.full_tensor().cpu().tolist() == [mesh.size()] * 2
    dist.barrier()


@pytest.mark.parametrize("world", ["stock", "routed", "the mesh's"])
def test_shards_over_our_meshes_open_on_stock_torch(world, tmp_path):
    def save(rank):
        if world != "the mesh's":
            start(world)
        save_shards(tmp_path, rank, "cpu")

    in_turn(save, lambda rank: (start("stock"), open_on_stock(tmp_path, rank, "cpu")))


@pytest.mark.parametrize("is_bound", [False, True])
def test_shards_over_our_gpu_meshes_open_on_stock_torch(gpu_job, nccl_class, is_bound, tmp_path):
    def main(rank, step):
        if is_bound:
            os.environ["IS_BOUND"] = "1"
            dist.init_process_group("nccl", device_id=gpu.device())
        step(tmp_path, rank, "cuda")

    for step in (save_shards, open_on_stock):
        own = functools.partial(main, step=step)
        gpu_job.run(4, own, sets_device=is_bound, imports_dynamo=True, **nccl_class)
