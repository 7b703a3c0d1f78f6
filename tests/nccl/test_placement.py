"""Which GPU each rank ends up on. torch's calls are compared with stock torch, and our own with
the rule in docs/api.md. Every pair of choices runs here, and `make test-placement` runs them all.
"""

import itertools
import os
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import gpu
import pytest
import torch
import torch.distributed as dist
from checks import check_sum
from torch.distributed.device_mesh import init_device_mesh

import rankgroups as rg
from rankgroups._build import cache
from rankgroups._tools.launch import RankFailed, RanksHung

SIZE = 4
EVERY_CASE = os.environ.get("RANKGROUPS_TEST_PLACEMENTS") == "all"

pytestmark = [
    pytest.mark.skipif(gpu.REAL, reason="it needs the stand-in's hosts of eight GPUs"),
    pytest.mark.timeout(1800 if EVERY_CASE else 600),
]


class Case(NamedTuple):
    entry: str
    lazy: bool
    has_module: bool
    device: str
    launcher: str
    sees_all: bool


def torchs_world(device):
    dist.init_process_group("nccl", device_id=device)
    return [dist.group.WORLD]


def torchs_groups(device):
    yield torchs_world(device)
    yield [dist.new_group([0, 3]), dist.new_group([1, 2, 3]), dist.new_group([2])]


def torchs_split(device):
    yield torchs_world(device)
    # torch splits only a bound world.
    yield [dist.group.WORLD.bound_device_id and dist.split_group(split_ranks=[[0, 3], [1, 2]])]


def torchs_mesh(device):
    """Without a device to give, it lets the mesh make the world."""
    if device:
        yield torchs_world(device)
    yield [*init_device_mesh("cuda", (2, 2)).get_all_groups(), dist.group.WORLD]


def torchs_fsdp(device):
    from torch.distributed.fsdp import fully_shard

    yield torchs_world(device)
    yield fully_shard(torch.nn.Linear(4, 4, device="meta")).weight.device_mesh.get_all_groups()


def our_mesh(device, place, **options):
    groups = rg.init_dist(rg.Mesh(sp=2, tp=2), device=device, **place, **options)
    return [dist.group.WORLD, *(group.device_group for group in groups)]


def our_device_mesh(device, place):
    if device:
        rg.init_dist([], device=device, **place)
    os.environ.update({name.upper(): str(value) for name, value in place.items()})
    return [*rg.init_device_mesh("cuda", (2, 2)).get_all_groups(), dist.group.WORLD]


def our_groups(device, place):
    rg.init_dist([], device=device, **place)
    return [rg.new_group([0, 3]), rg.new_group([1, 2, 3]), rg.new_group([2])]


def torchs_groups_in_our_world(device, place):
    rg.init_dist([], device=device, **place)
    mesh = init_device_mesh("cuda", (2, 2))
    return [*mesh.get_all_groups(), dist.new_group([1, 2, 3]), dist.group.WORLD]


def our_group_between_jobs(device, place):
    rank = int(os.environ["STANDIN_RANK"])
    dist.init_process_group("gloo", rank=rank, world_size=SIZE)
    store = dist.PrefixStore("apart", dist.distributed_c10d._get_default_store())
    apart = {"rank": SIZE - 1 - rank, "world_size": SIZE, "store": store}
    return [rg.connect_group("apart", backend="nccl", device=device, **apart)]


TORCHS = {
    "new_group": torchs_groups,
    "split_group": torchs_split,
    "DeviceMesh": torchs_mesh,
    "fully_shard": torchs_fsdp,
}
OURS = {
    "init_dist": our_mesh,
    "torch engine": lambda *arguments: our_mesh(*arguments, engine="torch"),
    "init_device_mesh": our_device_mesh,
    "our new_group": our_groups,
    "torch after init_dist": torchs_groups_in_our_world,
    "connect_group": our_group_between_jobs,
}
CHOICES = (
    [*TORCHS, *OURS],
    [False, True],
    [True, False],
    ["given", "set", "open"],
    ["torchrun", "srun", "mpirun", "spawn"],
    [True, False],
)


def pairs_in(case):
    return set(itertools.combinations(enumerate(case), 2))


def cases():
    every = list(itertools.starmap(Case, itertools.product(*CHOICES)))
    pairs = {case: pairs_in(case) for case in every}
    uncovered, chosen = set().union(*pairs.values()), []
    while uncovered:
        chosen.append(max(every, key=lambda case: len(pairs[case] & uncovered)))
        uncovered -= pairs[chosen[-1]]
    return every if EVERY_CASE else chosen


