"""NCCL communicators that are initialised at first use."""

import functools
import time
from datetime import timedelta

import gpu
import pytest
import torch
import torch.distributed as dist
from checks import all_are, check_sum, raised
from gpu import sizes
from torch.distributed.device_mesh import init_device_mesh

import rankgroups as rg

CUBE = rg.Mesh(dp=2, pp=2, tp=2)
SQUARE = rg.Mesh(sp=2, tp=2)


def use(group):
    check_sum(group, dist.get_process_group_ranks(group), gpu.device())


def test_a_lazy_world_leaves_a_cube_three_inits(gpu_job):
    def main(rank):
        groups = rg.init_dist(CUBE, lazy=["world"])
        connections = [g.connection for g in groups.report.groups if g.backend == "nccl"]
        assert connections == ["on_demand", "eager", "eager", "eager"]
        for group in groups:
            use(group.device_group)
        assert sizes() == [2, 2, 2]
        use(dist.group.WORLD)
        assert (sizes(), gpu.calls("split")) == ([2, 2, 2, 8], [])
        groups.destroy()

    gpu_job.run(8, main)


def test_only_what_is_used_is_initialised(gpu_job, nccl_class):
    def main(rank):
        groups = rg.init_dist(SQUARE, lazy=True)
        later = rg.new_group([0, 1, 2])
        assert sizes() == []
        if rank < 2:
            use(groups["tp"].device_group)
            use(groups["tp"].device_group)
        if rank < 3:
            use(later)
        assert sizes() == [2] * (rank < 2) + [3] * (rank < 3)
        # torch's own calls work on such a world.
        for group in init_device_mesh("cuda", (2, 2)).get_all_groups():
            use(group)
        groups.destroy()

    gpu_job.run(4, main, **nccl_class)


def test_a_member_that_misses_the_first_use_is_named(gpu_job):
    def main(rank):
        groups = rg.init_dist({"tp": (0, 1, 2)}, lazy=True, timeout=3, startup_timeout=3)
        if rank == 1:
            return groups["tp"].cpu_group.group_name
        with pytest.raises(RuntimeError) as error:
            use(groups["tp"].device_group)
        with pytest.raises(RuntimeError, match="first use has failed"):
            use(groups["tp"].device_group)
        assert sizes() == []
        return str(error.value)

    for message in gpu_job.run(3, main)[::2]:
        assert '2 of 3 ranks of the first use of group "tp" (0, 1, 2)' in message
        assert "rank 1: never arrived" in message


def test_a_routed_job_is_lazy_on_request_and_its_calls_wait_for_nobody(gpu_job):
    def main(rank):
        rg.install()
        dist.init_process_group("nccl", device_id=gpu.device())
        unused = dist.new_group([0, 1], use_local_synchronization=True) if rank == 0 else None
        halves = dist.split_group(split_ranks=[[0, 2], [1, 3]])
        mesh = init_device_mesh("cuda", (1, 4))
        assert (sizes(), unused is None) == ([], rank != 0)
        use(halves)
        use(mesh.get_group(1))
        assert (sizes(), gpu.calls("split")) == ([2, 4], [])
        dist.destroy_process_group()

    gpu_job.run(4, main, RANKGROUPS_LAZY="1")


def test_a_routed_first_use_is_as_patient_as_torchs(gpu_job):
    def main(rank):
        rg.install()
        dist.init_process_group("nccl", device_id=gpu.device())
        group = dist.new_group(timeout=timedelta(seconds=2))
        time.sleep(5 * rank)
        use(group)
        dist.destroy_process_group()

    gpu_job.run(2, main, RANKGROUPS_LAZY="1")


