"""Times what a kill costs examples/recovering.py, and prints JSON.

One job has the example's supervisor. The other has a routed torchrun, which starts all ranks again.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from strike_ranks import RANKS, SUPERVISED, running

KILLS = 8
# torchrun ends the survivors, so they have no use for the decorator.
UNDER_TORCHRUN = [
    *("-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--max-restarts=1000"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
    *("--no-python", sys.executable, "-c"),
    "import pathlib, sys, recovering; recovering.train.__wrapped__(pathlib.Path(sys.argv[1]))",
]


def main() -> None:
    seconds: dict[str, list[float]] = {"restartable": [], "torchrun": []}
    for own, command in zip(seconds.values(), (SUPERVISED, UNDER_TORCHRUN), strict=True):
        with running(command, 100_000, 60) as job:
            job.await_recovery({})
            for number in range(KILLS):
                for _ in range(5):
                    job.await_line(": loss")
                struck, began = {number % RANKS: job.pids[number % RANKS]}, time.monotonic()
                os.kill(*struck.values(), signal.SIGKILL)
                job.await_recovery(struck)
                own.append(round(time.monotonic() - began, 3))
    print(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main()
