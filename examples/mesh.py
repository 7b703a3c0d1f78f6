"""torchrun --nproc-per-node 4 examples/mesh.py"""

import torch

import rankgroups as rg

with rg.init_dist(rg.Mesh(sp=2, tp=2), startup_timeout=60) as groups:
    tp = groups["tp"]
    x = torch.tensor([tp.global_rank]).to(groups.report.device)
    torch.distributed.all_reduce(x, group=tp.device_group)
    print(f"rank {tp.global_rank}: the sum over {tp.group_members} is {x.item()}")
