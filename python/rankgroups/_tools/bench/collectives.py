"""All-reduce speed after start-up, on our groups and on stock ones in the same processes."""

import functools
import random
import statistics
import time
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.distributed as dist

from rankgroups._api.startup import init_dist
from rankgroups._layout.layout import Layout
from rankgroups._tools.bench.runners import Runner
from rankgroups._tools.bench.startup import spread
from rankgroups._tools.bench.trial import Gate

SIZES = (4, 1 << 10, 1 << 16, 1 << 20, 1 << 24, 1 << 26)
AT_ONCE = (1, 3)
# Where the scheduler has put a group's threads stays with it, so ranks are started afresh.
_ROUNDS_PER_TURN = 10
VARIANTS: dict[str, dict[str, Any]] = {
    "shared device": {"connect": "eager"},
    "own device": {"connect": "eager", "share_device": False},
    "on demand": {"connect": "on_demand"},
}


def measure(
    runner: Runner, world_size: int, rounds: int, sizes: Sequence[int]
) -> list[dict[str, Any]]:
    """Per size and number of groups, each variant's time over that of stock groups."""
    cases = [(size, at_once) for size in sizes for at_once in AT_ONCE]
    numbers = range(rounds)
    trials = [
        runner.run(
            world_size, functools.partial(_rank, cases, numbers[first:][:_ROUNDS_PER_TURN]), 0
        )
        for first in numbers[::_ROUNDS_PER_TURN]
    ]
    results = []
    for index, (size, at_once) in enumerate(cases):
        times = {
            name: [
                max(each)
                for ranks in trials
                for each in zip(*(rank[index][name] for rank in ranks), strict=True)
            ]
            for name in trials[0][0][index]
        }
        stock = times.pop("stock")
        ratios = {
            name: spread([a / b for a, b in zip(own, stock, strict=True)])
            for name, own in times.items()
        }
        results.append(
            {
                "bytes": size,
                "groups": at_once,
                "stock_seconds": statistics.median(stock),
                "ratio": ratios,
            }
        )
    return results


def _rank(cases: list[tuple[int, int]], rounds: range, _gate: Gate) -> list[dict[str, list[float]]]:
    init_dist([], device="cpu", engine="native")
    everyone = range(dist.get_world_size())
    layout = Layout({f"group-{n}": everyone for n in range(max(AT_ONCE))})
    # A second set of stock groups shows how far equal things differ on this machine.
    groups: dict[str, list[Any]] = {
        name: [dist.new_group() for _ in range(max(AT_ONCE))] for name in ("stock", "stock again")
    }
    for name, options in VARIANTS.items():
        groups[name] = [g.device_group for g in init_dist(layout, mixed=True, **options)]

    results = []
    for size, at_once in cases:
        tensors = [torch.zeros(size // 4) for _ in range(at_once)]
        repeats = max(1, min(20, (1 << 22) // size))
        times: dict[str, list[float]] = {name: [] for name in groups}
        # Round -1 connects, and grows the sockets' buffers.
        for number in (-1, *rounds):
            for name in random.Random(number).sample(list(groups), len(groups)):
                dist.barrier()
                start = time.monotonic()
                for _ in range(repeats):
                    pairs = zip(tensors, groups[name], strict=False)
                    for work in [dist.all_reduce(t, group=g, async_op=True) for t, g in pairs]:
                        cast(Any, work).wait()
                times[name] += [(time.monotonic() - start) / repeats] * (number >= 0)
        results.append(times)
    dist.barrier()
    return results
