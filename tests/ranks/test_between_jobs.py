"""connect_group, for processes that belong to different jobs or to none."""

import os
import pickle
from datetime import timedelta

import gpu
import harness
import programs
import pytest
import torch
import torch.distributed as dist
from checks import all_are, baseline, check_sum, footprint, logged, raised
from torch.distributed import distributed_c10d as c10d

import rankgroups as rg
from rankgroups._torch import nccl_features


@pytest.fixture
def address():
    return f"tcp://127.0.0.1:{harness.free_port()}"


def exercise(group, device="cpu"):
    rank, size = group.rank(), group.size()
    total = torch.tensor([rank + 1.0]).to(device)
    dist.all_reduce(total, group=group)
    assert total.cpu().item() == size * (size + 1) / 2
    if device != "cpu":
        return
    tensor, gathered = torch.tensor([rank]), [None] * size
    dist.broadcast(tensor, src=size - 1, group=group)
    dist.all_gather_object(gathered, rank, group=group)
    assert (tensor.item(), gathered) == (size - 1, list(range(size)))
    if rank == 0:
        dist.send(torch.tensor([7]), dst=size - 1, group=group)
    elif rank == size - 1:
        assert (dist.recv(tensor, group=group), tensor.item()) == (0, 7)
    dist.barrier(group)


def as_torch_would(name, address, rank, size, backend):
    """The private call that other projects make for such a group."""
    # With this an older torch serves no store at any address.
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    store = dist.PrefixStore(name, next(dist.rendezvous(address, rank, size))[0])
    group, _ = c10d._new_process_group_helper(
        size, rank, [], dist.Backend(backend), store, name, timeout=timedelta(seconds=60)
    )
    c10d._world.pg_group_ranks[group] = {index: index for index in range(size)}
    return group


def test_it_needs_no_default_group_and_leaves_room_for_one(job, address):
    def main(rank):
        before = baseline()
        group = rg.connect_group("weights", address, rank=2 - rank, world_size=3)
        assert (dist.is_initialized(), group.group_name) == (False, "weights")
        exercise(group)
        dist.destroy_process_group(group)
        del group
        assert footprint() == before
        group = rg.connect_group("weights", address, rank=2 - rank, world_size=3)
        dist.init_process_group("gloo")
        check_sum(dist.new_group(), range(3))
        exercise(group)

    job.run(3, main)


