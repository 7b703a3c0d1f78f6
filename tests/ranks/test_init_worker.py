"""init_worker, on objects that are not ours."""

from types import SimpleNamespace

import gpu
import harness
import pytest
import torch.distributed as dist
from checks import all_are, check_sum, raised

import rankgroups as rg

ROWS, COLUMNS, BLOCK = [(0, 1), (2, 3)], [(0, 2), (1, 3)], (0, 1, 2, 3)


def group_of(rank, tuples):
    """With no more than init_worker reads."""
    return SimpleNamespace(group_members=list(next((t for t in tuples if rank in t), [rank])))


def view_of(rank, **fields):
    """A worker of examples/deployment.yaml: a 2x2 instance, and a fifth without parallelism."""
    return SimpleNamespace(
        **{
            "num_workers": 5,
            "global_rank": rank,
            "any_parallelism": True,
            "world_parallel_groups": sorted(ROWS + COLUMNS),
            **fields,
        }
    )


def square(rank, **fields):
    tp, sp = group_of(rank, ROWS), group_of(rank, COLUMNS)
    return view_of(
        rank,
        node_to_tp_group={"dit": tp, "llm": tp},
        node_to_sp_group={"dit": sp},
        node_to_joint_group={"dit": SimpleNamespace(tp_group=tp, sp_group=sp)},
        **fields,
    )


def check_filled(group, device="cpu"):
    assert group.initialized is True
    if len(group.group_members) == 1:
        assert (group.device_group, group.cpu_group) == (None, None)
        return
    assert group.device_group is not group.cpu_group
    assert dist.get_process_group_ranks(group.device_group) == group.group_members
    check_sum(group.device_group, group.group_members, device)
    check_sum(group.cpu_group, group.group_members)
    dist.barrier(group=group.device_group)


@pytest.fixture
def url():
    return f"tcp://127.0.0.1:{harness.free_port()}"


def test_the_2x2_deployment_starts(job, url, engine):
    example = rg.Layout.from_file(harness.ROOT / "examples/deployment.yaml")
    assert (example, example.smallest_world) == (rg.Layout(ROWS, COLUMNS), 5)

    def main(rank):
        view = square(rank)
        assert rg.init_worker(view, url, "cpu", engine=engine).engine == engine
        joint = view.node_to_joint_group["dit"]
        check_filled(joint.tp_group)
        check_filled(joint.sp_group)
        assert set(vars(joint)) == {"tp_group", "sp_group"}
        check_sum(None, range(5))

    job.run(5, main)


def test_the_2x2_deployment_starts_on_nccl(gpu_job, url):
    def main(rank):
        view = square(rank)
        rg.init_worker(view, url, gpu.device())
        assert (gpu.sizes(), gpu.calls("split")) == ([5, 2, 2] if rank < 4 else [5], [])
        check_filled(view.node_to_tp_group["dit"], gpu.device())
        check_filled(view.node_to_sp_group["dit"], gpu.device())
        dist.barrier()

    gpu_job.run(5, main)


def test_an_axis_that_we_do_not_know_is_filled_in(job, url):
    pairs = [(4, 0), (1, 2)]

    def main(rank):
        cfg = group_of(rank, pairs)
        view = square(
            rank, world_parallel_groups=ROWS + COLUMNS + pairs, node_to_cfg_group={"dit": cfg}
        )
        rg.init_worker(view, url, "cpu")
        check_filled(cfg)
        dist.barrier()

    job.run(5, main)


def test_axes_in_one_mapping_and_whole_instances_are_filled_in(job, url, engine):
    def main(rank):
        tp, sp = group_of(rank, ROWS), group_of(rank, COLUMNS)
        instances = {"dit": group_of(rank, [BLOCK]), "llm": group_of(rank, ROWS)}
        view = view_of(
            rank,
            axis_groups={"tp": {"dit": tp, "llm": tp}, "sp": {"dit": sp}, "cfg": {}},
            node_to_instance_comm=instances,
            node_to_instance_groups={"dit": {BLOCK}, "llm": set(ROWS), "vae": {(4,)}},
        )
        rg.init_worker(view, url, "cpu", engine=engine)
        check_filled(tp)
        check_filled(sp)
        assert all(g.initialized and g.device_group is None for g in instances.values())
        assert instances["llm"].cpu_group is tp.cpu_group
        if rank in BLOCK:
            check_sum(instances["dit"].cpu_group, BLOCK)
        dist.barrier()

    job.run(5, main)


def test_an_absent_worker_is_named_within_the_views_timeout(job, url):
    def main(rank):
        view = square(rank, dist_timeout_s=3)
        rg.load_native()
        harness.gather_ranks(4)
        error = raised(rg.init_worker, view, url, "cpu")
        assert set(vars(view.node_to_tp_group["dit"])) == {"group_members"}
        return error

    errors = job.run(5, main, ranks=[0, 1, 3, 4])
    all_are(errors, rg.StartupTimeout, "rank 2")
    assert [error.missing_ranks for error in errors] == [[2]] * 4


def test_without_parallelism_nothing_connects(url):
    assert rg.init_worker(view_of(4, any_parallelism=False), url, "cpu") is None
    assert not dist.is_initialized()


@pytest.mark.parametrize(
    ("view", "text"),
    [
        (None, "None has no num_workers, global_rank"),
        (SimpleNamespace(num_workers=2, global_rank=0), "has no any_parallelism, world_parallel"),
        (view_of(0), "no mapping from nodes to groups"),
        (view_of(0, node_to_joint_group={}), "no mapping from nodes to groups"),
        (square(0, global_rank="0"), "global_rank is '0'"),
        (square(0, global_rank=3), "worker 3 has the group"),
        (square(0, dist_timeout_s=-1), "dist_timeout_s is -1"),
        (square(0, node_to_cfg_group={"a": group_of(0, [(0, 4)])}), "has the group (0, 4)"),
        (
            square(0, node_to_instance_comm={"dit": group_of(0, [BLOCK])}),
            "node_to_instance_groups must list",
        ),
    ],
    ids=range(9),
)
def test_a_bad_view_is_refused_before_connecting(url, view, text):
    all_are([raised(rg.init_worker, view, url, "cpu")], rg.LayoutError, text)
    assert not dist.is_initialized()