def test_the_first_use_may_come_in_a_compiled_function(gpu_job):
    def main(rank):
        groups = rg.init_dist({"tp": (0, 1)}, lazy=True)
        # torch 2.12 cannot trace dist.group.WORLD itself across a graph break.
        world = dist.group.WORLD
        tensor = torch.ones(1).to(gpu.device())
        untraceable = functools.partial(groups["tp"].device_group.allreduce, [tensor])

        @torch.compile(backend="eager")
        def step():
            use(world)
            # This runs between two graphs, where the tracer takes up every new Python frame.
            untraceable().wait()

        step()
        assert (sizes(), tensor.cpu().item()) == ([2, 2], 2)
        groups.destroy()

    gpu_job.run(2, main, imports_dynamo=True)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_communicator_with_several_ids_gets_them_all(gpu_job, lazy):
    def main(rank):
        with rg.init_dist([(4, 3, 2, 1)], lazy=lazy) as groups:
            use(dist.group.WORLD)
            for group in groups:
                use(group.device_group)

    gpu_job.run(5, main, TORCH_NCCL_RANKS_PER_ROOT="2", RANKGROUPS_RANKS_PER_STORE="2")


def test_members_must_agree_on_what_is_lazy(job):
    def main(rank):
        for bad, text in [("tp", "pass True, or a list"), (["tq"], "lazy names 'tq'")]:
            assert text in str(raised(rg.init_dist, rg.Mesh(tp=2), lazy=bad))
        return raised(rg.init_dist, rg.Mesh(tp=2), lazy=["tp"] * rank)

    all_are(job.run(2, main), rg.PlanMismatch, "lazy=['tp']")


def test_a_label_may_be_left_out(gpu_job):
    def main(rank):
        with rg.init_dist(SQUARE, lazy=["-tp"]):
            assert {each.label for each in rg.usage() if not each.connected} == {"world", "sp"}
        with rg.init_dist(SQUARE):
            assert {each.label for each in rg.usage() if not each.connected} == {"tp"}

    gpu_job.run(4, main, RANKGROUPS_LAZY="1,-world,-sp")


def test_a_lazy_group_passes_messages_as_an_eager_one_does(gpu_job, nccl_class):
    def exchange(rank, group):
        tensor = torch.tensor([float(rank)]).to(gpu.device())
        if rank == 0:
            dist.send(tensor, 2, group)
        elif rank == 2:
            dist.recv(tensor, 0, group)
            assert tensor.cpu().item() == 0

    def main(rank):
        groups = rg.init_dist({"pp": (0, 1, 2)}, lazy=True, startup_timeout=20, timeout=20)
        group = groups["pp"].device_group
        # Rank 1 waits elsewhere meanwhile.
        for _ in range(2):
            exchange(rank, group)
            groups["pp"].barrier()
        assert sizes() == [2] * (rank != 1)
        use(group)
        tensor = torch.tensor([float(rank)]).to(gpu.device())
        if rank == 0:
            dist.batch_isend_irecv([dist.P2POp(dist.isend, tensor, 1, group)])[0].wait()
        elif rank == 1:
            dist.recv(tensor, 0, group)
            assert tensor.cpu().item() == 0
        exchange(rank, group)
        assert sizes() == [2] * (rank != 1) + [3]
        groups.destroy()
        assert len(gpu.calls("destroy")) == len(sizes())

    gpu_job.run(3, main, **nccl_class)


def test_taking_a_lazy_groups_communicator_connects_it(gpu_job, nccl_class):
    def main(rank):
        with rg.init_dist({"ep": (0, 1)}, lazy=True) as groups:
            backend = groups["ep"].device_group._get_backend(gpu.device())
            if hasattr(backend, "_comm_ptr"):
                assert backend._comm_ptr() != 0
            else:
                backend.register_mem_pool(torch.cuda.MemPool())
            assert sizes() == [2]

    gpu_job.run(2, main, **nccl_class)


