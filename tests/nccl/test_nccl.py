"""NCCL groups. `make test` runs these over the stand-in, and `make test-gpu` on real GPUs."""

import os

import gpu
import pytest
import torch
import torch.distributed as dist
from checks import check_sum, raised, random_layout
from gpu import sizes

import rankgroups as rg
from rankgroups._build import loader
from rankgroups._torch import nccl_features

CUBE = rg.Mesh(dp=2, pp=2, tp=2)
SQUARE = rg.Mesh(sp=2, tp=2)


@pytest.fixture
def job(gpu_job):
    return gpu_job


def check_groups(groups):
    for group in groups:
        check_sum(group.device_group, group.group_members, gpu.device())
        check_sum(group.cpu_group, group.group_members)
    check_sum(None, range(dist.get_world_size()), gpu.device())


def forbid_torchs_class():
    """Makes the test fail unless every backend comes from the C++ constructor."""
    nccl_class = nccl_features.nccl_class()

    def refuse(*_):
        raise AssertionError("torch's Python class allocated a backend")

    nccl_class.__init__ = refuse
    return nccl_class


def test_a_cube_takes_four_inits_and_no_split(job):
    def main(rank):
        nccl_class = forbid_torchs_class()
        groups = rg.init_dist(CUBE)
        assert sizes() == [8, 2, 2, 2]
        assert {int(call["device"]) for call in gpu.calls("init")} == {gpu.device().index}
        assert (groups.engine, groups.report.fallbacks) == ("native", ())
        assert {(g.constructor, g.connection) for g in groups.report.groups} == {("c++", "eager")}
        assert torch.cuda.current_device() == gpu.device().index
        for group in groups:
            assert dist.get_backend(group.device_group) == "nccl"
            assert dist.get_backend(group.cpu_group) == "gloo"
            assert group.device_group.bound_device_id == gpu.device()
            assert type(group.device_group._get_backend(gpu.device())) is nccl_class
            assert group.all_reduce(torch.ones(1)).item() == 2
        check_groups(groups)
        groups.destroy()
        assert (len(sizes()), gpu.calls("split"), gpu.calls("abort")) == (4, [], [])
        assert {c["id"] for c in gpu.calls("destroy")} == {c["id"] for c in gpu.calls("init")}

    job.run(8, main)


def test_the_class_is_the_one_that_torch_would_use(job, nccl_class):
    def main(rank):
        dist.init_process_group("nccl", device_id=gpu.device())
        theirs = type(dist.group.WORLD._get_backend(gpu.device()))
        forbid_torchs_class()
        groups = rg.init_dist([(0, 1)])
        assert type(groups[0, 1].device_group._get_backend(gpu.device())) is theirs
        check_groups(groups)
        dist.destroy_process_group()

    job.run(2, main, **nccl_class)


@pytest.mark.parametrize("mixed", [False, True])
def test_engines_agree_on_irregular_layouts(job, mixed):
    layouts = [
        [(0, 1), (1, 2), (0, 2)],
        [(0, 1, 2), (0, 3), (1, 2, 3)],
        *(random_layout(seed, 4, shuffled=False) for seed in range(2)),
    ]

    def observe(layout, engine):
        inits, splits = len(sizes()), len(gpu.calls("split"))
        with rg.init_dist(layout, engine=engine, mixed=mixed) as groups:
            if engine == "native":
                planned = [len(g.ranks) for g in rg.plan(layout, dist.get_rank(), 4).groups]
                assert sizes()[inits:] == [4, *(size for size in planned if size > 1)]
                assert len(gpu.calls("split")) == splits
            check_groups(groups)
            for group in groups:
                group.barrier()
            handles = [
                dist.group.WORLD,
                *(h for g in groups for h in (g.device_group, g.cpu_group)),
            ]
            return [(dist.get_process_group_ranks(h), dist.get_backend_config(h)) for h in handles]

    def main(rank):
        for layout in layouts:
            assert observe(layout, "native") == observe(layout, "torch")
        observe([(3, 1, 0), (2, 0)], "native")

    job.run(4, main)


