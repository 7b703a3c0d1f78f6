"""A trainer that survives the loss of a rank, and a small supervisor that keeps a warm spare.

    python examples/recovering.py FOLDER

Kill or stop any of its ranks, and it ends with the same loss. Under a launcher that sets RANK it is
only the trainer.
"""

import contextlib
import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
from pathlib import Path

import torch
import torch._dynamo  # The optimizer would import it later, and the spare should be warm.
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import rankgroups as rg

RANKS, STEPS = 4, int(os.environ.get("STEPS", 12))
#: For how many seconds a rank may be silent.
WATCH = float(os.environ.get("WATCH", 60))


@rg.restartable(watch=WATCH)
def train(folder: Path) -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 8))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def state() -> dict:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    # A checkpoint is whole once it has its metadata.
    first = max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=0)
    saved = state()
    if first:
        dcp.load(saved, checkpoint_id=folder / str(first))
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
    say(f"rank {dist.get_rank()} is pid {os.getpid()}, after step {first}")

    seed = torch.Generator().manual_seed(mesh["dp"].get_local_rank())
    data = torch.randn(STEPS, 4, 8, generator=seed)[first:]
    loader = torch.utils.data.DataLoader(data, batch_size=None, num_workers=1)
    for step, batch in enumerate(loader, first + 1):
        optimizer.zero_grad()
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        rg.confirm()
        if dist.get_rank() == 0:
            say(f"step {step}: loss {loss.item()!r}")
        if step % 2 == 0 and step < STEPS:
            dcp.save(state(), checkpoint_id=folder / str(step))
    dist.destroy_process_group()


def say(line: str) -> None:
    os.write(1, f"{line}\n".encode())


class EndTheSilent(logging.Handler):
    """A rank that has been declared dead may only be frozen. Here all are on one host."""

    def emit(self, record: logging.LogRecord) -> None:
        failure = getattr(record, "failure", None)
        if failure and failure.is_dead and failure.pid in siblings():
            with contextlib.suppress(ProcessLookupError):
                os.kill(failure.pid, signal.SIGKILL)


def siblings() -> list[int]:
    parent = os.getppid()
    return list(map(int, Path(f"/proc/{parent}/task/{parent}/children").read_text().split()))


def be_a_spare(orders: multiprocessing.connection.Connection, folder: Path) -> None:
    torch.set_num_threads(1)
    rg.load_native()
    for handler in (logging.StreamHandler(), EndTheSilent()):
        logging.getLogger("rankgroups").addHandler(handler)
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(orders.recv())
    train(folder)


def supervise(folder: Path, replacements: int = 1000) -> None:
    os.environ.update(WORLD_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")

    def new_spare() -> tuple[multiprocessing.Process, multiprocessing.connection.Connection]:
        theirs, ours = multiprocessing.Pipe(duplex=False)
        process = multiprocessing.get_context("fork").Process(
            target=be_a_spare, args=(theirs, folder)
        )
        process.start()
        return process, ours

    spare, running, vacant = new_spare(), {}, list(range(RANKS))
    try:
        while vacant or running:
            while vacant:
                spare[1].send(rank := vacant.pop())
                running[spare[0]], spare = rank, new_spare()
            # Starting the spare may have reaped a rank, which would then never end this wait.
            if all(each.is_alive() for each in running):
                # A loader's worker keeps its parent's sentinel open, so that cannot be waited for.
                os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
            if not spare[0].is_alive():
                spare = new_spare()
            for process in [each for each in running if not each.is_alive()]:
                rank, replacements = running.pop(process), replacements - 1
                if process.exitcode > 0 or replacements < 0:
                    sys.exit(f"rank {rank} has failed")
                if process.exitcode < 0:
                    vacant.append(rank)
    finally:
        for process in (spare[0], *running):
            process.kill()


if __name__ == "__main__":
    (train if "RANK" in os.environ else supervise)(Path(sys.argv[1]))
