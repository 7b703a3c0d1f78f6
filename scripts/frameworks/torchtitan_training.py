"""torchtitan's meshes on 8 ranks. On "cpu", also two steps of HSDP and TP over them."""

import os
import sys

import probe
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torchtitan.distributed import parallelism_context


def train(context: parallelism_context.ParallelismContext) -> None:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    dense = context.get_mesh(["dp_replicate", "dp_shard", "tp"])
    parallelize_module(model, dense["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(model, mesh=dense["dp_replicate", "dp_shard"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        loss = model(torch.randn(2, 8)).square().mean()
        loss.backward()
        optimizer.step()
        dist.all_reduce(loss.detach(), group=context.get_mesh("loss").get_group())


if __name__ == "__main__":
    parallelism_context.device_type = kind = sys.argv[1]
    if kind == "cuda":
        dist.init_process_group("nccl", device_id=torch.device(kind, int(os.environ["LOCAL_RANK"])))
    else:
        dist.init_process_group("gloo")
    context = parallelism_context.ParallelismContext(
        dp_replicate=2,
        dp_shard=2,
        cp=1,
        tp=2,
        pp=1,
        ep=1,
        world_size=8,
        enable_sequence_parallel=False,
    )
    context.build_mesh()
    if kind == "cpu":
        train(context)
    probe.save(None)
    dist.destroy_process_group()
