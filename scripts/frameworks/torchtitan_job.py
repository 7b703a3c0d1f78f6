"""torchtitan's meshes on 4 ranks, and a tensor sharded over two of their axes."""

import probe
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor
from torchtitan.distributed import parallelism_context

if __name__ == "__main__":
    # torchtitan has no setting for this, and takes "cuda" where there is no accelerator.
    parallelism_context.device_type = "cpu"
    dist.init_process_group("gloo")
    probe.stall_if_withheld(dist.get_rank())
    context = parallelism_context.ParallelismContext(
        dp_replicate=1,
        dp_shard=2,
        cp=1,
        tp=2,
        pp=1,
        ep=2,
        world_size=4,
        enable_sequence_parallel=False,
    )
    context.build_mesh()
    axes = {
        name: dist.get_process_group_ranks(mesh.get_group())
        for name, mesh in context.get_all_one_dimensional_meshes().items()
    }
    mesh = context.get_mesh(["dp_shard", "tp"])
    matrix = distribute_tensor(torch.arange(16.0).view(4, 4), mesh, [Shard(0), Shard(1)])
    probe.save([axes, (matrix @ matrix).full_tensor().tolist()])
    dist.destroy_process_group()
