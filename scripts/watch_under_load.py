"""Watches a healthy job on overloaded cores, and fails if any rank is taken for dead."""

import argparse
import ctypes
import multiprocessing
import os
import random
import time

import torch
import torch.distributed as dist

import rankgroups as rg
from rankgroups._tools import launch


def burn() -> None:
    while True:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--timeout", type=float, default=2, help="the watch's, in seconds")
    parser.add_argument("--burners", type=int, default=4 * (os.cpu_count() or 1))
    options = parser.parse_args()
    os.environ["RES_OPTIONS"] = "attempts:0"
    rg.load_native()

    def work(rank: int) -> tuple[int, float]:
        rg.init_dist([], device="cpu")
        end, steps, loads = time.monotonic() + 60 * options.minutes, 0, []
        with rg.watch(timeout=options.timeout):
            while True:
                # It holds the GIL meanwhile, sometimes for longer than the watch's timeout.
                ctypes.PyDLL(None).usleep(int(random.Random(f"{rank} {steps}").random() ** 8 * 5e6))
                dist.all_reduce(late := torch.tensor(float(time.monotonic() > end)))
                rg.confirm()
                steps, loads = steps + 1, [*loads, os.getloadavg()[0]]
                if late:
                    return steps, sum(loads) / steps

    for _ in range(options.burners):
        multiprocessing.Process(target=burn, daemon=True).start()
    with launch.local_store() as port:
        steps, load = launch.run_ranks(4, work, port, 60 * options.minutes + 300)[0]
    print(
        f"no false death in {steps} steps, at a mean load of {load:.1f} on {os.cpu_count()} cores"
    )


if __name__ == "__main__":
    main()
