"""What the Ray and mpirun jobs do once they have a world of 4: DDP within each pair of ranks."""

import probe
import torch
import torch.distributed as dist


def train() -> None:
    pair, _ = dist.new_subgroups(2)
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8), process_group=pair)
    model(torch.randn(2, 8)).square().mean().backward()
    probe.save(model.module.weight.grad.tolist())
    dist.destroy_process_group()
