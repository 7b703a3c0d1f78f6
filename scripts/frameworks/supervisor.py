"""What check_recovery.py adds to each job: four forked ranks, their faults, and new processes."""

import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import rankgroups as rg

RANKS, STEPS, WATCH = 4, 5, 8
FOLDER = Path(os.environ["CHECK_FOLDER"])
IS_DISTURBED = "CHECK_DISTURBED" in os.environ
#: By rank and step.
FAULTS = {(1, 2): signal.SIGKILL, (2, 3): signal.SIGSTOP, (0, 4): signal.SIGKILL}


def strike(step: int) -> None:
    """Each fault happens once."""
    how, done = FAULTS.get((dist.get_rank(), step)), FOLDER / f"struck{step}"
    if IS_DISTURBED and how and not done.exists():
        done.touch()
        os.kill(os.getpid(), how)


def save(step: int, state: object) -> None:
    if IS_DISTURBED:
        rg.confirm()
    torch.save(state, new := FOLDER / f"new{dist.get_rank()}")
    new.rename(FOLDER / f"saved{dist.get_rank()}.{step}")


def load() -> tuple[int, Any]:
    """The last step that all ranks have saved, and this rank's state after it."""
    name = f"saved{dist.get_rank()}"
    step = torch.tensor(max((int(p.suffix[1:]) for p in FOLDER.glob(f"{name}.*")), default=0))
    dist.all_reduce(step, dist.ReduceOp.MIN)
    return int(step), torch.load(FOLDER / f"{name}.{step}") if step else None


def _be_rank(rank: int, function: Callable[[], object]) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    starts = 0

    def counted() -> object:
        nonlocal starts
        starts += 1
        return function()

    # The undisturbed run is on stock torch.
    results = (rg.restartable(attempts=4, watch=WATCH)(counted) if IS_DISTURBED else counted)()
    (FOLDER / f"{rank}.json").write_text(json.dumps({"results": results, "starts": starts}))


def _fork(rank: int, function: Callable[[], object]) -> int:
    if pid := os.fork():
        return pid
    try:
        _be_rank(rank, function)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def supervise(function: Callable[[], object]) -> None:
    """If a rank fails, the others end with check.py's namespaces."""
    rg.load_native()
    ranks = {_fork(rank, function): rank for rank in range(RANKS)}
    while ranks:
        pid, status = os.waitpid(-1, os.WUNTRACED)
        if os.WIFSTOPPED(status):
            # Only the watch can tell the survivors before then.
            time.sleep(2 * WATCH)
            os.kill(pid, signal.SIGKILL)
        elif pid in ranks:
            rank, code = ranks.pop(pid), os.waitstatus_to_exitcode(status)
            if code == -signal.SIGKILL:
                ranks[_fork(rank, function)] = rank
            elif code:
                sys.exit(f"rank {rank} ended with status {code}")
