"""A gloo group starts with one worker, and gets torch's second as it comes into use."""

import os
import threading

import pytest
import torch
import torch.distributed as dist
from checks import footprint
from torch._C._distributed_c10d import ScatterOptions

import rankgroups as rg


def threads():
    return len(os.listdir("/proc/self/task"))


def one():
    return torch.ones(2)


def two():
    return [one(), one()]


def at_root(group):
    return [two()] if group.rank() == 0 else []


COLLECTIVES = {
    "allgather": lambda g: g.allgather([two()], [one()]),
    "allgather_coalesced": lambda g: g.allgather_coalesced([[one()], [one()]], [one()]),
    "allgather_into_tensor": lambda g: g._allgather_base(torch.ones(4), one()),
    "allreduce": lambda g: g.allreduce([one()]),
    "allreduce_coalesced": lambda g: g.allreduce_coalesced(two()),
    "allreduce_sparse": lambda g: g.allreduce([one().to_sparse()]),
    "alltoall_single": lambda g: dist.all_to_all_single(one(), one(), group=g, async_op=True),
    "barrier": lambda g: g.barrier(),
    "broadcast": lambda g: g.broadcast([one()]),
    "gather": lambda g: dist.gather(one(), (at_root(g) or [None])[0], 0, g, async_op=True),
    "reduce": lambda g: g.reduce([one()]),
    "scatter": lambda g: g.scatter([one()], at_root(g), ScatterOptions()),
}


@pytest.mark.parametrize("connect", ["eager", "on_demand"])
def test_every_collective_gets_a_second_worker_when_the_first_is_busy(job, connect):
    def main(rank):
        groups = rg.init_dist(rg.Layout(dict.fromkeys(COLLECTIVES, (0, 1))), connect=connect)
        hired, (before, _) = {}, footprint()
        for name, collective in COLLECTIVES.items():
            group = groups[name].device_group
            for _ in range(3):
                collective(group).wait()
            in_turn = threads() - before
            # Rank 1 holds back, so that rank 0's three are all under way at once.
            if rank == 1:
                dist.barrier()
            works = [group.allreduce([one()]), collective(group), collective(group)]
            if rank == 0:
                hired[name] = in_turn, threads() - before
                dist.barrier()
            for work in works:
                work.wait()
            before = threads()
        return hired

    assert job.run(2, main)[0] == dict.fromkeys(COLLECTIVES, (0, 1))


def test_a_group_in_steady_use_has_as_many_workers_as_torchs(job):
    def main(rank):
        group = rg.init_dist([(0, 1)])[(0, 1)]
        before, _ = footprint()
        for _ in range(30):
            group.all_reduce(one())
        return threads() - before

    assert job.run(2, main) == [1, 1]


def test_a_futures_callback_may_wait_for_a_further_collective(job):
    def main(rank):
        group = rg.init_dist([(0, 1)])[(0, 1)].device_group
        caller, first, second = threading.get_ident(), one(), one()

        def further(_):
            group.allreduce([second]).wait()
            return threading.get_ident() != caller

        # Rank 1 holds back, so that rank 0's callback runs on the worker.
        if rank == 1:
            dist.barrier()
        chained = group.allreduce([first]).get_future().then(further)
        if rank == 0:
            dist.barrier()
        return chained.wait(), first.tolist(), second.tolist()

    assert job.run(2, main)[0] == (True, [2, 2], [2, 2])
