"""Measures the CPU time of single calls, routed and on stock torch, and prints JSON."""

import itertools
import json
import os
import statistics
import time
from collections import Counter

os.environ.update(RES_OPTIONS="attempts:0", GLOO_SOCKET_IFNAME="lo")

import torch
import torch.distributed as dist

import rankgroups as rg
from rankgroups._tools.bench import runners, startup, trial
from rankgroups._tools.sums import check_sum

#: By the side of a cube of ranks, how many start-ups to take the median of.
START_UPS = {2: 15, 4: 3}
OTHERS_GROUPS, ROUNDS, CALLS = (4, 32), 41, 1000


def as_non_member(gate: trial.Gate) -> dict[int, dict[str, list[float]]]:
    """Rank 0 asks for groups of other ranks, routed and not by turns, while those wait."""
    rg.install()
    dist.init_process_group("gloo")
    found = {size: {"routed": [], "stock": []} for size in OTHERS_GROUPS}
    # The others' threads wake a hundred times a second, and would disturb this one.
    if dist.get_rank() != 0:
        dist.destroy_process_group()
        found = {}
    for _, (size, seconds) in itertools.product(range(ROUNDS), found.items()):
        ranks = list(range(size, 2 * size))
        for own, switch in zip(seconds.values(), (rg.install, rg.uninstall), strict=True):
            switch()
            start = time.thread_time()
            for _ in range(CALLS):
                dist.new_group(ranks)
            own.append(round((time.thread_time() - start) / CALLS, 8))
    gate()
    return found


def start_up(side: int, is_routed: bool) -> runners.Work:
    """Does what the contenders `routed` and `stock` of `rankgroups bench` do."""
    grid = torch.arange(side**3).view(side, side, side)
    lines = [line for axis in range(3) for line in grid.movedim(axis, -1).flatten(0, 1).tolist()]

    def main(gate: trial.Gate) -> dict[str, float]:
        spent, groups = Counter[str](), []
        gate()
        last = time.process_time()

        def lap(part: str) -> None:
            nonlocal last
            before, last = last, time.process_time()
            spent[part] += last - before

        if is_routed:
            rg.install()
            lap("install")
        dist.init_process_group("gloo")
        lap("world")
        rank = dist.get_rank()
        for ranks in sorted(lines):
            made = dist.new_group(ranks), dist.new_group(ranks, backend="gloo")
            groups += [(ranks, group) for group in made if rank in ranks]
            lap("member" if rank in ranks else "non-member")
        for ranks, group in sorted(groups, key=lambda each: each[0][0] - each[0][1]):
            check_sum(group, ranks, torch.device("cpu"))
        dist.barrier()
        lap("first use")
        gate()
        return spent

    return main


def main() -> None:
    startup.import_everything()
    runner, parts = runners.LocalRunner(120, 0), {}
    for side, rounds in START_UPS.items():
        samples: dict[str, list[dict[str, float]]] = {"routed": [], "stock": []}
        for _ in range(rounds):
            for name, own in samples.items():
                own += runner.run(side**3, start_up(side, name == "routed"), 2)
        parts[side**3] = {
            name: {part: round(statistics.median(each[part] for each in own), 6) for part in own[0]}
            for name, own in samples.items()
        }
    non_member = runner.run(64, as_non_member, 1)[0]
    print(json.dumps({"non_member": non_member, "start_up": parts}))


if __name__ == "__main__":
    main()