def be_launched(case, rank):
    """Sets the launcher's variables. Returns the local rank's device, and another."""
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    batch_script = {"SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NTASKS": 1}
    if case.launcher == "torchrun":
        host, local = divmod(rank, 2)
        env = {**batch_script, "RANK": rank, "LOCAL_RANK": local, "WORLD_SIZE": SIZE}
    elif case.launcher == "srun":
        local, host = divmod(rank, 2)
        env = {"SLURM_PROCID": rank, "SLURM_LOCALID": local, "SLURM_NTASKS": SIZE}
    elif case.launcher == "mpirun":
        host, local = (0, 0) if rank == 0 else (1, rank - 1)
        own = {"RANK": rank, "LOCAL_RANK": local, "SIZE": SIZE}
        env = batch_script | {f"OMPI_COMM_WORLD_{name}": value for name, value in own.items()}
    else:
        host, local, env = 0, rank, batch_script
    env["NCCL_HOSTID"] = f"host-{host}"
    if not case.sees_all:
        env["CUDA_VISIBLE_DEVICES"] = 6 - local
    env["RANKGROUPS_LAZY"] = int(case.lazy)
    if not case.has_module:
        env |= {"RANKGROUPS_NO_COMPILE": 1, "RANKGROUPS_CACHE_DIR": os.environ["STANDIN_DIR"]}
        cache.SHARED = Path(os.environ["STANDIN_DIR"])
    os.environ.update({name: str(value) for name, value in env.items()})
    warnings.simplefilter("ignore")
    indices = (local, 7 - local) if case.sees_all else (0, 0)
    by_launcher, other = (torch.device("cuda", index) for index in indices)
    if case.device == "set":
        torch.cuda.set_device(other)
    return by_launcher, other


def snapshot(groups):
    """Taking it initialises nothing."""
    is_initialized = torch.cuda.is_initialized()
    devices = range(torch.cuda.device_count())
    return {
        "initialized": is_initialized,
        "current": torch.cuda.current_device() if is_initialized else None,
        "bound": [group.bound_device_id for group in groups],
        "contexts": set(filter(torch._C._cuda_hasPrimaryContext, devices)),
        "inits": {int(call["device"]) for call in gpu.calls("init") + gpu.calls("split")},
    }


def use(groups, device):
    """A barrier comes first, since it has no tensor to take a device from."""
    for group in groups:
        # In an unbound group stock torch guesses one from the rank, and then fails.
        if group.bound_device_id is not None:
            dist.barrier(group)
    for group in groups:
        total = torch.ones(1).to(group.bound_device_id or device)
        dist.all_reduce(total, group=group)
        assert total.cpu().item() == group.size()
    return snapshot(groups)


def members(groups):
    return [group for group in groups if isinstance(group, dist.ProcessGroup)]


def run_torchs(case, routed):
    """Each rank's snapshots, or ``None`` if the job fails."""

    def main(rank):
        by_launcher, other = be_launched(case, rank)
        # As such programs do. torch reads no other launcher's variables.
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(SIZE))
        if routed:
            rg.install()
        groups, seen = [], []
        for made in TORCHS[case.entry](other if case.device == "given" else None):
            groups += members(made)
            seen.append(snapshot(groups))
        seen.append(use(groups, by_launcher if case.device == "open" else other))
        if routed:
            report = rg.routing_report()
            assert all(call.routed for call in (report.world, *report.calls, *report.splits))
            assert ("rankgroups._nccl" in sys.modules) == case.has_module
        dist.destroy_process_group()
        return seen

    try:
        return gpu.run_ranks(SIZE, main)
    except RankFailed as error:
        # A mesh selects LOCAL_RANK even where each process sees one GPU.
        if "invalid device ordinal" not in str(error) or isinstance(error, RanksHung):
            raise AssertionError(f"{case}, routed={routed}") from error
        return None


def run_ours(case):
    def main(rank):
        by_launcher, other = be_launched(case, rank)
        place = {"rank": rank, "world_size": SIZE} if case.launcher == "spawn" else {}
        groups = members(OURS[case.entry](other if case.device == "given" else None, place))
        device = by_launcher if case.device == "open" else other
        seen = device, snapshot(groups), use(groups, device)
        dist.destroy_process_group()
        return seen

    try:
        return gpu.run_ranks(SIZE, main)
    except RankFailed as error:
        raise AssertionError(str(case)) from error


def launch(gpu_job, env, function):
    return gpu_job.launch(function, timeout=1700 if EVERY_CASE else 580, **env)


