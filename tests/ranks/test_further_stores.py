"""The stores that some ranks of a large job serve, here one for every two ranks."""

import os
import signal

import harness
import pytest
import torch.distributed as dist
from checks import all_are, baseline, check_groups, check_sum, footprint, logged, raised

import rankgroups as rg
from rankgroups import _core
from rankgroups._calls import world

SMALL = {"RANKGROUPS_RANKS_PER_STORE": "2"}


def servers():
    return [rank for rank, _, _ in world.current().session.servers()]


def ring(rank, size, new_group):
    for first in range(size):
        ranks = sorted([first, (first + 1) % size])
        if isinstance(group := new_group(ranks), dist.ProcessGroup):
            check_sum(group, ranks)


@pytest.mark.parametrize(("setting", "expected"), [("2", [1, 3]), ("3", [2]), ("0", []), ("", [])])
@pytest.mark.parametrize("carried", [64, 1])
def test_one_rank_in_so_many_serves_until_the_world_ends(job, setting, expected, carried):
    def main(rank):
        _core.PREFETCH_LIMIT = carried
        before = baseline()
        with rg.init_dist(rg.Mesh(sp=2, tp=2)) as groups:
            assert servers() == expected
            check_groups(groups)
            ring(rank, 4, rg.new_group)
            dist.barrier()
        assert footprint() == before

    job.run(4, main, RANKGROUPS_RANKS_PER_STORE=setting)


@pytest.mark.parametrize("connect", ["eager", "on_demand"])
def test_later_groups_leave_the_jobs_store_alone(job, connect):
    def main(rank):
        _core.PREFETCH_LIMIT = 1
        rg.install()
        dist.init_process_group("gloo")
        dist.barrier()
        keys = harness.side_store().num_keys()
        for _ in range(3):
            ring(rank, 6, dist.new_group)
        # Rank 3 is no neighbour of rank 0, so its address is read late.
        everyone, token = dist.new_group(), [rank]
        dist.all_gather_object(tokens := [None] * 6, token, group=everyone)
        dist.gather_object(token, tokens if rank == 0 else None, group=everyone)
        assert (harness.side_store().num_keys(), tokens) == (keys, [[r] for r in range(6)])
        dist.barrier()

    job.run(6, main, RANKGROUPS_CONNECT=connect, **SMALL)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("connected", [False, True])
def test_a_lost_server_is_named_and_the_others_go_on(job, fate, connected):
    def main(rank):
        lines, side = logged(), harness.side_store()
        rg.init_dist([], startup_timeout=60)
        assert servers() == [1]
        if connected:
            rg.new_group([0, 2])
        dist.barrier()
        side.set(f"ready {rank}", "")
        side.wait(["struck"])
        check_sum(rg.new_group([0, 2], timeout=12), (0, 2))
        assert any("further store" in line and "served by rank 1 on" in line for line in lines)
        return raised(rg.new_group, [0, 1, 2], timeout=6)

    ranks = [job.start(main, rank, 3, **SMALL) for rank in range(3)]
    job.store.wait([f"ready {rank}" for rank in range(3)])
    ranks[1].signal(fate)
    job.store.set("struck", "")
    errors = harness.results(ranks[::2])
    all_are(errors, rg.StartupTimeout, "rank 1: never arrived", "served by rank 1 on")


def test_an_absent_or_dissenting_member_is_named_as_ever(job):
    def main(rank):
        rg.init_dist([])
        absent = raised(rg.new_group, [0, 2, 3], timeout=3) if rank in (0, 3) else None
        dist.barrier()
        differing = raised(rg.new_group, range(4), group_desc="a" if rank else "b")
        check_sum(rg.new_group(range(4)), range(4))
        if rank in (0, 2, 3):
            check_sum(rg.new_group([0, 2, 3]), (0, 2, 3))
        dist.barrier()
        return absent, differing

    absent, differing = zip(*job.run(4, main, **SMALL), strict=True)
    all_are(absent[::3], rg.StartupTimeout, "rank 2: never arrived")
    all_are(differing, rg.PlanMismatch, "disagree")


def test_a_bad_size_is_refused_and_the_peers_are_told(job):
    def main(rank):
        os.environ["RANKGROUPS_RANKS_PER_STORE"] = "-1" if rank else "1"
        return raised(rg.init_dist, [])

    for error in job.run(2, main):
        assert "RANKGROUPS_RANKS_PER_STORE is '-1'" in str(error)
