"""Unmodified NCCL jobs, beside the same jobs on stock torch."""

import os
from datetime import timedelta
from functools import partial

import gpu
import harness
import observe
import pytest
import torch
import torch.distributed as dist
from checks import all_are, check_sum, raised
from torch.distributed.device_mesh import init_device_mesh

import rankgroups as rg
from rankgroups._torch import features, nccl_features


def facts(group):
    ranks = dist.get_process_group_ranks(group)
    check_sum(group, ranks, gpu.device())
    backend = (
        dist.get_backend(group),
        dist.get_backend_config(group),
        type(features.backend_of(group, gpu.device())).__name__,
    )
    return ranks, backend, group.group_desc, str(group.bound_device_id), features.timeout_of(group)


def beside_stock(gpu_job, program, bound=True):
    """Returns what the routed ranks reported, having compared their groups with stock torch's."""

    def main(rank, routed):
        if routed:
            rg.install()
        torch.cuda.set_device(gpu.device())
        groups = [g for g in program() if isinstance(g, dist.ProcessGroup)]
        at_start = len(gpu.sizes()) + len(gpu.calls("split"))
        seen = [facts(group) for group in groups], torch.cuda.current_device()
        counts = at_start, len(gpu.sizes()) + len(gpu.calls("split"))
        dist.destroy_process_group()
        return seen, counts, rg.routing_report()

    # From 2.15 torch puts a world that is given no device on the local rank's.
    stock, routed = (gpu_job.run(4, partial(main, routed=r), bound) for r in (False, True))
    for (expected, most, _), (seen, counts, _) in zip(stock, routed, strict=True):
        assert seen == expected
        assert all(count <= limit for count, limit in zip(counts, most, strict=True))
    return [report for _, _, report in routed]


@pytest.mark.parametrize(
    ("backend", "bound"),
    [("nccl", True), ("nccl", False), (None, True), (None, False), ("cpu:gloo,cuda:nccl", True)],
)
def test_a_routed_job_gets_torchs_groups_with_no_more_nccl_calls(gpu_job, backend, bound):
    def program():
        dist.init_process_group(backend, device_id=gpu.device() if bound else None)
        # The mesh comes first: up to 2.13 torch names a split by how many groups a rank has.
        groups = [dist.group.WORLD]
        # torch 2.9 itself cannot split a world that has gloo.
        if torch.__version__ >= "2.10" or "gloo" not in (backend or ""):
            groups += init_device_mesh("cuda", (2, 2)).get_all_groups()
        return [*groups, dist.new_group([0, 1]), dist.new_group([1, 2, 3])]

    for report in beside_stock(gpu_job, program, bound):
        assert all(call.routed for call in (report.world, *report.calls, *report.splits))
        assert report.splits or not bound or (torch.__version__ < "2.10" and "gloo" in backend)


@pytest.mark.parametrize("cause", ["options", "NCCL_COMM_SPLIT_SHARE_RESOURCES", "NCCL_COMM_ID"])
def test_what_only_a_split_can_give_is_left_to_torch(gpu_job, cause):
    port = harness.free_port(for_nccl=True)

    def program():
        options = dist.ProcessGroupNCCL.Options()
        if cause == "options":
            options.config.split_share = 1
        else:
            os.environ[cause] = f"127.0.0.1:{port}" if cause == "NCCL_COMM_ID" else "1"
        dist.init_process_group("nccl", device_id=gpu.device(), pg_options=options)
        group = dist.new_group([0, 1, 2, 3])
        assert gpu.calls("split")
        return [group]

    for report in beside_stock(gpu_job, program):
        assert ("NCCL_COMM_ID" if cause == "NCCL_COMM_ID" else "share resources") in report.calls[
            0
        ].reason


def test_a_rank_that_skips_a_mesh_is_named_before_anyone_splits(gpu_job):
    def main(rank):
        rg.install()
        dist.init_process_group("nccl", device_id=gpu.device())
        error = None if rank == 2 else raised(init_device_mesh, "cuda", (2, 2))
        assert gpu.calls("split") == []
        dist.destroy_process_group()
        return error

    errors = gpu_job.run(4, main, RANKGROUPS_STARTUP_TIMEOUT="10" if gpu.REAL else "4")
    assert "without routing" not in str(errors[0])
    all_are([*errors[:2], errors[3]], rg.StartupTimeout, "split_group", "rank 2: never arrived")


def test_a_lazy_parent_is_not_connected_for_a_split(gpu_job):
    def main(rank):
        from torch.distributed import ProcessGroupNCCL

        options = ProcessGroupNCCL.Options()
        can_be_lazy = hasattr(options, "lazy_init")
        if can_be_lazy:
            options.lazy_init = True
        rg.install()
        dist.init_process_group("nccl", device_id=gpu.device(), pg_options=options)
        half = dist.split_group(split_ranks=[[0, 1], [2, 3]])
        check_sum(half, (0, 1) if rank < 2 else (2, 3), gpu.device())
        assert (gpu.sizes(), len(gpu.calls("split"))) == (([2], 0) if can_be_lazy else ([4], 1))
        dist.destroy_process_group()

    gpu_job.run(4, main)


def test_routed_groups_look_as_stock_ones_do(gpu_job, nccl_class):
    def main(rank, routed):
        if routed:
            rg.install()
        dist.init_process_group("nccl", device_id=gpu.device())
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options.config.min_ctas = 3
        dist.new_group(group_desc="plain")
        dist.new_group([0, 2], timedelta(seconds=77), pg_options=options)
        seen = observe.everything()
        seen["reconfigure"] = type(observe.outcome(lambda: dist._get_reconfigure_handle()))
        dist.destroy_process_group()
        return seen

    stock, routed = (gpu_job.run(3, partial(main, routed=r), **nccl_class) for r in (False, True))
    for theirs, ours in zip(stock, routed, strict=True):
        assert ours == theirs


def test_a_lazy_groups_first_use_works_while_another_group_is_the_default(gpu_job, nccl_class):
    def main(rank):
        rg.install()
        dist.init_process_group("nccl", device_id=gpu.device())
        pair, others = dist.new_group([1, 2], backend="gloo"), dist.new_group([1, 2])
        if rank:
            world, dist.group.WORLD = dist.group.WORLD, pair
            others.allreduce([total := torch.ones(1).to(gpu.device())]).wait()
            dist.group.WORLD = world
            assert total.cpu().item() == 2

    gpu_job.run(3, main, RANKGROUPS_LAZY="1", **nccl_class)


@pytest.mark.skipif(not nccl_features.uses_nccl2(), reason="only nccl2 can be reconfigured")
def test_a_routed_group_can_be_reconfigured(gpu_job):
    def main(rank):
        rg.install()
        dist.init_process_group("nccl", device_id=gpu.device())
        on_host, group, handles = dist.new_group(backend="gloo"), dist.new_group(), [None] * 3
        dist.all_gather_object(handles, dist._get_reconfigure_handle(group), on_host)
        dist._reconfigure(5, handles[::-1], group).wait()
        check_sum(group, range(3), gpu.device())
        return group.rank()

    assert gpu_job.run(3, main) == [2, 1, 0]
