"""A 2x2 mesh whose groups only their members make. It hangs on stock torch, and works routed."""

from datetime import timedelta

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, patience = dist.get_rank(), timedelta(seconds=15)
groups = {
    ranks: dist.new_group(ranks, timeout=patience, use_local_synchronization=True)
    for ranks in [(0, 1), (0, 2), (1, 3), (2, 3)]
    if rank in ranks
}
for ranks, group in groups.items():
    x = torch.tensor([rank])
    dist.all_reduce(x, group=group)
    print(f"rank {rank}: the sum over {ranks} is {x.item()}")
dist.destroy_process_group()
