"""A DDP job under a small supervisor, which replaces a rank that dies.

python examples/recovering.py 29500       # undisturbed
python examples/recovering.py 29500 0     # rank 0 dies, and the loss is the same
"""

import multiprocessing
import multiprocessing.connection
import os
import sys

import torch
import torch.distributed as dist

import rankgroups as rg

RANKS, STEPS, FATAL_STEP = 3, 8, 4


def catch_up(model: torch.nn.Module, step: int) -> int:
    """A survivor may be one step ahead, so all take the state of the one that has come furthest."""
    steps = [0] * RANKS
    dist.all_gather_object(steps, step)
    for parameter in model.parameters():
        dist.broadcast(parameter.detach(), src=steps.index(max(steps)))
    return max(steps)


def train(rank: int, port: str, dies: bool) -> None:
    rg.install()
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    model, step = torch.nn.Linear(4, 1), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    while True:
        try:
            # It does nothing at first, and waits for the replacement after a death.
            if (new := rg.resume()) and rank == new[0]:
                print(f"rank {rank} is new")
            step = catch_up(model, step)
            wrapped = torch.nn.parallel.DistributedDataParallel(model)
            while step < STEPS:
                if dies and step == FATAL_STEP:
                    os._exit(1)
                torch.manual_seed(step * RANKS + rank)
                optimizer.zero_grad()
                (loss := wrapped(torch.randn(8, 4)).square().mean()).backward()
                optimizer.step()
                step += 1
            break
        except RuntimeError:
            # Without this the old wrapper would go on reducing the model's gradients.
            wrapped = loss = None
            rg.abort()
    if rank == 0:
        print(f"loss {loss.item():.6f}")
    dist.destroy_process_group()


def supervise(port: str, victim: int | None) -> None:
    def start(rank: int, dies: bool) -> multiprocessing.Process:
        process = multiprocessing.Process(target=train, args=(rank, port, dies))
        process.start()
        return process

    running = {start(rank, rank == victim): rank for rank in range(RANKS)}
    replacements = 1
    while running:
        multiprocessing.connection.wait([process.sentinel for process in running])
        for process in [process for process in running if not process.is_alive()]:
            rank = running.pop(process)
            if process.exitcode and replacements:
                running[start(rank, False)] = rank
                replacements -= 1
            elif process.exitcode:
                for other in running:
                    other.kill()
                sys.exit(f"rank {rank} has failed too")


if __name__ == "__main__":
    supervise(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else None)
