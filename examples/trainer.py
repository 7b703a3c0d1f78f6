"""Sends weights to a separately launched engine job, and carries on when one of its ranks is lost.

torchrun --nproc-per-node 2 examples/trainer.py tcp://127.0.0.1:29600
torchrun --nproc-per-node 2 --master-port 29501 examples/engine.py tcp://127.0.0.1:29600
"""

import argparse

import torch
import torch.distributed as dist

import rankgroups as rg

parser = argparse.ArgumentParser()
parser.add_argument("address")
parser.add_argument("--engine-ranks", type=int, default=2)
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--patience", type=float, default=60)
options = parser.parse_args()


def connect() -> dist.ProcessGroup:
    """The trainer's rank 0 is the group's rank 0, and the engine's ranks follow."""
    size = 1 + options.engine_ranks
    while True:
        try:
            return rg.connect_group(
                "weights",
                options.address,
                rank=0,
                world_size=size,
                backend="gloo",
                startup_timeout=options.patience,
            )
        except rg.StartupTimeout as error:
            print(f"trainer: still without ranks {error.missing_ranks}", flush=True)


def publish(link: dist.ProcessGroup, weights: torch.Tensor) -> dist.ProcessGroup:
    """Returns the group over which the engine has confirmed the weights."""
    while True:
        try:
            dist.broadcast(weights, src=0, group=link)
            dist.barrier(link)
            return link
        except RuntimeError:
            dist.destroy_process_group(link)
            link = connect()


dist.init_process_group("gloo")
link = connect() if dist.get_rank() == 0 else None
weights = torch.zeros(4)
for _ in range(options.steps):
    gradient = torch.ones(4)
    dist.all_reduce(gradient)
    weights += gradient / dist.get_world_size()
    if link is not None:
        link = publish(link, weights)
dist.destroy_process_group()
