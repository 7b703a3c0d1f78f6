"""Routed calls that ranks make in different orders, or skip."""

import gpu
import pytest
import torch.distributed as dist
from checks import all_are, check_sum, raised

import rankgroups as rg

CALLS = [("grads", [0, 1]), ("metrics", [0, 1]), ("other", [0, 2])]


def make_groups(rank, described, **options):
    """Rank 1 goes through the calls backwards."""
    return {
        name: dist.new_group(ranks, group_desc=name if described else None, **options)
        for name, ranks in (CALLS[::-1] if rank == 1 else CALLS)
        if rank != 2
    }


@pytest.mark.parametrize(
    ("described", "text"), [(True, 'as "grads" and as "metrics"'), (False, "several groups have")]
)
def test_calls_in_crossed_order_are_refused(job, described, text):
    def main(rank):
        rg.install()
        dist.init_process_group("gloo")
        return raised(make_groups, rank, described) if rank < 2 else None

    all_are(job.run(3, main)[:2], rg.PlanMismatch, "may mean different groups", text)


@pytest.mark.parametrize("described", [True, False])
def test_lazy_groups_made_in_crossed_order_are_refused_at_first_use(gpu_job, described):
    def main(rank):
        rg.install()
        dist.init_process_group("nccl", device_id=gpu.device())
        groups = make_groups(rank, described)
        if rank < 2:
            with pytest.raises(RuntimeError, match="may mean different groups"):
                check_sum(groups["metrics" if rank else "grads"], (0, 1), gpu.device())
        assert gpu.sizes() == []

    gpu_job.run(3, main, RANKGROUPS_LAZY="1")


def test_members_may_call_alone_where_nothing_can_be_confused(job):
    def main(rank):
        rg.install()
        dist.init_process_group("gloo")
        for ranks, options in [
            ([0, 2], {}),
            ([0, 1], {}),
            ([0, 1], {"group_desc": "grads"}),
            ([0, 1], {"group_desc": "metrics"}),
            *[([0, 1], {"group_desc": "local", "use_local_synchronization": True})] * 2,
        ]:
            if rank in ranks:
                check_sum(dist.new_group(ranks, **options), ranks)

    job.run(3, main)


@pytest.mark.parametrize("routed", [False, True])
def test_a_rank_set_may_repeat_wherever_torchs_counts_are_level(job, routed):
    def main(rank):
        from rankgroups._torch import patches

        if routed:
            rg.install()
        dist.init_process_group("gloo")
        # Where torch counts such a call, every rank must make one.
        if rank == 0 or patches.counts_hashed_names():
            dist.new_group([rank], use_local_synchronization=True)
        for description in ("a", "a" if rank else "b", "a"):
            check_sum(dist.new_group(group_desc=description), (0, 1))

    job.run(2, main)
