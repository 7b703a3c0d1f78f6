"""4 ranks of Open MPI's mpirun. With "bare", init_process_group is not told the rank and size."""

import os
import sys

import probe
import torch.distributed as dist
from training import train

if __name__ == "__main__":
    rank, size = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    probe.stall_if_withheld(rank)
    if sys.argv[1:] == ["bare"]:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", rank=rank, world_size=size)
    train()
