"""Times `confirm` beside a gloo all-reduce of one number, and prints JSON."""

import json
import os
import statistics
import time

os.environ.update(RES_OPTIONS="attempts:0", GLOO_SOCKET_IFNAME="lo")

import torch
import torch.distributed as dist

import rankgroups as rg
from rankgroups._tools import launch

RANKS, GROUPS, ROUNDS, CALLS = 4, 20, 9, 200


def trial(rank: int) -> dict[str, float]:
    rg.install()
    dist.init_process_group("gloo")
    for _ in range(GROUPS):
        dist.new_group()
    number = torch.zeros(1)
    calls = {"confirm": rg.confirm, "all_reduce": lambda: dist.all_reduce(number)}
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    with rg.watch():
        for _ in range(ROUNDS):
            for name, call in calls.items():
                start = time.monotonic()
                for _ in range(CALLS):
                    call()
                seconds[name].append((time.monotonic() - start) / CALLS)
    return {name: round(1e6 * statistics.median(own)) for name, own in seconds.items()}


if __name__ == "__main__":
    rg.load_native()
    with launch.local_store() as port:
        found = launch.run_ranks(RANKS, trial, port, 120)[0]
    print(json.dumps({"ranks": RANKS, "microseconds": found}))
