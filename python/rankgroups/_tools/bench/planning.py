"""One rank's plan in a huge world, against torch's loop over every tuple on the fake backend."""

import importlib
import resource
import statistics
import time
from typing import Any

import torch.distributed as dist

from rankgroups import _core
from rankgroups._layout.layout import Layout, Mesh, core_of
from rankgroups._layout.planning import plan
from rankgroups._tools import launch


def measure(mesh: Mesh, rounds: int, timeout: float) -> dict[str, Any]:
    world_size = Layout(mesh).smallest_world
    rank = world_size // 2

    def ours() -> tuple[float, int]:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        start = time.perf_counter()
        plan(Mesh(None, **mesh.axes), rank, world_size)
        seconds = time.perf_counter() - start
        return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024

    def torchs() -> float:
        fake = importlib.import_module("torch.testing._internal.distributed.fake_pg")
        groups = _core.Plan(core_of(Layout(mesh)), None, True, _core.Occurrences()).groups()
        tuples = [list(group.ranks) for group in groups]
        dist.init_process_group("fake", rank=rank, world_size=world_size, store=fake.FakeStore())
        start = time.perf_counter()
        for ranks in tuples:
            dist.new_group(ranks)
        return time.perf_counter() - start

    runs = [
        (*launch.run_forked(ours, timeout), launch.run_forked(torchs, timeout))
        for _ in range(rounds)
    ]
    return {
        "mesh": mesh.axes,
        "world_size": world_size,
        "seconds": statistics.median(seconds for seconds, _, _ in runs),
        "memory_bytes": max(memory for _, memory, _ in runs),
        "torch_seconds": statistics.median(theirs for _, _, theirs in runs),
        "ratio": statistics.median(theirs / seconds for seconds, _, theirs in runs),
    }
