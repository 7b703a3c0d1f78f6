"""A job that knows nothing of rankgroups. Run it with RANKGROUPS_INSTALL=1 under torchrun."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
tp, _ = dist.new_subgroups(2)
x = torch.tensor([dist.get_rank()])
dist.all_reduce(x, group=tp)
print(f"rank {dist.get_rank()}: the sum in {tp.group_name} is {x.item()}")
dist.destroy_process_group()
