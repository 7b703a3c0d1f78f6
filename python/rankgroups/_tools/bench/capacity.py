"""Spreads simulated ranks over processes, within this machine's limits."""

import os
import resource
from dataclasses import dataclass
from pathlib import Path

from rankgroups.errors import LayoutError

# What a process needs besides connections to stores: its own files, and the leader's probes.
_SPARE_DESCRIPTORS = 512
# Both ends, in the kernel and outside it.
_BYTES_PER_CONNECTION = 16 << 10
_BYTES_PER_SERVER = 10 << 20
_LEAST_RANKS_PER_PROCESS = 256


@dataclass(frozen=True)
class Capacity:
    processes: int
    #: How many ranks can open a second connection to the job's store.
    second_connections: int


def find(world_size: int, further_stores: int, groups: int) -> Capacity:
    """Raises ``LayoutError`` if so many ranks do not fit."""
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    # Two to the job's store, one to the store of each group and of the world, and one to that of
    # each block with a neighbour in it.
    per_rank = 2 + min(further_stores, groups + 1 + 2 * further_stores.bit_length())
    most_per_process = max((descriptors - _SPARE_DESCRIPTORS) // per_rank, 1)
    busy = min(len(os.sched_getaffinity(0)), world_size // _LEAST_RANKS_PER_PROCESS)
    processes = max(-(-world_size // most_per_process), busy)

    needed = world_size + processes + _SPARE_DESCRIPTORS
    if needed > descriptors:
        raise LayoutError(
            f"{world_size} simulated ranks need {needed} descriptors in the store's process, and "
            f"the hard limit is {descriptors}; raise it with `ulimit -Hn`, or use a smaller mesh"
        )
    if needed > high - low:
        raise LayoutError(
            f"{world_size} simulated ranks need {needed} local ports, and there are {high - low}; "
            "widen net.ipv4.ip_local_port_range, or use a smaller mesh"
        )
    memory = world_size * per_rank * _BYTES_PER_CONNECTION + further_stores * _BYTES_PER_SERVER
    if memory > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise LayoutError(
            f"{world_size} simulated ranks and {further_stores} further stores need about "
            f"{memory / 1e9:.0f} GB, which this machine lacks; raise --ranks-per-store, or use a "
            "smaller mesh"
        )
    spare = min(descriptors, high - low) - _SPARE_DESCRIPTORS - world_size
    return Capacity(processes, min(spare, world_size))
