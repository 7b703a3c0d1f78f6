"""NCCL with ranks that are late, stuck or oddly set up. These need the stand-in's switches."""

import os
from datetime import timedelta

import gpu
import pytest
import torch
import torch.distributed as dist
from checks import all_are, check_sum, raised

import rankgroups as rg
from rankgroups._torch import features

SQUARE = rg.Mesh(sp=2, tp=2)


def test_a_stalled_init_is_named_with_whoever_has_not_entered_the_next(gpu_job):
    def main(rank):
        if rank == 1:
            os.environ["STANDIN_STALL"] = "joined 1 25"
        return raised(rg.init_dist, SQUARE, startup_timeout=5)

    errors = gpu_job.run(4, main)
    stuck = "still connecting, in the NCCL init of the world"
    waiting = 'in the NCCL init of group "tp" (0, 1), which rank 1 has not entered'
    all_are(errors, rg.StartupTimeout, stuck, waiting)
    assert [error.missing_ranks for error in errors] == [[1]] * 4


def test_the_torch_engine_names_a_member_that_holds_up_a_split(gpu_job):
    def main(rank):
        if rank == 1:
            os.environ["STANDIN_STALL"] = "joined 1 12"
        error = raised(rg.init_dist, [(0, 1)], startup_timeout=5, engine="torch", mixed=True)
        return error, gpu.calls("split")

    for rank, (error, splits) in enumerate(gpu_job.run(3, main)):
        all_are([error], rg.StartupTimeout, "group (0, 1), which rank 1 has not entered")
        assert error.missing_ranks == [1]
        assert rank == 1 or (splits, "suspended" in str(error)) == ([], False)


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_the_collectives_timeout_does_not_bound_the_start(gpu_job, engine):
    def main(rank):
        if rank == 0:
            os.environ["STANDIN_STALL"] = "id 1 4"
        with rg.init_dist([(0, 1)], timeout=1, startup_timeout=60, engine=engine) as groups:
            for handle in (dist.group.WORLD, groups[0, 1].device_group, groups[0, 1].cpu_group):
                assert features.timeout_of(handle) == timedelta(seconds=1)
            check_sum(groups[0, 1].device_group, (0, 1), gpu.device())

    gpu_job.run(2, main)


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_a_non_blocking_init_has_ended_before_the_commit(gpu_job, engine):
    def main(rank):
        from torch.distributed import ProcessGroupNCCL

        os.environ["STANDIN_STALL"] = "joined 1 1"
        options = ProcessGroupNCCL.Options()
        options.config.blocking = 0
        with rg.init_dist([], pg_options=options, engine=engine):
            assert len(gpu.calls("ready")) == 1
            check_sum(None, (0, 1), gpu.device())

    gpu_job.run(2, main)


def test_an_error_in_a_with_block_waits_for_no_peer(gpu_job):
    def main(rank):
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        try:
            with rg.init_dist([(0, 1)]):
                if rank == 0:
                    store.wait(["left"])
                raise ValueError("the real bug")
        except ValueError:
            store.set("left", "")
        assert not dist.is_initialized()
        assert (gpu.calls("destroy"), gpu.calls("hang"), len(gpu.calls("abort"))) == ([], [], 2)

    gpu_job.run(2, main)


def test_each_process_may_see_only_its_own_gpu(gpu_job):
    def main(rank):
        os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)
        with rg.init_dist([(0, 1)]) as groups:
            assert groups.report.device == "cuda:0"
            check_sum(groups[0, 1].device_group, (0, 1), "cuda:0")
        dist.init_process_group("nccl")
        check_sum(rg.new_group([0, 1]), (0, 1), "cuda:0")
        dist.destroy_process_group()

    gpu_job.run(2, main)


@pytest.mark.parametrize("door", ["init_dist", "init_device_mesh"])
def test_a_device_that_the_program_has_set_stays(gpu_job, door):
    def main(rank):
        # Rank 2 only asks about a GPU, which chooses none.
        torch.cuda.set_device([5, 0][rank]) if rank < 2 else torch.cuda.get_device_name()
        rg.init_dist([]) if door == "init_dist" else rg.init_device_mesh("cuda", (3,))
        return torch.cuda.current_device(), dist.group.WORLD.bound_device_id.index

    assert gpu_job.run(3, main) == [(5, 5), (0, 0), (2, 2)]


def test_a_timeout_in_a_meshs_options_is_kept(gpu_job):
    def main(rank):
        from torch.distributed import ProcessGroupNCCL

        options = ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=77)
        mesh = rg.init_device_mesh("cuda", (2, 2), backend_override={1: options})
        return [features.timeout_of(group).seconds for group in mesh.get_all_groups()]

    assert gpu_job.run(4, main) == [[600, 77]] * 4


def test_no_rank_splits_alone_for_a_host_only_group(gpu_job):
    def main(rank):
        layout = rg.Layout((1, 2), host_only=(0, 1))
        with rg.init_dist(layout, engine="torch", mixed=True) as groups:
            if rank < 2:
                check_sum(groups[0, 1].cpu_group, (0, 1))
            if rank > 0:
                check_sum(groups[1, 2].device_group, (1, 2), gpu.device())
        return len(gpu.calls("split")), gpu.calls("hang")

    assert gpu_job.run(3, main) == [(1, [])] * 3
