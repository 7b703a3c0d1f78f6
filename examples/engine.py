"""Receives weights from examples/trainer.py. --lose-rank makes one rank exit after two updates."""

import argparse
import os

import torch
import torch.distributed as dist

import rankgroups as rg

parser = argparse.ArgumentParser()
parser.add_argument("address")
parser.add_argument("--engine-ranks", type=int, default=2)
parser.add_argument("--first-rank", type=int, default=1, help="this job's first in the group")
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--lose-rank", type=int)
options = parser.parse_args()
rank = options.first_rank + int(os.environ["RANK"])

weights = torch.zeros(4)
while weights[0] < options.steps:
    try:
        link = rg.connect_group(
            "weights",
            options.address,
            rank=rank,
            world_size=1 + options.engine_ranks,
            backend="gloo",
        )
    except rg.StartupTimeout:
        continue
    try:
        while weights[0] < options.steps:
            dist.broadcast(weights, src=0, group=link)
            dist.barrier(link)
            print(f"engine rank {rank} has version {weights[0]:g}\n", end="", flush=True)
            if rank == options.lose_rank and weights[0] == 2:
                os._exit(0)
    except RuntimeError:
        print(f"engine rank {rank} has lost a peer\n", end="", flush=True)
    dist.destroy_process_group(link)
