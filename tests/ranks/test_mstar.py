"""The M* surface, and CommGroup's collectives."""

import pickle
from datetime import timedelta
from types import SimpleNamespace

import harness
import pytest
import torch
import torch.distributed as dist
from checks import all_are, check_sum, raised

import rankgroups as rg


def graph(nodes, tp_ranks, sp_ranks):
    return SimpleNamespace(
        tp_size=len(tp_ranks[0]),
        sp_size=len(sp_ranks[0]),
        _tp_ranks=tp_ranks,
        _sp_ranks=sp_ranks,
        section=SimpleNamespace(get_nodes=lambda: dict.fromkeys(nodes)),
    )


def deployment():
    """A 2x2 instance, and a fifth worker without parallelism."""
    graphs = {
        "dit": graph(["dit", "llm"], [[0, 1], [2, 3]], [[0, 2], [1, 3]]),
        "vae": graph(["vae"], [[4]], [[4]]),
    }
    return rg.GlobalParallelConfig(graphs, [f"w{i}" for i in range(5)], dist_timeout_s=40)


def test_the_config_places_each_worker_on_its_grid():
    workers = list(deployment().per_worker_config.values())
    assert all(w.world_parallel_groups == [(0, 1), (0, 2), (1, 3), (2, 3)] for w in workers)
    assert [w.get_instance_rank_for_node("dit") for w in workers] == [0, 1, 2, 3, 0]
    assert [w.get_instance_world_size_for_node("dit") for w in workers] == [4, 4, 4, 4, 1]
    assert workers[3].get_tp_config_for_node("dit") is workers[3].get_tp_config_for_node("llm")
    assert workers[4].any_parallelism


def test_the_config_lists_groups_shapes_and_instances():
    alone = SimpleNamespace(**vars(graph(["vae"], [[0]], [[0]])), ranks=[0, 7])
    alone._tp_ranks = alone._sp_ranks = []
    rows, columns = [[0, 1], [2, 3], [7, 6], [5, 4]], [[0, 2], [1, 3], [7, 5], [6, 4]]
    config = rg.GlobalParallelConfig({"a": graph(["dit"], rows, columns), "b": alone}, "abcdefgh")
    worker = config.per_worker_config["g"]
    assert config.comm_groups[6, (7, 6)] is worker.get_tp_config_for_node("dit")
    assert config.sp_comm_groups[6, (6, 4)] is worker.get_sp_config_for_node("dit")
    assert (len(config.comm_groups), len(config.sp_comm_groups)) == (8, 8)
    assert worker.node_to_parallel_shapes == {"dit": {(2, 2)}, "vae": {(1, 1)}}
    assert worker.node_to_instance_groups == {
        "dit": {(0, 1, 2, 3), (7, 6, 5, 4)},
        "vae": {(0,), (7,)},
    }
    assert worker.resource_needs_remote_transfer({"dit"}, {"dit"})


def test_every_worker_knows_the_nodes_of_the_others():
    for worker in deployment().per_worker_config.values():
        assert worker.all_have_compatible_parallel_shape({"dit", "llm"})
        assert not worker.all_have_compatible_parallel_shape({"dit", "vae"})
        assert not worker.resource_needs_remote_transfer({"dit", "llm"}, set())
        assert worker.resource_needs_remote_transfer({"dit", "vae"}, {"dit", "vae"})


def test_a_worker_built_by_hand_goes_by_its_own_groups():
    worker = rg.WorkerParallelGroups(4, 1)
    for node, ranks in {"a": [0, 1], "b": [0, 1], "c": [0, 1], "d": [1, 2], "e": [1]}.items():
        worker.add(node, rg.CommGroup(1, ranks.index(1), ranks))
    worker.add_sp("c", rg.CommGroup(1, 0, [1, 3]))
    pairs = ["", "ab", "ac", "ad", "ax", "ex"]
    assert [p for p in pairs if worker.all_in_same_group(p)] == ["", "ab", "ex"]
    alike = [p for p in pairs if worker.all_have_compatible_parallel_shape(p)]
    assert alike == ["", "ab", "ad", "ex"]
    assert [p for p in pairs if worker.resource_needs_remote_transfer(p, "abcde")] == ["ax", "ex"]
    assert (list(worker.node_to_tp_group), list(worker.node_to_sp_group)) == (list("abcde"), ["c"])


def test_a_joint_group_broadcasts_from_each_of_its_ranks(job):
    url, workers = f"tcp://127.0.0.1:{harness.free_port()}", deployment().per_worker_config

    def main(rank):
        worker = workers[f"w{rank}"]
        joint = worker.get_joint_group_for_node("dit")
        worker.init_dist(url, "cpu")
        assert type(joint) is rg.JointGroups
        assert worker.get_joint_group_for_node("dit") is joint
        heard = [joint.broadcast(torch.tensor(rank), src).item() for src in range(joint.world_size)]
        assert "src=4 is not in the instance" in str(raised(joint.broadcast, torch.ones(1), 4))
        worker.barrier_all()
        return joint.rank, heard

    assert job.run(5, main) == [*((rank, [0, 1, 2, 3]) for rank in range(4)), (0, [4])]


