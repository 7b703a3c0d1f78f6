"""One rank's part in one contender's trial."""

import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

from rankgroups._tools.bench.contenders import Contender, Made, Task
from rankgroups._tools.sums import check_sum

#: Waits for every rank, and returns the common start on this rank's monotonic clock.
Gate = Callable[[], float]

#: How many times a trial passes its gate.
GATES = 6


@dataclass(frozen=True)
class Sample:
    seconds: float
    floor: float
    teardown: float
    #: Growth over the process before start-up.
    threads: int
    descriptors: int
    memory_bytes: int
    unshared_bytes: int
    phases: dict[str, float]


def _footprint() -> tuple[int, int, int, int]:
    """Threads, descriptors, resident anonymous memory, and pages that are this process's alone.

    The last also grows by each page that a forked rank copies from its parent on touching it.
    """
    rollup = Path("/proc/self/smaps_rollup").read_text()
    sizes = {name: int(kb) * 1024 for name, kb in re.findall(r"^(\w+): +(\d+) kB", rollup, re.M)}
    threads, descriptors = (len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd"))
    return threads, descriptors, sizes["Anonymous"], sizes["Private_Dirty"]


def _use(made: Made, task: Task) -> None:
    for group, device in made.groups:
        check_sum(group, dist.get_process_group_ranks(group), device)
    dist.barrier()


def run_trial(contender: Contender, task: Task, gate: Gate) -> Sample:
    """Each measurement has a gate before and after it, so no rank disturbs a slower one."""
    before = _footprint()
    start = gate()
    entered = time.monotonic()
    made = contender.build(task)
    built = time.monotonic()
    _use(made, task)
    used = time.monotonic()
    gate()
    threads, descriptors, memory, unshared = (
        a - b for a, b in zip(_footprint(), before, strict=True)
    )
    made.verify()

    restart = gate()
    _use(made, task)
    floor = time.monotonic() - restart
    gate()

    restart = gate()
    made.groups.clear()
    made.destroy()
    teardown = time.monotonic() - restart
    gate()
    phases = {"wake": entered - start, **(made.phases or {"build": built - entered})}
    phases["first use"] = used - built
    return Sample(used - start, floor, teardown, threads, descriptors, memory, unshared, phases)