def test_warming_up_connects_in_an_order_that_forms_no_cycle(gpu_job, nccl_class):
    def main(rank):
        rg.init_dist([], lazy=True)
        made = {
            ranks: rg.new_group(ranks, group_desc="ring" if 0 in ranks else "far")
            for ranks in [(0, 1), (1, 2), (0, 2)]
        }
        error = raised(rg.warm_up, ["rign"])
        assert "warm_up names 'rign'; the labels that this rank knows are far, ring" in str(error)
        assert "pass a list of groups or labels" in str(raised(rg.warm_up, "ring"))
        # Each rank names first the group with its successor.
        ring = [tuple(sorted((rank, (rank + step) % 3))) for step in (1, 2)]
        rg.warm_up(["far"])
        assert sizes() == [2] * (rank != 0)
        rg.warm_up([made[ranks] for ranks in ring])
        assert sizes() == [2, 2]
        rg.warm_up()
        rg.warm_up()
        assert [(each.connected, each.operations) for each in rg.usage()] == [(True, 0)] * 3
        for ranks in sorted(ring):
            use(made[ranks])
        assert sizes() == [2, 2, 3]
        dist.destroy_process_group()

    gpu_job.run(3, main, **nccl_class)


def test_a_routed_job_warms_up_what_torch_leaves_lazy(gpu_job, nccl_class):
    def main(rank):
        rg.install()
        dist.init_process_group("nccl")
        group = dist.new_group()
        rg.warm_up()
        assert [call["device"] for call in gpu.calls("init")] == [str(gpu.device().index)] * 2
        use(group)
        assert sizes() == [2, 2]
        dist.destroy_process_group()

    gpu_job.run(2, main, sets_device=False, **nccl_class)


def test_a_member_that_misses_the_warm_up_is_named(gpu_job):
    def main(rank):
        rg.init_dist({"tp": (0, 1, 2)}, lazy=True, timeout=3, startup_timeout=3)
        if rank != 1:
            with pytest.raises(RuntimeError, match="rank 1: never arrived"):
                rg.warm_up(["tp"])

    gpu_job.run(3, main)


def test_no_message_overtakes_another_as_a_lazy_group_connects(gpu_job, nccl_class):
    def main(rank):
        groups = rg.init_dist({"pp": (0, 1, 2)}, lazy=True)
        group, tensors = (
            groups["pp"].device_group,
            [torch.tensor([n * (1.0 - rank)]) for n in range(4)],
        )
        tensors = [tensor.to(gpu.device()) for tensor in tensors]
        if rank == 0:
            dist.send(tensors[1], 1, group)
            dist.isend(tensors[2], 1, group)
        elif rank == 1:
            dist.recv(tensors[1], 0, group)
        use(group)
        if rank == 0:
            dist.batch_isend_irecv([dist.P2POp(dist.isend, tensors[3], 1, group)])[0].wait()
        elif rank == 1:
            dist.batch_isend_irecv([dist.P2POp(dist.irecv, tensors[2], 0, group)])[0].wait()
            dist.recv(tensors[3], 0, group)
            assert [tensor.cpu().item() for tensor in tensors] == [0, 1, 2, 3]
        groups.destroy()

    gpu_job.run(3, main, **nccl_class)


def test_torchs_own_split_connects_a_lazy_parent(gpu_job, nccl_class):
    def main(rank):
        with rg.init_dist([], lazy=True):
            use(dist.split_group(split_ranks=[[0, 1], [2, 3]]))
            assert (sizes(), len(gpu.calls("split"))) == ([4], 1)

    gpu_job.run(4, main, **nccl_class)


@pytest.mark.parametrize("end", ["destroy_process_group", "_abort_process_group"])
def test_a_lazy_group_that_has_ended_does_not_connect(gpu_job, nccl_class, end):
    def main(rank):
        with rg.init_dist({"tp": (0, 1)}, lazy=True) as groups:
            getattr(dist.distributed_c10d, end)(group := groups["tp"].device_group)
            with pytest.raises(RuntimeError, match="has been destroyed"):
                group.allreduce([torch.ones(1).to(gpu.device())])
            assert sizes() == []

    gpu_job.run(2, main, **nccl_class)
