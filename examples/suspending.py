"""A trainer that gives up its communicators while its inference engine works.

python examples/suspending.py 29500 29501
"""

import sys

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import rankgroups as rg

TRAINERS, STEPS = 2, 3


def connect(port: str, rank: int) -> dist.ProcessGroup:
    """The first trainer is rank 0, and the engine rank 1."""
    url = f"tcp://127.0.0.1:{port}"
    return rg.connect_group("weights", url, rank=rank, world_size=2, backend="gloo")


def engine(port: str) -> None:
    link, weight = connect(port, 1), torch.empty(1, 4)
    for _ in range(STEPS):
        dist.broadcast(weight, group_src=0, group=link)
        dist.broadcast(weight.norm().reshape(1), group_src=1, group=link)


def trainer(rank: int, world_port: str, engine_port: str) -> None:
    rg.init_dist([], f"tcp://127.0.0.1:{world_port}", "cpu", rank=rank, world_size=TRAINERS)
    link = connect(engine_port, 0) if rank == 0 else None
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(STEPS):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        # The world is suspended here. The group with the engine is not.
        with rg.suspended() as freed:
            if link is not None:
                dist.broadcast(model.module.weight.detach(), group_src=0, group=link)
                dist.broadcast(reward := torch.empty(1), group_src=1, group=link)
                print(f"step {step}: {freed.threads} threads freed, reward {reward.item():.3f}")
    dist.destroy_process_group()


def main(index: int, world_port: str, engine_port: str) -> None:
    engine(engine_port) if index == TRAINERS else trainer(index, world_port, engine_port)


if __name__ == "__main__":
    mp.spawn(main, tuple(sys.argv[1:3]), TRAINERS + 1)