def test_asking_for_a_fused_kernel_points_to_init_worker(monkeypatch):
    group, x = rg.CommGroup(0, 0, [0, 1]), torch.ones(2, 4)
    errors = {
        "init_allreduce_fusion": raised(group.init_allreduce_fusion, 4, dtype=x.dtype),
        "allreduce_add_rmsnorm": raised(group.allreduce_add_rmsnorm, x, x, x[0], 1e-6),
        "tp_allreduce='symm_oneshot'": raised(
            rg.GlobalParallelConfig, {}, ["w0"], tp_allreduce="symm_oneshot"
        ),
    }
    assert rg.GlobalParallelConfig({}, ["w0"], None, "nccl", 512).num_workers == 1
    monkeypatch.setenv("MSTAR_TP_ALLREDUCE", "symm_multimem")
    errors["MSTAR_TP_ALLREDUCE='symm_multimem'"] = raised(deployment)
    for asked, error in errors.items():
        all_are([error], rg.LayoutError, asked, "rankgroups.init_worker")
    buffer = group.all_reduce_buffer((2, 4), torch.bfloat16, x.device)
    assert (buffer.shape, buffer.dtype) == (x.shape, torch.bfloat16)


def test_a_node_has_one_group_per_axis():
    worker = rg.WorkerParallelGroups(4, 0)
    worker.add("llm", first := rg.CommGroup(0, 0, [0, 1]))
    worker.add("llm", rg.CommGroup(0, 0, [0, 1]))
    assert worker.get_tp_config_for_node("llm") is first
    with pytest.raises(RuntimeError, match=r"'llm' already has the group \[0, 1\]"):
        worker.add("llm", rg.CommGroup(0, 0, [0, 2]))


def test_workers_initialise_after_pickling(job, engine):
    url, workers = f"tcp://127.0.0.1:{harness.free_port()}", deployment().per_worker_config
    pickled = [pickle.dumps(worker) for worker in workers.values()]

    def main(rank):
        worker = pickle.loads(pickled[rank])
        worker.init_dist(url, torch.device("cpu"), engine=engine)
        node = "dit" if rank < 4 else "vae"
        for group in (worker.get_tp_config_for_node(node), worker.get_sp_config_for_node(node)):
            assert group.initialized
            if rank == 4:
                assert (group.device_group, group.cpu_group) == (None, None)
            else:
                check_sum(group.device_group, group.group_members)
                check_sum(group.cpu_group, group.group_members)
        worker.barrier_all()

    job.run(5, main)


def test_without_parallelism_there_is_no_world():
    worker = rg.WorkerParallelGroups(2, 1)
    worker.init_dist(device="cpu")
    worker.barrier_all()
    assert not dist.is_initialized()


def test_an_undeclared_group_is_refused_before_connecting():
    worker = rg.WorkerParallelGroups(2, 0, any_parallelism=True)
    worker.add("llm", rg.CommGroup(0, 0, [0, 1]))
    assert "world_parallel_groups must list" in str(raised(worker.init_dist, device="cpu"))


def test_the_environment_overrides_the_timeout(monkeypatch):
    assert rg.resolve_dist_timeout(None) == {}
    assert rg.resolve_dist_timeout(3) == {"timeout": timedelta(seconds=3)}
    monkeypatch.setenv(rg.DIST_TIMEOUT_ENV, " 1.5 ")
    assert rg.resolve_dist_timeout(3) == {"timeout": timedelta(seconds=1.5)}
    for text in ("soon", "-1"):
        monkeypatch.setenv("MSTAR_DIST_TIMEOUT_S", text)
        with pytest.raises(ValueError, match=f"MSTAR_DIST_TIMEOUT_S is '?{text}"):
            rg.resolve_dist_timeout(3)


COLLECTIVES = [
    lambda group, x: group.all_reduce(x),
    lambda group, x: group.all_gather(x),
    lambda group, x: group.reduce_scatter(x),
    lambda group, x: group.broadcast(x),
    lambda group, x: group.all_to_all(x, 0, 1),
    lambda group, x: group.barrier() or x,
]


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_without_a_handle_only_a_one_rank_group_works(collective):
    tensor = torch.ones(2, 2)
    assert collective(rg.CommGroup.trivial(), tensor) is tensor
    assert "call init_dist" in str(raised(collective, rg.CommGroup(0, 0, [0, 1]), tensor))


def test_collectives_work_along_every_dimension(job):
    def tensor_of(rank):
        return (torch.arange(6 * 3 * 9.0).view(9, 3, 6) + 1000 * rank).transpose(0, 2)

    def main(rank):
        groups = rg.init_dist([(3, 1, 2)])
        if rank == 0:
            return dist.barrier()
        group = groups[3, 1, 2]
        inputs, index = [tensor_of(r) for r in (3, 1, 2)], group.rank
        assert torch.equal(group.all_reduce(tensor_of(rank)), sum(inputs))
        assert torch.equal(group.broadcast(tensor_of(rank), src=0), tensor_of(3))
        for dim in range(-3, 3):
            assert torch.equal(group.all_gather(tensor_of(rank), dim), torch.cat(inputs, dim))
            share = group.reduce_scatter(tensor_of(rank), dim)
            assert torch.equal(share, sum(inputs).chunk(3, dim)[index])
            for other in range(-3, 3):
                expected = torch.cat([x.chunk(3, dim)[index] for x in inputs], other)
                assert torch.equal(group.all_to_all(tensor_of(rank), dim, other), expected)

        whole, rows, columns = torch.arange(35.0).view(5, 7), [1, 0, 4], [3, 2, 2]
        turned = group.all_to_all(whole.split(rows)[index], 1, 0, columns, rows)
        assert torch.equal(turned, whole.split(columns, 1)[index])
        assert "size 7" in str(raised(group.reduce_scatter, whole))
        assert "src=3" in str(raised(group.broadcast, whole, 3))
        group.barrier()
        dist.barrier()

    job.run(4, main)