def test_two_jobs_keep_their_worlds_beside_several_groups(address):
    def main(rank, first):
        lines = logged()
        groups = rg.init_dist(rg.Mesh(tp=2))
        everyone = rg.connect_group("all", address, rank=first + rank, world_size=4)
        if rank == 0:
            exercise(rg.connect_group("heads", address, rank=first // 2, world_size=2))
        exercise(everyone)
        check_sum(None, (0, 1))
        check_sum(dist.new_group(use_local_synchronization=True), (0, 1))
        check_sum(groups["tp"].device_group, (0, 1))
        assert not [line for line in lines if "has waited" not in line]

    with harness.Job() as trainer, harness.Job() as engine:
        ranks = [
            job.start(
                lambda r, f=first: main(r, f), rank, 2, **dict.fromkeys(names, f"job-{first}")
            )
            for names in [("RANKGROUPS_JOB_ID", "SLURM_JOB_ID")]
            for job, first in ((trainer, 0), (engine, 2))
            for rank in range(2)
        ]
        harness.results(ranks)


def test_it_may_share_the_store_of_a_job(job):
    def main(rank):
        rg.init_dist([])
        exercise(rg.connect_group("world", rank=1 - rank, world_size=2))
        exercise(rg.connect_group("given", rank=rank, world_size=2, store=harness.side_store()))
        check_sum(rg.new_group(), (0, 1))

    job.run(2, main)


def test_errors_count_the_groups_own_ranks(job, address):
    def main(rank):
        harness.gather_ranks()
        place = {"rank": 2 * rank, "startup_timeout": 3}
        absent = raised(rg.connect_group, "weights", address, world_size=4, **place)
        return absent, raised(rg.connect_group, "odd", address, rank=rank, world_size=2 + rank)

    absent, differing = zip(*job.run(2, main), strict=True)
    all_are(absent, rg.StartupTimeout, '2 of 4 ranks of connect_group "weights"')
    assert [error.missing_ranks for error in absent] == [[1, 3]] * 2
    all_are(differing, rg.PlanMismatch, "world_size=3")


def test_members_must_agree_on_the_backend(gpu_job, address):
    def main(rank):
        backend = ["nccl", "cpu:gloo,cuda:nccl"][rank]
        return raised(rg.connect_group, "odd", address, rank=rank, world_size=2, backend=backend)

    all_are(gpu_job.run(2, main), rg.PlanMismatch, "backend=nccl", "backend=gloo+nccl")


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_survivors_connect_again_with_any_size(job, address, victim, size):
    def connect(rank, size):
        return rg.connect_group("weights", address, rank=rank, world_size=size, timeout=40)

    def first(rank):
        group = connect(rank, 3)
        exercise(group)
        if rank == victim:
            os._exit(0)
        with pytest.raises(RuntimeError):
            dist.recv(torch.ones(1), src=victim, group=group)
        dist.destroy_process_group(group)
        if rank < size:
            exercise(connect(rank, size))

    ranks = [job.start(first, rank, 3) for rank in range(3)]
    ranks.pop(victim).process.join(harness.DEADLINE)
    fresh = [rank for rank in range(size) if rank in (victim, 3)]
    ranks += [job.start(lambda r: exercise(connect(r, size)), rank, 4) for rank in fresh]
    harness.results(ranks)


def test_bad_arguments_are_refused_at_once(job):
    def main(rank):
        alone = {"rank": 0, "world_size": 1, "store": dist.HashStore()}
        rg.connect_group("taken", **alone)
        for name, changes, text in [
            ("taken", {}, "already has a group named 'taken'"),
            ("0", {}, "name is '0'"),
            (None, {}, "name is None"),
            ("a", {"rank": -1}, "-1"),
            ("a", {"rank": None}, "rank is None"),
            ("a", {"backend": "mpi"}, "backend is 'mpi'"),
            ("a", {"backend": "glue"}, "backend is 'glue'"),
            ("a", {"backend": "nccl", "device": "cpu"}, "cannot run on cpu"),
            ("a", {"init_method": "tcp://127.0.0.1:1"}, "pass only one"),
            ("a", {"timeout": 0}, "timeout is 0"),
        ]:
            all_are([raised(rg.connect_group, name, **alone | changes)], rg.LayoutError, text)

    job.run(1, main)


@pytest.mark.parametrize("ours", [(0,), (1,), (0, 2)])
def test_without_a_check_in_it_meets_torchs_own_code(job, address, ours):
    def main(rank):
        if rank in ours:
            exercise(rg.connect_group("w", address, rank=rank, world_size=3, check_in=False))
        else:
            exercise(as_torch_would("w", address, rank, 3, "gloo"))

    job.run(3, main)


def test_without_a_check_in_a_receive_keeps_to_the_timeout_for_collectives(job, address):
    def main(rank):
        limits = {"timeout": 1, "startup_timeout": 1000}
        group = rg.connect_group("w", address, rank=rank, world_size=2, check_in=False, **limits)
        if rank == 0:
            with pytest.raises(RuntimeError, match="Timed out waiting 1000ms"):
                dist.recv(torch.zeros(1), 1, group=group)
        harness.gather_ranks()

    job.run(2, main)


@pytest.mark.parametrize(
    ("ranks", "size", "given", "missing"),
    [([0], 2, False, [1]), ([1], 3, False, [0]), ([0], 3, False, []), ([0, 2], 4, True, [1, 3])],
)
def test_without_a_check_in_it_keeps_its_deadline(job, address, ranks, size, given, missing):
    def main(rank):
        harness.gather_ranks(len(ranks))
        place = {"store": harness.side_store()} if given else {"init_method": address}
        place |= {"rank": rank, "world_size": size, "startup_timeout": 2, "check_in": False}
        return raised(rg.connect_group, "w", **place)

    errors = job.run(size, main, ranks)
    all_are(errors, rg.StartupTimeout, "within 2 s")
    assert [error.missing_ranks for error in errors] == [missing] * len(ranks)


@pytest.mark.parametrize("backend", [None, "cpu:gloo,cuda:nccl"])
def test_on_a_bound_world_it_never_splits(gpu_job, address, backend):
    def main(rank):
        dist.init_process_group("nccl", device_id=gpu.device())
        if rank:
            options = nccl_features.nccl_options(None, "", "", [], timedelta(minutes=1))
            if hasattr(options, "lazy_init"):
                options.lazy_init = True
            place = {"rank": rank - 1, "world_size": 2, "backend": backend}
            group = rg.connect_group("w", address, pg_options=options, **place)
            assert (gpu.sizes(), group.bound_device_id) == ([3, 2], gpu.device())
            exercise(group, gpu.device())
            if backend:
                exercise(group)
            dist.destroy_process_group(group)
        check_sum(None, range(3), gpu.device())
        assert gpu.calls("split") == []
        dist.destroy_process_group()

    gpu_job.run(3, main)


def test_without_a_check_in_a_bound_world_meets_torchs_own_nccl(gpu_job, address):
    def main(rank):
        torch.cuda.set_device(gpu.device())
        if rank:
            group = as_torch_would("w", address, 1, 2, "nccl")
        else:
            alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
            dist.init_process_group("nccl", device_id=gpu.device(), **alone)
            group = rg.connect_group("w", address, rank=0, world_size=2, check_in=False)
        exercise(group, gpu.device())
        assert (gpu.sizes()[-1], gpu.calls("split")) == (2, [])
        dist.destroy_process_group(group)

    gpu_job.run(2, main, sets_device=False)


@pytest.mark.any_torch
def test_the_examples_lose_an_engine_rank_name_it_and_go_on(address):
    def launch(ranks, script, *arguments):
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        master = ["--master-addr=127.0.0.1", f"--master-port={harness.free_port()}"]
        path = harness.ROOT / "examples" / script
        return programs.start(
            *launcher,
            *master,
            path,
            address,
            *arguments,
            fresh=True,
            GLOO_SOCKET_IFNAME="lo",
        )

    jobs = [launch(2, "trainer.py", "--patience=5"), launch(2, "engine.py", "--lose-rank=2")]
    try:
        assert "engine rank 1 has lost a peer\n" in iter(jobs[1].stdout.readline, "")
        assert "trainer: still without ranks [2]\n" in iter(jobs[0].stdout.readline, "")
        jobs.append(launch(1, "engine.py", "--first-rank=2"))
    finally:
        trainer, engine, *replacement = results = list(map(programs.finish, jobs))
    assert [result.returncode for result in results] == [0] * 3, trainer.stderr + engine.stderr
    assert "engine rank 1 has version 6" in engine.stdout
    assert "engine rank 2 has version 6" in replacement[0].stdout


def test_the_job_never_takes_it_for_a_group_of_its_own_ranks(job, address):
    def main(rank):
        from torch.distributed import _functional_collectives as functional
        from torch.distributed.device_mesh import DeviceMesh

        rg.init_dist([])
        mesh = DeviceMesh("cpu", [0, 1], _init_backend=False)
        mesh._dim_group_names = ["from an earlier job"]
        link = rg.connect_group("w", address, rank=rank // 2, world_size=2) if rank != 1 else None
        restored = pickle.loads(pickle.dumps(mesh))
        pair = dist.new_group([0, 1])
        rg.new_group([0, 1])
        if rank < 2:
            assert restored.get_group() is pair
            assert c10d._find_pg_by_ranks_and_tag("", [0, 1]) is pair
            assert functional.all_reduce(torch.tensor([rank + 1]), "sum", [0, 1]).item() == 3
        dist.barrier()
        if rank == 0:
            os._exit(0)
        if rank == 2:
            with pytest.raises(RuntimeError, match=r"closed|reset"):
                dist.all_reduce(torch.ones(1), group=link)

    harness.results([job.start(main, rank, 3) for rank in range(3)][1:])


@pytest.mark.parametrize(
    "env", [{}, {"GLOO_SOCKET_IFNAME": "lo,lo"}, {"RANKGROUPS_CONNECT": "on_demand"}], ids=str
)
def test_connecting_again_releases_peers_that_wait_in_the_old_group(job, address, env):
    def main(rank):
        group = rg.connect_group("w", address, rank=rank, world_size=2, timeout=1000)
        if rank == 0:
            with pytest.raises(RuntimeError):
                dist.barrier(group)
        dist.destroy_process_group(group)
        exercise(rg.connect_group("w", address, rank=rank, world_size=2))

    job.run(2, main, **env)


@pytest.mark.parametrize("name", ["default_pg", "a/b", "\N{GRINNING FACE}" * 1000], ids=range(3))
def test_an_odd_name_connects_and_leaves_routing_alone(job, address, name):
    def main(rank):
        exercise(rg.connect_group(name, address, rank=rank, world_size=2, backend="gloo"))
        rg.install()
        dist.init_process_group("gloo")
        check_sum(dist.new_group(), (0, 1))
        report = rg.routing_report()
        return report.world.routed and report.calls[0].routed

    assert job.run(2, main) == [True, True]


@pytest.mark.parametrize(
    ("name", "text"),
    [("x" * 1001, "1,001 characters"), (rg.group_name([0], 0), "names subgroups")],
    ids=range(2),
)
def test_a_name_that_would_fail_later_is_refused(address, name, text):
    with pytest.raises(rg.LayoutError, match=text):
        rg.connect_group(name, address, rank=0, world_size=1)
