"""Times a suspend and resume beside destroying and re-creating the groups, and prints JSON.

The clock runs from a common start, with all groups in use, until each has summed again.
"""

import argparse
import json
import os
import time
from collections.abc import Callable

os.environ.update(RES_OPTIONS="attempts:0", GLOO_SOCKET_IFNAME="lo")

import torch
import torch.distributed as dist

import rankgroups as rg
from rankgroups._tools import launch
from rankgroups._tools.sums import check_sum

TUNED = {"TORCH_GLOO_LAZY_INIT": "1", "GLOO_ENABLE_STORE_V2_API": "1"}
CONTENDERS = ("init_dist", "routed", "stock", "tuned")


def torchs_groups(side: int, store: dist.Store, rank: int) -> list[dist.ProcessGroup]:
    dist.init_process_group("gloo", store=store, rank=rank, world_size=side**3)
    grid = torch.arange(side**3).view(side, side, side)
    tuples = [row for axis in range(3) for row in grid.movedim(axis, -1).reshape(-1, side).tolist()]
    made = [dist.new_group(ranks) for ranks in tuples for _ in range(2)]
    return [group for group in made if isinstance(group, dist.ProcessGroup)]


def trial(contender: str, side: int) -> Callable[[int], tuple[float, float]]:
    def main(rank: int) -> tuple[float, float]:
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))

        def gather(name: str) -> None:
            if store.add(name, 1) == side**3:
                store.set(f"{name} all", "")
            store.wait([f"{name} all"])

        def use() -> None:
            for group in groups:
                check_sum(group, dist.get_process_group_ranks(group), torch.device("cpu"))
            dist.barrier()

        os.environ.update(TUNED if contender == "tuned" else {})
        if contender == "routed":
            rg.install()
        if contender == "init_dist":
            mesh = rg.init_dist(rg.Mesh(dp=side, pp=side, tp=side), device="cpu")
            groups = [handle for each in mesh for handle in (each.device_group, each.cpu_group)]
        else:
            groups = torchs_groups(side, dist.PrefixStore("first", store), rank)
        use()
        gather("start")
        start = time.monotonic()
        if contender in ("stock", "tuned"):
            groups.clear()
            dist.destroy_process_group()
            groups += torchs_groups(side, dist.PrefixStore("second", store), rank)
        else:
            rg.suspend()
            rg.resume()
        use()
        end = time.monotonic()
        gather("end")
        return start, end

    return main


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=4, help="of the cube of ranks")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for name in ("init_dist", "install", "suspend"):
        getattr(rg, name)
    rg.load_native()
    seconds: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    for number in range(options.rounds):
        for name in CONTENDERS[number % 4 :] + CONTENDERS[: number % 4]:
            with launch.local_store() as port:
                found = launch.run_ranks(options.side**3, trial(name, options.side), port, 120)
            starts, ends = zip(*found, strict=True)
            seconds[name].append(round(max(ends) - min(starts), 3))
    print(json.dumps({"ranks": options.side**3, "seconds": seconds}))


if __name__ == "__main__":
    main()
