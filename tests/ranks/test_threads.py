"""The threads that a call starts for good are placed as its caller is."""

import os

import gpu
import pytest
import torch.distributed as dist
from checks import check_sum, footprint

import rankgroups as rg


def threads():
    return set(map(int, os.listdir("/proc/self/task")))


def inherits_from_the_caller(device, engine):
    """A thread inherits its niceness as it does its cores, and that needs no second core."""
    rg.init_dist([], device=device)
    footprint()
    before, niceness = threads(), os.nice(3)
    groups = rg.init_dist([(0, 1)], device=device, engine=engine)
    footprint()
    started = threads() - before
    assert {os.getpriority(os.PRIO_PROCESS, thread) for thread in started} == {niceness}
    check_sum(groups[0, 1].device_group, [0, 1], device)
    dist.destroy_process_group()


@pytest.mark.parametrize("debug", ["OFF", "DETAIL"])
def test_gloos_threads_are_placed_as_the_caller_is_now(job, engine, debug):
    def main(rank):
        dist.set_debug_level(getattr(dist.DebugLevel, debug))
        inherits_from_the_caller("cpu", engine)

    job.run(2, main)


def test_nccls_threads_are_placed_as_the_caller_is_now(gpu_job):
    gpu_job.run(2, lambda rank: inherits_from_the_caller(gpu.device(), "native"))