@pytest.mark.parametrize("entry", TORCHS)
def test_a_routed_job_is_placed_as_on_stock_torch(gpu_job, nccl_class, entry):
    own = [case for case in cases() if case.entry == entry]

    def stock_twin(case):
        return case._replace(lazy=False, has_module=True)

    def run_all():
        if entry == "fully_shard":
            gpu.import_dynamo()
        stock = {twin: run_torchs(twin, False) for twin in set(map(stock_twin, own))}
        return [(case, stock[stock_twin(case)], run_torchs(case, True)) for case in own]

    for case, stock, routed in launch(gpu_job, nccl_class, run_all):
        assert (routed is None) == (stock is None), case
        assert stock or (case.launcher, case.sees_all) == ("torchrun", False), case
        for theirs, ours in zip(stock or (), routed or (), strict=True):
            # Until their first use, lazy groups may have done less.
            for expected, seen in zip(theirs[:-1], ours[:-1], strict=True):
                for topic in ("contexts", "inits") if case.lazy else ():
                    assert seen[topic] <= expected[topic], case
                    seen[topic] = expected[topic]
            assert ours == theirs, case


@pytest.mark.parametrize("entry", OURS)
def test_our_own_calls_follow_the_documented_rule(gpu_job, nccl_class, entry):
    own = [case for case in cases() if case.entry == entry]
    for case, ranks in launch(gpu_job, nccl_class, lambda: [(c, run_ours(c)) for c in own]):
        for device, made, used in ranks:
            selects = entry != "connect_group" or case.device == "set"
            assert (made["initialized"], made["current"]) == (
                (True, device.index) if selects else (False, None)
            ), case
            assert set(made["bound"]) == {device}, case
            assert used["inits"] == {device.index}, case
            assert made["contexts"] | used["contexts"] == {device.index}, case


@pytest.mark.parametrize("is_bound", [False, True])
def test_a_routed_world_that_torch_builds_leaves_the_gpu_to_the_mesh(gpu_job, is_bound):
    def main(rank):
        from rankgroups._adapters import routing
        from rankgroups._build import loader

        loader._load = lambda module: "it is not there"
        routing.switch_on()
        dist.init_process_group("nccl", device_id=gpu.device() if is_bound else None)
        assert (rg.routing_report().world.routed, torch.cuda.is_initialized()) == (True, False)
        check_sum(init_device_mesh("cuda", (2,)).get_group(), (0, 1), "cuda")
        assert snapshot([])["contexts"] == {gpu.device().index} == {torch.cuda.current_device()}

    gpu_job.run(2, main, sets_device=False)


def test_ranks_spawned_under_torchrun_do_not_take_its_local_rank(gpu_job):
    def main(rank):
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        with rg.init_dist([], rank=rank, world_size=3) as groups:
            return groups.report.device

    assert gpu_job.run(3, main, sets_device=False) == ["cuda:0", "cuda:1", "cuda:2"]


@pytest.mark.parametrize("sets_device", [False, True])
def test_our_nccl_groups_in_a_gloo_world_are_on_the_ranks_device(gpu_job, sets_device):
    def main(rank):
        dist.init_process_group("gloo")
        mesh = rg.init_device_mesh("cuda", (2,), backend_override={0: "nccl"})
        for group in (rg.new_group(backend="nccl"), mesh.get_group()):
            check_sum(group, (0, 1), gpu.device())
        seen = snapshot([])
        assert seen["inits"] == seen["contexts"] == {gpu.device().index}

    gpu_job.run(2, main, sets_device=sets_device)


@pytest.mark.parametrize(("backend", "kind"), [("gloo", "cuda"), ("cpu:gloo,cuda:nccl", "cpu")])
def test_our_mesh_in_a_world_of_another_kind_selects_what_torchs_does(gpu_job, backend, kind):
    def run(make):
        def main(rank):
            os.environ["LOCAL_RANK"] = str(rank + 3)
            dist.init_process_group(backend)
            make(kind, (2, 1))
            return snapshot([])["initialized"], snapshot([])["current"]

        return gpu.run_ranks(2, main)

    theirs, ours = gpu_job.launch(lambda: [run(init_device_mesh), run(rg.init_device_mesh)])
    assert ours == theirs == ([(True, 3), (True, 4)] if kind == "cuda" else [(False, None)] * 2)


def test_a_group_of_one_rank_leaves_the_current_device_alone(gpu_job):
    def main(rank):
        groups = rg.init_dist([(rank,) for rank in range(2)])
        torch.cuda.set_device(1)
        check_sum(groups[(rank,)].device_group, (rank,), gpu.device())
        assert (torch.cuda.current_device(), snapshot([])["inits"]) == (1, {gpu.device().index})

    gpu_job.run(2, main)


def test_ranks_that_pals_deals_round_robin_each_get_a_gpu(gpu_job):
    def main(rank):
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"):
            del os.environ[name]
        place = {
            "PMI_RANK": rank,
            "PMI_SIZE": 4,
            "PMI_LOCAL_RANK": rank // 2,
            "NCCL_HOSTID": rank % 2,
        }
        os.environ.update({name: str(value) for name, value in place.items()})
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
        with rg.init_dist([]) as groups:
            return groups.report.device

    assert gpu_job.run(4, main, sets_device=False) == ["cuda:0", "cuda:0", "cuda:1", "cuda:1"]
