"""A small restartable program for the launchers' tests: python stalling.py FOLDER RANK:STEP...

Each of those ranks stalls once in that step, and leaves its pid in the file RANK:STEP.
"""

import os
import socket
import sys
import time
from pathlib import Path

STEPS = 4


def undisturbed() -> int:
    """The result on four ranks."""
    state = 1
    for step in range(1, STEPS + 1):
        state = sum(state * (rank + 1) + step for rank in range(4))
    return state


def main(folder: Path, stalls: list[str]) -> None:
    import torch
    import torch.distributed as dist

    import rankgroups as rg

    rank, firsts = int(os.environ["RANK"]), []

    def write(name: str, value: object) -> None:
        (new := folder / f"new{rank}").write_text(str(value))
        new.rename(folder / name)

    @rg.restartable
    def run() -> int:
        dist.init_process_group("gloo")
        last = max((int(path.stem) for path in folder.glob("*.saved")), default=0)
        state = int((folder / f"{last}.saved").read_text()) if last else 1
        firsts.append(last + 1)
        for step in range(last + 1, STEPS + 1):
            dist.barrier()
            if (name := f"{rank}:{step}") in stalls and not (folder / name).exists():
                write(name, os.getpid())
                time.sleep(600)
            dist.all_reduce(total := torch.tensor(state * (rank + 1) + step))
            rg.confirm()
            state = int(total)
            if rank == 0:
                write(f"{step}.saved", state)
        dist.destroy_process_group()
        return state

    write(f"{rank}.result", f"{run()} {firsts[0]} {socket.gethostname()}")


def outcomes(folder: Path) -> tuple[list[int], list[int], list[str]]:
    """By rank: the result, the step at which its last process came in, and that process's host."""
    rows = [(folder / f"{rank}.result").read_text().split() for rank in range(4)]
    results, firsts, hosts = zip(*rows, strict=True)
    return list(map(int, results)), list(map(int, firsts)), list(hosts)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
