"""Whatever works on torch's groups works on ours. Stock groups are the oracle."""

import inspect
import itertools
import pickle
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from checks import check_groups, check_sum
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import rankgroups as rg

MEMBERS = [0, 2, 3]
SPLITS_ON_THE_CPU = "No device associated" not in inspect.getsource(dist.split_group)
CONNECT = pytest.mark.parametrize("connect", ["eager", "on_demand"])


def train(model, rank):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    inputs, losses = torch.randn(4, 6, generator=torch.Generator().manual_seed(rank)), []
    for _ in range(3):
        optimiser.zero_grad()
        (loss := model(inputs).square().mean()).backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))


def ddp(group):
    return train(nn.parallel.DistributedDataParallel(network(), process_group=group), group.rank())


def fsdp2(group):
    from torch.distributed.fsdp import fully_shard

    return train(fully_shard(network(), mesh=DeviceMesh.from_group(group, "cpu")), group.rank())


def compiled(group):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(x):
        return functional.all_reduce(x * 2, "sum", group) + 1

    return step(torch.tensor([10.0 ** dist.get_rank()])).tolist()


def objects(group):
    gathered, sent, scattered = [None] * 3, [{"from": dist.get_rank()}], [None]
    dist.all_gather_object(gathered, dist.get_rank(), group)
    dist.broadcast_object_list(sent, 2, group)
    dist.scatter_object_list(scattered, ["a", "b", "c"], 3, group)
    return gathered, sent, scattered


def ring(group):
    inbox, index = torch.zeros(1), group.rank()
    operations = [
        dist.P2POp(dist.isend, torch.tensor([1.0 + index]), MEMBERS[(index + 1) % 3], group),
        dist.P2POp(dist.irecv, inbox, MEMBERS[index - 1], group),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    return inbox.item()


def facts(group):
    return (
        [dist.get_global_rank(group, index) for index in range(3)],
        [dist.get_group_rank(group, rank) for rank in MEMBERS],
        (dist.get_rank(group), dist.get_world_size(group), dist.get_backend(group)),
        (type(group), type(group._get_backend(torch.device("cpu"))), group._device_types),
        dist.distributed_c10d._resolve_process_group(group.group_name) is group,
    )


def monitored_barrier(group):
    dist.monitored_barrier(group)
    if dist.get_rank() == 0:
        with pytest.raises(
            RuntimeError, match=r"1, 2 failed to pass monitoredBarrier|Rank 1 failed"
        ):
            dist.monitored_barrier(group, timedelta(seconds=0.3))
    return True


@CONNECT
@pytest.mark.parametrize("use", [ddp, fsdp2, compiled, objects, ring, facts, monitored_barrier])
def test_a_group_behaves_like_torchs(job, use, connect):
    def main(rank):
        groups = rg.init_dist([MEMBERS], connect=connect)
        theirs = dist.new_group(MEMBERS)
        if rank in MEMBERS:
            assert use(groups[MEMBERS].device_group) == use(theirs)
        dist.barrier()

    job.run(4, main)


def test_tensor_parallel_training_matches(job):
    def main(rank):
        from torch.distributed.tensor import parallel

        losses = []
        for make in (rg.init_device_mesh, init_device_mesh):
            mesh = make("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["tp"]
            styles = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
            losses.append(train(parallel.parallelize_module(network(), mesh, styles), rank // 2))
        assert losses[0] == losses[1]
        dist.barrier()

    job.run(4, main)


@CONNECT
def test_a_group_can_be_split(job, connect):
    def main(rank):
        groups = rg.init_dist([(0, 1, 2, 3), (0, 1)], connect=connect)
        # Older versions of torch split gloo once per kind of device, racing on the same keys.
        parents = [rg.new_group(backend="cpu:gloo")]
        if SPLITS_ON_THE_CPU:
            parents += [dist.group.WORLD, groups[0, 1, 2, 3].device_group]
        for number, parent in enumerate(parents):
            half = [rank % 2, rank % 2 + 2]
            if SPLITS_ON_THE_CPU:
                child = dist.split_group(parent, [[0, 2], [1, 3]])
            else:
                # Older wrappers insist on a GPU; the method below them does not.
                child = parent.split_group(half, group_name=f"half-{number}-{rank % 2}")
            child.allreduce([total := torch.tensor([10**rank])]).wait()
            assert total.item() == sum(10**member for member in half)
        check_groups(groups)

    job.run(4, main)


def test_torchs_members_only_names_stay_in_agreement(job):
    def main(rank):
        rg.init_dist([(0, 1), (0, 2)])
        if rank > 0:
            rg.new_group([rank])
        group = dist.new_group([0, 1, 2], timedelta(seconds=20), use_local_synchronization=True)
        check_sum(group, range(3))
        return group.group_name

    assert len(set(job.run(3, main))) == 1


def test_the_flight_recorder_knows_our_groups(job):
    def main(rank):
        group = rg.init_dist(rg.Layout(tp=(0, 1)))["tp"].device_group
        check_sum(group, (0, 1))
        trace = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())
        assert tuple(trace["entries"][-1]["process_group"]) == (group.group_name, "tp")
        assert trace["pg_config"][group.group_name]["ranks"] == "[0, 1]"

    job.run(2, main, TORCH_FR_BUFFER_SIZE="100")


@CONNECT
def test_debug_detail_catches_a_mismatched_collective(job, connect):
    def main(rank):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        groups = rg.init_dist([(0, 1)], connect=connect)
        check_groups(groups)
        with pytest.raises(RuntimeError, match="Detected mismatch between collectives"):
            groups[0, 1].all_reduce(torch.ones(1 + rank))

    job.run(2, main)


@CONNECT
def test_single_groups_can_be_destroyed_in_any_order(job, connect):
    def main(rank):
        for order in itertools.permutations("abc"):
            groups = rg.init_dist(rg.Layout(a=(0, 1), b=(0, 1), c=(0, 1)), connect=connect)
            for gone, label in enumerate(order, 1):
                dist.destroy_process_group(groups[label].device_group)
                groups[label].device_group = None
                for other in order[gone:]:
                    check_sum(groups[other].device_group, (0, 1))
            check_sum(groups["a"].cpu_group, (0, 1))

    job.run(2, main)


@CONNECT
@pytest.mark.parametrize("use", ["send", "recv", "any_source", "monitored_barrier"])
def test_an_exchange_with_a_connected_peer_keeps_to_the_groups_timeout(job, connect, use):
    def main(rank):
        rg.init_dist([], connect=connect)
        group, tensor = rg.new_group(timeout=0.5), torch.ones(1)
        uses = {
            "send": lambda: dist.send(tensor, 0, group),
            "recv": lambda: dist.recv(tensor, 0, group),
            "any_source": lambda: dist.recv(tensor, None, group),
            "monitored_barrier": lambda: dist.monitored_barrier(group),
        }
        if rank == 1:
            with pytest.raises(RuntimeError, match="Timed out waiting 500ms"):
                uses[use]()
        dist.barrier()

    job.run(2, main, RANKGROUPS_STARTUP_TIMEOUT="60")