def test_options_go_to_their_group_alone(job):
    def main(rank):
        # With `dist` and `config` in one function, cloudpickle would take torch.distributed.config.
        from torch.distributed import ProcessGroupNCCL

        options = ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options.config.max_ctas = 7
        assert "pass ProcessGroupNCCL.Options" in str(raised(rg.init_dist, [], pg_options="fast"))
        groups = rg.init_dist(SQUARE, pg_options={"tp": options})
        tp, sp = (
            groups[axis].device_group._get_backend(gpu.device()).options for axis in ("tp", "sp")
        )
        assert (tp.is_high_priority_stream, sp.is_high_priority_stream) == (True, False)
        assert (tp.config.max_ctas, options.group_name) == (7, "")
        if not gpu.REAL:
            assert [call["max_ctas"] == "7" for call in gpu.calls("init")] == [False, True, False]
        check_groups(groups)
        groups.destroy()

    job.run(4, main)


def test_torchs_own_calls_work_afterwards(job):
    def main(rank):
        groups = rg.init_dist([(0, 1, 2), (0, 3)])
        theirs = dist.new_group([1, 3])
        if rank in (1, 3):
            check_sum(theirs, (1, 3), gpu.device())
        half = dist.split_group(split_ranks=[[0, 1], [2, 3]])
        check_sum(half, (0, 1) if rank < 2 else (2, 3), gpu.device())
        assert gpu.calls("split")
        check_groups(groups)
        dist.destroy_process_group()

    job.run(4, main)


def test_an_unbound_world_stays_as_lazy_as_under_torch(job):
    def main(rank):
        torch.cuda.set_device(gpu.device())
        dist.init_process_group("nccl")
        counts = []
        for new_group in (
            dist.new_group,
            rg.new_group,
            lambda t: rg.init_dist([t])[t].device_group,
        ):
            group = new_group((0, 1))
            counts.append((len(sizes()), group.bound_device_id))
            check_sum(group, (0, 1), gpu.device())
        dist.destroy_process_group()
        (count, device), *ours = counts
        assert ours == [(count + 1, device), (count + 2, device)]

    job.run(2, main, sets_device=False)


def test_drop_ins_build_by_members_only(job):
    def main(rank):
        forbid_torchs_class()
        mesh = rg.init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
        check_sum(mesh.get_group("dp"), (rank % 2, rank % 2 + 2), gpu.device())
        if rank in (0, 3):
            check_sum(rg.new_group([0, 3]), (0, 3), gpu.device())
        assert (sizes(), gpu.calls("split")) == ([4, 2, 2] + [2] * (rank in (0, 3)), [])
        dist.destroy_process_group()

    job.run(4, main)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("missing", "install rankgroups with its `cuda` extra"), ("mismatched", "built with 2.0.0")],
)
def test_without_the_right_headers_torchs_class_allocates(job, fault, reason):
    def main(rank):
        from rankgroups._build import cache, recipe
        from rankgroups._calls.engines import nccl

        find = cache.find
        cache.find = lambda module: find(module) if module == "host" else None
        if fault == "missing":
            recipe._cuda_includes = lambda *_: ()
        else:
            nccl_features.nccl_build_version = lambda: (2, 0, 0)
        nccl.fallback_reason.cache_clear()
        loader._load.cache_clear()
        with rg.init_dist(SQUARE) as groups:
            assert reason in groups.report.fallbacks[0]
            built = {(group.backend, group.constructor) for group in groups.report.groups}
            assert built == {("nccl", "torch"), ("gloo", "c++")}
            assert groups["tp"].device_group.group_name == rg.group_name(groups["tp"].group_members)
            assert (sizes(), gpu.calls("split")) == ([4, 2, 2], [])
            check_groups(groups)

    job.run(4, main)


def test_an_absent_member_or_gpu_is_reported_before_nccl_is_entered(job):
    def main(rank):
        if rank == 2:
            os.environ["LOCAL_RANK"] = "99"
        failed = raised(rg.init_dist, [], startup_timeout=60)
        assert "device cuda:99 is not there" in str(failed)
        assert isinstance(failed, rg.LayoutError if rank == 2 else rg.PeerFailed)
        if rank != 2:
            assert raised(rg.init_dist, [], startup_timeout=2).missing_ranks == [2]
        assert sizes() == []

    job.run(3, main, sets_device=False)
