"""NCCL groups that have one communicator."""

from datetime import timedelta

import gpu
import pytest
import torch
import torch.distributed as dist
from checks import all_are, check_sum, raised
from gpu import sizes
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh

import rankgroups as rg

PAIRS = [(0, 1), (2, 3)]
THREE_ALIKE = rg.Layout(a=PAIRS, b=PAIRS, c=PAIRS)


def use(group):
    check_sum(group, dist.get_process_group_ranks(group), gpu.device())


def route():
    rg.install()
    dist.init_process_group("nccl", device_id=gpu.device())


def options(**config):
    made = dist.ProcessGroupNCCL.Options()
    for name, value in config.items():
        setattr(made.config, name, value)
    return made


@pytest.mark.parametrize("mixed", [False, True])
def test_each_group_keeps_its_name_and_outlives_the_others(gpu_job, nccl_class, mixed):
    def main(rank):
        groups = rg.init_dist(THREE_ALIKE, share=True, mixed=mixed)
        a, b, c = handles = [groups[label].device_group for label in "abc"]
        planned = rg.plan(THREE_ALIKE, rank, 4, mixed=mixed).groups
        assert [(g.group_name, g.group_desc) for g in handles] == [
            (p.name, p.label) for p in planned
        ]
        assert (sizes(), {type(group) for group in handles}) == ([4, 2], {dist.ProcessGroup})
        assert isinstance(b._get_backend(gpu.device()), type(a._get_backend(gpu.device())))
        for group in handles:
            use(group)
            check_sum(groups[group.group_desc].cpu_group, PAIRS[rank // 2])
        # These find a group by its name.
        assert functional.all_reduce(torch.ones(1).to(gpu.device()), "sum", c).cpu().item() == 2
        by_label = {each.label: each for each in rg.usage()}
        assert [by_label[label].shares for label in "abc"] == [None, a.group_name, a.group_name]

        dist.destroy_process_group(a)
        dist.destroy_process_group(c)
        use(b)
        with pytest.raises(RuntimeError, match='the group "a" has been destroyed'):
            a.allreduce([torch.ones(1).to(gpu.device())])
        assert gpu.calls("destroy") == []
        dist.destroy_process_group(b)
        assert len(gpu.calls("destroy")) == 1
        use(rg.init_dist({"d": PAIRS}, mixed=mixed)["d"].device_group)
        assert sizes() == [4, 2, 2]
        groups.destroy()
        assert len(gpu.calls("destroy")) == 3

    gpu_job.run(4, main, imports_dynamo=True, **nccl_class)


def test_only_groups_that_are_alike_share(gpu_job, nccl_class):
    def main(rank):
        route()
        kinds = [
            ({}, 0),
            ({"pg_options": options()}, 0),
            ({"timeout": timedelta(seconds=77)}, 1),
            ({"timeout": timedelta(seconds=77)}, 0),
            ({"pg_options": options(max_ctas=4)}, 1),
            ({"pg_options": options(max_ctas=4)}, 0),
            ({"pg_options": options(max_ctas=8)}, 1),
            ({"pg_options": dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)}, 1),
            ({"group_desc": "apart"}, 1),
            ({"group_desc": "apart"}, 1),
            ({"backend": "cpu:gloo,cuda:nccl", "timeout": timedelta(seconds=77)}, 0),
        ]
        for arguments, inits in kinds:
            before = len(sizes())
            use(dist.new_group(**arguments))
            assert len(sizes()) - before == inits, arguments
        before = len(sizes())
        use(rg.new_group([1, 0], sort_ranks=False))
        assert len(sizes()) == before + 1
        dist.destroy_process_group()
        assert len(gpu.calls("destroy")) == len(sizes())

    gpu_job.run(2, main, RANKGROUPS_SHARE="-apart", **nccl_class)


def test_a_routed_mesh_and_its_splits_share(gpu_job, nccl_class):
    def main(rank):
        route()
        meshes = [init_device_mesh("cuda", (2, 2)) for _ in range(2)]
        halves = dist.split_group(split_ranks=[[0, 1], [2, 3]])
        for group in (*(group for mesh in meshes for group in mesh.get_all_groups()), halves):
            use(group)
        assert (sizes(), gpu.calls("split")) == ([4, 2, 2], [])
        dist.destroy_process_group()

    gpu_job.run(4, main, RANKGROUPS_SHARE="1", **nccl_class)


def test_a_shared_communicator_is_lazy_until_a_group_needs_it(gpu_job, nccl_class):
    def main(rank):
        groups = rg.init_dist(THREE_ALIKE, share=True, lazy=["-c"])
        assert sizes() == [2]
        groups.destroy()
        groups = rg.init_dist(THREE_ALIKE, share=True, lazy=True)
        dist.destroy_process_group(groups["a"].device_group)
        assert sizes() == [2]
        use(groups["c"].device_group)
        use(groups["b"].device_group)
        assert sizes() == [2, 2]
        eager = rg.init_dist({"all": (0, 1, 2, 3)}, lazy=False)
        assert sizes() == [2, 2, 4]
        use(eager["all"].device_group)
        use(dist.group.WORLD)
        assert sizes() == [2, 2, 4]
        groups.destroy()

    gpu_job.run(4, main, **nccl_class)


def test_groups_of_an_unbound_world_share(gpu_job, nccl_class):
    def main(rank):
        rg.install()
        dist.init_process_group("nccl")
        for group in [dist.new_group([0, 1]) for _ in range(3)]:
            use(group)
        assert sizes() == [2]
        dist.destroy_process_group()

    gpu_job.run(2, main, sets_device=False, RANKGROUPS_SHARE="1", **nccl_class)


def test_members_must_agree_on_the_setting(job):
    def main(rank):
        for bad, text in [("tp", "share is 'tp'; pass True"), (["-tq"], "share names 'tq'")]:
            assert text in str(raised(rg.init_dist, rg.Mesh(tp=2), share=bad))
        return raised(rg.init_dist, rg.Mesh(tp=2), share=["-tp"] * rank)

    all_are(job.run(2, main), rg.PlanMismatch, "share=['-tp']")


def test_members_must_agree_on_the_communicator(gpu_job, nccl_class):
    def main(rank):
        rg.init_dist([], share=True, startup_timeout=20)
        own = options(max_ctas=4) if rank else None
        alone = raised(rg.new_group, pg_options=own)
        together = raised(rg.init_dist, {"a": (0, 1)}, pg_options=own)
        use(dist.group.WORLD)
        return alone, together

    alone, together = zip(*gpu_job.run(2, main, **nccl_class), strict=True)
    all_are(alone, rg.PlanMismatch, "the communicator of 0", "a new communicator")
    assert all('the members of the group "a" disagree on sharing' in str(e) for e in together)


def test_an_aborted_or_retimed_communicator_is_not_shared_again(gpu_job, nccl_class):
    def main(rank):
        route()
        first, second = (dist.new_group(timeout=timedelta(seconds=50)) for _ in range(2))
        dist.distributed_c10d._abort_process_group(first)
        with pytest.raises(dist.DistBackendError, match="a communicator that has been aborted"):
            use(second)
        use(third := dist.new_group(timeout=timedelta(seconds=50)))
        dist.distributed_c10d._abort_process_group(second)
        third.set_timeout(timedelta(seconds=1))
        use(dist.new_group(timeout=timedelta(seconds=50)))
        assert len(sizes()) == 4
        dist.distributed_c10d._abort_process_group()

    gpu_job.run(2, main, RANKGROUPS_SHARE="1", **nccl_class)


def test_an_error_in_a_with_spares_the_communicator_of_other_groups(gpu_job, nccl_class):
    def main(rank):
        rg.init_dist([], share=True)
        with pytest.raises(KeyError), rg.init_dist({"all": (0, 1)}):
            raise KeyError
        use(dist.group.WORLD)
        assert (sizes(), gpu.calls("abort")) == ([2], [])
        dist.destroy_process_group()

    gpu_job.run(2, main, **nccl_class)


def test_a_group_cannot_slip_into_anothers_coalescing(gpu_job, nccl_class):
    def main(rank):
        route()
        other = dist.new_group(group_desc="other")
        with dist._coalescing_manager(device=gpu.device()):
            with pytest.raises(RuntimeError, match="leave one of them out of RANKGROUPS_SHARE"):
                use(other)
            dist.all_reduce(torch.ones(1).to(gpu.device()))
        use(other)
        dist.destroy_process_group()

    gpu_job.run(2, main, RANKGROUPS_SHARE="1", **nccl_class)


def test_torchs_checks_see_a_shared_communicator_as_one(gpu_job, nccl_class):
    def main(rank):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        with rg.init_dist(THREE_ALIKE, share=True) as groups:
            use(dist.group.WORLD)
            for group in groups:
                use(group.device_group)
            assert len({group.device_group.group_name for group in groups}) == 3
            assert sizes() == [4, 2]

    gpu_job.run(4, main, **nccl_class)
