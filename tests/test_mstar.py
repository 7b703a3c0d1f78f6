"""The M* surface, and CommGroup's collectives."""

import pickle
from datetime import timedelta
from types import SimpleNamespace

import harness
import pytest
import torch
import torch.distributed as dist
from checks import check_sum, raised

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
    monkeypatch.setenv("MSTAR_DIST_TIMEOUT_S", " 1.5 ")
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
