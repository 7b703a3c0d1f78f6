"""Starts up over and over, on random layouts with random delays, and checks that nothing is wrong
and nothing grows.
"""

import argparse
import gc
import os
import random
import sys
import time

import torch
import torch.distributed as dist

import rankgroups as rg
from rankgroups._tools import launch
from rankgroups._tools.sums import check_sum

CPU = torch.device("cpu")


def start_up(seed: int, rank: int, world_size: int) -> None:
    shared, own = random.Random(seed), random.Random(f"{seed} {rank}")
    sizes = [shared.randint(1, world_size) for _ in range(shared.randint(0, 4))]
    layout = [shared.sample(range(world_size), size) for size in sizes]
    connect = shared.choice(["eager", "on_demand"])
    late_group = shared.sample(range(world_size), 2)
    # Now and then a rank is late enough for its peers to take the slow path.
    time.sleep(1.1 if own.random() < 0.002 else own.random() * 0.02)
    with rg.init_dist(layout, connect=connect, mixed=shared.random() < 0.3, timeout=60) as groups:
        for group in groups:
            check_sum(group.device_group, group.group_members, CPU)
            check_sum(group.cpu_group, group.group_members, CPU)
        if rank in late_group:
            check_sum(rg.new_group(late_group), late_group, CPU)
        check_sum(None, range(world_size), CPU)
        time.sleep(own.random() * 0.005)


def footprint() -> dict[str, int]:
    gc.collect()
    time.sleep(0.2)
    return {kind: len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")}


def soak(rank: int, options: argparse.Namespace, port: int) -> tuple[object, object]:
    store, before = dist.TCPStore("127.0.0.1", port), None
    for number in range(options.count):
        start_up(options.seed + number, rank, options.ranks)
        before = before or footprint()
        if (keys := store.num_keys()) > 8 * options.ranks + 30:
            raise RuntimeError(f"{keys} keys are more than two jobs can account for")
        if rank == 0 and (number + 1) % 100 == 0:
            print(f"{number + 1} start-ups, {keys} keys in the store", flush=True)
    return before, footprint()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--ranks", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rg.load_native()
    with launch.local_store() as port:
        deadline = 60 + 3 * options.count
        results = launch.run_ranks(options.ranks, lambda r: soak(r, options, port), port, deadline)
    for rank, (before, after) in enumerate(results):
        if before != after:
            sys.exit(f"rank {rank} grew from {before} to {after}")
    print(f"{options.count} start-ups: no hang, no wrong sum, no leaked key, thread or descriptor")


if __name__ == "__main__":
    main()
