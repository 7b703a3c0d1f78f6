"""new_group by members alone."""

import os
import threading
import time
from datetime import timedelta

import harness
import pytest
import torch
import torch.distributed as dist
from checks import all_are, check_sum, footprint, meet, raised

import rankgroups as rg
from rankgroups import _core


@pytest.fixture(params=["init_dist", "stock"])
def init(request):
    def stock(seconds=300):
        dist.init_process_group("gloo", timeout=timedelta(seconds=seconds))

    def ours(seconds=300):
        rg.init_dist([], startup_timeout=seconds)

    return stock if request.param == "stock" else ours


def test_two_groups_made_at_once_get_the_right_peers(job, init):
    def main(rank):
        init()
        time.sleep(0.5 * (rank % 2))
        ranks = [0, 3] if rank in (0, 3) else [1, 2]
        check_sum(rg.new_group(ranks), ranks)
        dist.barrier()

    job.run(4, main)


@pytest.mark.parametrize("outsiders_call", [False, True])
def test_a_non_member_changes_no_name(job, init, outsiders_call):
    def main(rank):
        init()
        if rank != 1 or outsiders_call:
            pair = rg.new_group([2, 0], use_local_synchronization=outsiders_call)
            assert (pair == dist.GroupMember.NON_GROUP_MEMBER) == (rank == 1)
        everyone, again = rg.new_group([0, 1, 2]), rg.new_group()
        assert [g.group_name for g in (everyone, again)] == [
            rg.group_name(range(3), n) for n in (0, 1)
        ]
        check_sum(everyone, range(3))
        check_sum(again, range(3))

    job.run(3, main)


def test_groups_made_in_opposite_orders_are_caught_by_their_labels(job, init):
    def main(rank):
        init()
        error = raised(rg.new_group, [0, 1], group_desc=["tp", "sp"][rank])
        group = rg.new_group([0, 1], group_desc="tp")
        assert (group.group_name, group.group_desc) == (rg.group_name((0, 1), 0), "tp")
        check_sum(group, (0, 1))
        return error

    all_are(job.run(2, main), rg.PlanMismatch, 'has group "tp" (0, 1)', 'has group "sp" (0, 1)')


def test_a_cycle_is_spelled_out_and_works_as_one_layout(job):
    def main(rank):
        rg.init_dist([])
        error = raised(rg.new_group, [rank, (rank + 1) % 3], timeout=2)
        for group in rg.init_dist([(0, 1), (1, 2), (0, 2)]):
            check_sum(group.device_group, group.group_members)
        return error

    errors = job.run(3, main)
    all_are(errors, rg.StartupTimeout, "group (0, 1)", "group (1, 2)", "group (0, 2)", "a cycle")
    assert [error.missing_ranks for error in errors] == [[1], [2], [0]]


def test_a_chain_of_waits_that_is_no_cycle_leads_to_its_end(job):
    def main(rank):
        rg.init_dist([])
        if rank < 2:
            return raised(rg.new_group, [rank, rank + 1], timeout=2 + rank)

    error = job.run(3, main)[0]
    all_are([error], rg.StartupTimeout, "group (1, 2) for rank 2", "Look at rank 2")
    assert "one order" not in str(error)


def test_sort_ranks(job):
    def main(rank):
        rg.init_dist([])
        assert rg.new_group([1, 0]).rank() == rank
        assert rg.new_group([1, 0], sort_ranks=False).rank() == 1 - rank
        return raised(rg.new_group, [1, 0], sort_ranks=rank == 0)

    all_are(job.run(2, main), rg.PlanMismatch, "group (0, 1)", "group (1, 0)")


@pytest.mark.parametrize("explicit", [False, True])
def test_an_absent_member_is_named_within_the_timeout(job, init, explicit):
    def main(rank):
        harness.gather_ranks()
        init() if explicit else init(2)
        # On stock torch, a rank that left now could fail another's init.
        meet("connected")
        if rank == 1:
            return raised(rg.new_group, [1, 2], timeout=timedelta(seconds=1) if explicit else None)

    error = job.run(3, main)[1]
    all_are([error], rg.StartupTimeout, "rank 2: never arrived")
    assert error.missing_ranks == [2]


def test_the_stores_host_is_named_once_it_has_left(job, init):
    def main(rank):
        init()
        harness.gather_ranks()
        if rank == 0:
            os._exit(0)
        harness.await_the_stores_end()
        return raised(rg.new_group, [1, 2])

    job.let_rank_0_serve()
    errors = harness.results([job.start(main, rank, 3) for rank in range(3)][1:])
    all_are(errors, rg.PeerFailed, f"store at 127.0.0.1:{job.env['MASTER_PORT']}", "rank 0")


@pytest.mark.parametrize(("connect", "count"), [("auto", 1000), ("on_demand", 50)])
def test_nothing_grows_as_groups_come_and_go(job, connect, count):
    def main(rank):
        _core.PREFETCH_LIMIT = 1
        rg.init_dist([], connect=connect)
        store, sizes = dist.distributed_c10d._get_default_store(), []
        for number in range(count):
            group = rg.new_group([0, 1])
            check_sum(group, (0, 1))
            dist.destroy_process_group(group)
            del group
            if number in (5, count - 1):
                dist.barrier()
                sizes.append((store.num_keys(), footprint()))
                dist.barrier()
        return sizes

    # As under torch, the address that a member has left for first uses stays in the store.
    left = 2 * (count - 6) * (connect == "on_demand")
    for (keys_before, before), (keys_after, after) in job.run(2, main, deadline=280):
        assert (keys_before + left, before) == (keys_after, after)


def test_validation_follows_torch(job):
    def main(rank):
        with pytest.raises(ValueError, match="not been initialized"):
            rg.new_group([0])
        rg.init_dist([])
        for ranks, text in [([0, 0], "appears twice"), ([0, 2], "rank 2 in"), ([-1], "negative")]:
            with pytest.raises(ValueError, match=text):
                rg.new_group(ranks)
        with pytest.raises(TypeError, match=r"0\.5"):
            rg.new_group([0.5])
        assert "does not build 'mpi'" in str(raised(rg.new_group, backend="mpi"))
        own = rg.new_group(torch.tensor([rank]))
        assert (own.size(), own.group_name) == (1, rg.group_name([rank], 0))
        check_sum(own, [rank])

    job.run(2, main)


def test_an_earlier_wait_is_not_taken_for_a_present_one(job):
    def main(rank):
        rg.init_dist([])
        if rank == 2:
            raised(rg.new_group, [1, 2], timeout=0.5)
        dist.barrier()
        if rank == 0:
            return raised(rg.new_group, [0, 2], timeout=0.5)

    all_are(job.run(3, main)[:1], rg.StartupTimeout, "rank 2: never arrived")


def test_a_check_in_does_not_hold_up_the_first_use_of_an_on_demand_group(job):
    def main(rank):
        _core.PREFETCH_LIMIT = 2
        rg.init_dist([], connect="on_demand")
        # Ranks 1 and 4 are not neighbours, and rank 1 sends while it waits for rank 4 to check in.
        if rank == 1:
            threading.Timer(0.3, dist.send, [torch.ones(1), 4]).start()
        if rank == 4:
            dist.recv(torch.zeros(1), 1)
        if rank in (1, 4):
            check_sum(rg.new_group([1, 4], timeout=20), (1, 4))
        dist.barrier()

    job.run(8, main)
