"""Routed calls that ranks make in different orders, or skip."""

from datetime import timedelta

import gpu
import pytest
import torch.distributed as dist
from checks import SPLITS_ON_CPU, all_are, check_sum, raised
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import init_device_mesh

import rankgroups as rg

CALLS = [("grads", [0, 1]), ("metrics", [0, 1]), ("other", [0, 2])]
LOCAL = {"use_local_synchronization": True}
REFUSAL = ("may mean different groups", "use_local_synchronization=True", "rankgroups.new_group")


def start(routed=True):
    if routed:
        rg.install()
    dist.init_process_group("gloo")


def start_on_gpus(routed=True):
    if routed:
        rg.install()
    dist.init_process_group("nccl", device_id=gpu.device())


def make_groups(rank, described):
    """Rank 1 goes through the calls backwards."""
    return {
        name: dist.new_group(ranks, group_desc=name if described else None)
        for name, ranks in (CALLS[::-1] if rank == 1 else CALLS)
        if rank != 2
    }


@pytest.mark.parametrize("described", [True, False])
def test_calls_in_crossed_order_are_refused(job, described):
    def main(rank):
        start()
        return raised(make_groups, rank, described) if rank < 2 else None

    all_are(job.run(3, main)[:2], rg.PlanMismatch, *REFUSAL)


@pytest.mark.parametrize("world", ["routed", "stock", "init_dist"])
def test_a_member_that_skips_a_call_is_refused_with_the_counts(job, world):
    def main(rank):
        rg.init_dist([]) if world == "init_dist" else start(world == "routed")
        rg.install()
        if rank == 1:
            dist.new_group([1])
        error = raised(dist.new_group)
        check_sum(dist.new_group(**LOCAL), range(3))
        check_sum(rg.new_group(), range(3))
        return error

    counts = [f"groups: {count + 1}; ordinary new_group calls: {count}." for count in (0, 1)]
    all_are(job.run(3, main), rg.PlanMismatch, *REFUSAL, "rank 0 on", "rank 1 on", *counts)


@pytest.mark.parametrize("odd", [0, 1])
@pytest.mark.parametrize("call", [lambda: dist.new_group(**LOCAL), lambda: rg.new_group()])
def test_an_ordinary_call_pairs_with_no_other_kind(job, call, odd):
    def main(rank):
        start()
        return raised(call if rank == odd else dist.new_group)

    all_are(job.run(2, main), rg.PlanMismatch, *REFUSAL, "makes a members-only call")


def test_all_members_must_agree_on_one_count(job):
    def main(rank):
        start()
        # Rank 0 has rank 1's count of ordinary calls, and rank 2's count of groups.
        if rank == 2:
            dist.new_group([2])
        c10d._world.group_count = 7 if rank == 1 else 2
        return raised(dist.new_group)

    all_are(job.run(3, main), rg.PlanMismatch, *REFUSAL, "rank 1 on", "rank 2 on")


@pytest.mark.parametrize("suspends", [False, True])
def test_lazy_groups_made_in_crossed_order_are_refused_at_first_use(gpu_job, suspends):
    def main(rank):
        start_on_gpus()
        groups = make_groups(rank, False)
        if rank < 2:
            if suspends:
                with rg.suspended([groups["grads"], groups["metrics"]]):
                    pass
            with pytest.raises(RuntimeError, match="may mean different groups"):
                check_sum(groups["metrics" if rank else "grads"], (0, 1), gpu.device())
        assert gpu.sizes() == []

    gpu_job.run(3, main, RANKGROUPS_LAZY="1")


def test_ranks_may_make_equally_many_calls_each_for_its_own_groups(job):
    def main(rank):
        start()
        for ranks in [[rank & 2, rank | 1]] * 2 + [[rank & 1, rank | 2], range(4)]:
            check_sum(dist.new_group(ranks), ranks)

    job.run(4, main)


def members_only_calls(rank, device="cpu"):
    for ranks in ([0, 2], [0, 1], [0, 1]):
        if rank in ranks:
            check_sum(dist.new_group(ranks, **LOCAL), ranks, device)
            check_sum(rg.new_group(ranks), ranks, device)


def test_a_mesh_and_a_split_work_after_members_only_calls(job):
    def main(rank):
        start()
        members_only_calls(rank)
        groups = init_device_mesh("cpu", (2, 2)).get_all_groups()
        if SPLITS_ON_CPU:
            groups += [dist.split_group(None, [[0, 3], [1, 2]]) for _ in range(2)]
        for group in groups:
            check_sum(group, dist.get_process_group_ranks(group))

    job.run(4, main)


def test_a_mesh_on_a_bound_world_works_after_members_only_calls(gpu_job, nccl_class):
    def main(rank):
        start_on_gpus()
        members_only_calls(rank, gpu.device())
        groups = [*init_device_mesh("cuda", (2, 2)).get_all_groups(), dist.new_group()]
        for group in groups:
            check_sum(group, dist.get_process_group_ranks(group), gpu.device())
        names = [group.group_name for group in groups]
        dist.destroy_process_group()
        return names

    names = gpu_job.run(4, main, **nccl_class)
    assert (names[0][0], names[0][1]) == (names[2][0], names[1][1])


@pytest.mark.parametrize("routed", [False, True])
def test_a_bound_world_pairs_nccl_groups_whatever_other_calls_were_skipped(gpu_job, routed):
    def main(rank):
        start_on_gpus(routed)
        if rank < 2:
            check_sum(dist.new_group([0, 1], backend="gloo"), (0, 1))
        for ranks in ([1, 2], [0, 1, 2]):
            group = dist.new_group(ranks)
            if rank in ranks:
                check_sum(group, ranks, gpu.device())
        if routed and rank == 0:
            dist.new_group([0])
        return raised(dist.new_group) if routed else None

    errors = gpu_job.run(3, main)
    if routed:
        all_are(errors, rg.PlanMismatch, "NCCL groups of the bound world: 3")


@pytest.mark.parametrize("routed", [False, True])
def test_a_program_may_level_torchs_count_by_hand(job, routed):
    def main(rank):
        start(routed)
        if rank < 2:
            check_sum(dist.new_group([0, 1]), (0, 1))
            check_sum(dist.new_group([0, 1], **LOCAL), (0, 1))
        counts = [None] * 3
        dist.all_gather_object(counts, dist.get_pg_count())
        c10d._world.group_count = max(counts)
        for description in ("a", "a" if rank else "b", "a"):
            check_sum(dist.new_group(group_desc=description), range(3))

    job.run(3, main)


def test_routed_calls_advance_torchs_count_and_ours_do_not(job):
    def counts(rank, routed):
        start(routed)
        calls = [
            lambda: dist.new_group([0, 1]),
            lambda: dist.new_group([1], timedelta(seconds=9)),
            lambda: dist.new_group([rank], **LOCAL),
            lambda: dist.new_group([1 - rank], **LOCAL),
            lambda: c10d._new_group_with_tag([0, 1], pg_tag="tagged"),
            lambda: rg.new_group([0, 1]) if routed else None,
            lambda: rg.init_device_mesh("cpu", (2, 1)) if routed else None,
            lambda: dist.split_group(None, [[1]]) if SPLITS_ON_CPU else None,
        ]
        seen = [(call(), dist.get_pg_count())[1] for call in calls]
        dist.barrier()
        dist.destroy_process_group()
        return seen

    stock = job.run(2, lambda rank: counts(rank, False))
    assert job.run(2, lambda rank: counts(rank, True)) == stock
