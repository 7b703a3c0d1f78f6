"""A GPU job that knows nothing of rankgroups, and lets DeviceMesh choose each rank's GPU."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("sp", "tp"))
for axis in ("sp", "tp"):
    x = torch.tensor([dist.get_rank()]).cuda()
    dist.all_reduce(x, group=mesh.get_group(axis))
    print(f"rank {dist.get_rank()} on {x.device}: the sum over {axis} is {x.item()}")
dist.destroy_process_group()
