"""NCCL with ranks that are late, stuck or oddly set up. These need the stand-in's switches."""

import os
import re
import time
from datetime import timedelta
from pathlib import Path

import gpu
import harness
import observe
import programs
import pytest
import torch
import torch.distributed as dist
from checks import all_are, check_sum, footprint, logged, raised

import rankgroups as rg
from rankgroups import _core
from rankgroups._torch import features

SQUARE = rg.Mesh(sp=2, tp=2)
ENGINES = {"init_dist": "native", "torch engine": "torch"}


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

    gpu_job.run(2, main, sets_device=False)


@pytest.mark.parametrize("entry_point", ["init_dist", "init_device_mesh"])
def test_a_device_that_the_program_has_set_stays(gpu_job, entry_point):
    def main(rank):
        # Rank 2 only asks about a GPU, which chooses none.
        torch.cuda.set_device([6, 0][rank]) if rank < 2 else torch.cuda.get_device_name()
        rg.init_dist([]) if entry_point == "init_dist" else rg.init_device_mesh("cuda", (3,))
        return torch.cuda.current_device(), dist.group.WORLD.bound_device_id.index

    assert gpu_job.run(3, main, sets_device=False) == [(6, 6), (0, 0), (5, 5)]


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


@pytest.mark.parametrize("entry_point", ["init_dist", "torch engine", "routed"])
def test_two_ranks_on_one_gpu_are_named_before_those_that_lost_them(
    gpu_job, nccl_class, entry_point
):
    def main(rank):
        os.environ["NCCL_HOSTID"] = "one-host"
        if rank in (1, 3):
            # nccl2 aborts after a failed init, and the others are then first to report.
            os.environ["STANDIN_STALL"] = "abort 1 3"
        device = torch.device("cuda", [4, 6, 5, 6][rank])
        if entry_point == "routed":
            rg.install()
            error = raised(dist.init_process_group, "nccl", device_id=device)
        else:
            error = raised(rg.init_dist, SQUARE, device=device, engine=ENGINES[entry_point])
        return error, str(error.__cause__)

    # Otherwise the others are still in the init when the call ends.
    peers_fail = gpu.is_nccl2(nccl_class) and not gpu.REAL_NCCL
    for rank, (error, own) in enumerate(gpu_job.run(4, main, sets_device=False, **nccl_class)):
        all_are([error], rg.PeerFailed, "It was in the NCCL init of the world.")
        first, _, second, *_ = str(error).splitlines()
        assert {first[:6], second.strip()[:6]} == {"rank 1", "rank 3"}
        assert "Duplicate GPU detected" in first
        assert "Duplicate GPU detected" in second
        if rank in (1, 3):
            assert ("Duplicate GPU" in own, "itself got" in str(error)) == (True, False)
        elif peers_fail:
            all_are([error], rg.PeerFailed, "Then ranks 0, 2 lost a peer", "itself got")
            assert "Connection closed" in own


def test_a_failed_init_of_a_later_group_names_that_group(gpu_job):
    def main(rank):
        dist.init_process_group("gloo")
        os.environ["NCCL_HOSTID"] = "one-host"
        if rank:
            return raised(rg.new_group, [1, 2], backend="nccl", device_id="cuda:4", group_desc="tp")
        return None

    errors = gpu_job.run(3, main)[1:]
    all_are(errors, rg.PeerFailed, "Duplicate GPU", 'NCCL init of group "tp" (1, 2)', "failed too")


EXITS_AFTER_A_FAILED_ID = """
import os, time, rankgroups as rg

class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(3)

if os.environ["RANK"] != "0":
    # The interpreter is still finalising when rank 0's store goes.
    slow = Slow()
try:
    rg.init_dist([], startup_timeout=200)
except rg.PeerFailed as error:
    print(error, flush=True)
    time.sleep(os.environ["RANK"] == "0")
"""


def test_peers_exit_cleanly_after_rank_0_could_not_make_the_id(gpu_job, job):
    job.let_rank_0_serve()
    ranks = []
    for rank, interface in enumerate(["absent0", "lo", "lo"]):
        place = {"RANK": str(rank), "LOCAL_RANK": str(rank + 3), "WORLD_SIZE": "3"}
        env = {**job.env, **gpu_job.env, **place, "NCCL_SOCKET_IFNAME": interface}
        ranks.append(programs.start("-c", EXITS_AFTER_A_FAILED_ID, **env))
    for result in list(map(programs.finish, ranks)):
        assert result.returncode == 0, result.stderr
        assert result.stdout.startswith("rank 0 on ")
        assert re.search("NCCL unique ID|no socket interface", result.stdout.splitlines()[0])


@pytest.mark.parametrize("call", ["init_process_group", "new_group"])
def test_a_routed_timeout_does_not_bound_the_init(gpu_job, job, call):
    def main(rank):
        rg.install()
        if rank:
            os.environ["STANDIN_STALL"] = f"init {1 if call == 'init_process_group' else 2} 7"
        harness.gather_ranks()
        short = {"timeout": timedelta(seconds=3)}
        if call == "init_process_group":
            group = dist.init_process_group("nccl", device_id=gpu.device(), **short)
        else:
            dist.init_process_group("nccl", device_id=gpu.device())
            group = dist.new_group(**short)
        check_sum(group, (0, 1), gpu.device())
        return features.timeout_of(group or dist.group.WORLD).seconds

    assert gpu_job.run(2, main, JOB_STORE_PORT=str(job.store.port)) == [3, 3]


@pytest.mark.parametrize("routed", [False, True])
def test_a_member_may_come_later_than_the_timeout(gpu_job, nccl_class, job, routed):
    def main(rank):
        lines, short = logged(), timedelta(seconds=2)
        if routed:
            rg.install()
            _core.set_seconds("first_log", 1)
        harness.gather_ranks()
        for call in (
            lambda: dist.init_process_group("nccl", timeout=short, device_id=gpu.device()),
            lambda: dist.new_group([0, 1], short),
            lambda: dist.split_group(None, [[0, 1]], short),
        ):
            time.sleep(4 * rank)
            group = call()
        # The first use may be slow on a busy machine.
        features.backend_of(group).set_timeout(timedelta(seconds=60))
        check_sum(group, (0, 1), gpu.device())
        return lines

    lines, _ = gpu_job.run(2, main, JOB_STORE_PORT=str(job.store.port), **nccl_class)
    for subject in ("init_process_group", "in group (0, 1)", "split_group") if routed else ():
        assert any(subject in line and "for rank 1" in line for line in lines), lines


def test_a_routed_call_still_names_an_absent_member_and_a_stuck_init(gpu_job):
    def main(rank):
        rg.install()
        dist.init_process_group("nccl", device_id=gpu.device())
        os.environ["RANKGROUPS_STARTUP_TIMEOUT"] = "2"
        absent = None if rank else raised(dist.new_group, [0, 2], timedelta(seconds=1))
        dist.distributed_c10d._world.group_count = 5
        dist.barrier()
        torch.cuda.synchronize()
        os.environ.update(RANKGROUPS_STARTUP_TIMEOUT="4", STANDIN_STALL=f"init 2 {25 * rank}")
        return absent, raised(dist.new_group, [0, 1], timedelta(seconds=2)) if rank < 2 else None

    (absent, stuck), *_ = gpu_job.run(3, main)
    all_are([absent], rg.StartupTimeout, "checked in within 2 s", "rank 2: never arrived")
    all_are([stuck], rg.StartupTimeout, "connected within 4 s", "in the NCCL init of group")


@pytest.mark.parametrize("engine", ["native", "torch"])
@pytest.mark.parametrize(("version", "kept"), [("22501", True), ("22606", True), ("22703", False)])
def test_an_old_nccl_finds_the_thread_of_its_non_blocking_init(gpu_job, engine, version, kept):
    def main(rank):
        with rg.init_dist([(0, 1)], engine=engine) as groups:
            # Time for the call's worker to end, if it does.
            footprint()
            check_sum(None, (0, 1), gpu.device())
            check_sum(groups[0, 1].device_group, (0, 1), gpu.device())
        return "rankgroups" in observe.thread_names()

    env = {"STANDIN_NCCL_VERSION": version, "TORCH_NCCL_USE_COMM_NONBLOCKING": "1"}
    assert gpu_job.run(2, main, **env) == [kept] * 2


def test_under_nccl_comm_id_our_calls_split_or_refuse(gpu_job):
    def main(rank):
        refusals = [raised(rg.init_dist, SQUARE, engine="native")]
        with rg.init_dist(SQUARE, lazy=True) as groups:
            assert groups.engine == "torch"
            assert "NCCL_COMM_ID" in groups.report.fallbacks[0]
            mesh = rg.init_device_mesh("cuda", (2, 2))
            for group in (*(own.device_group for own in groups), *mesh.get_all_groups()):
                check_sum(group, dist.get_process_group_ranks(group), gpu.device())
            refusals.append(raised(rg.new_group, [rank]))
            alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
            refusals.append(raised(rg.connect_group, "w", **alone))
            refusals.append(raised(rg.connect_group, "w", check_in=False, **alone))
            check_sum(rg.new_group(backend="gloo"), range(4))
        all_are(refusals, rg.LayoutError, "NCCL_COMM_ID is '127.0.0.1:", "unset it")
        return gpu.sizes(), len(gpu.calls("split"))

    address = f"127.0.0.1:{harness.free_port(for_nccl=True)}"
    assert gpu_job.run(4, main, NCCL_COMM_ID=address) == [([4], 8)] * 4


@pytest.mark.parametrize("script", ["mesh.py", "device_mesh.py"])
def test_the_examples_start_on_two_hosts(gpu_job, script):
    meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={harness.free_port()}"]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    env = {**gpu_job.env, "GLOO_SOCKET_IFNAME": "lo"}
    if script == "device_mesh.py":
        env |= {"RANKGROUPS_INSTALL": "1", "RANKGROUPS_REPORT": "1"}
    hosts = [
        programs.start(
            *launcher,
            f"--node-rank={host}",
            harness.ROOT / "examples" / script,
            fresh=False,
            **env,
            NCCL_HOSTID=f"host-{host}",
        )
        for host in range(2)
    ]
    results = [programs.finish(host, 200) for host in hosts]
    if any(result.returncode for result in results):
        pytest.fail("".join(result.stderr for result in results), pytrace=False)
    for rank in range(4):
        printed, tp = results[rank // 2].stdout, [rank & 2, rank | 1]
        if script == "mesh.py":
            assert f"rank {rank}: the sum over {tp} is {sum(tp)}" in printed
        else:
            assert f"rank {rank} on cuda:{rank % 2}: the sum over tp is {sum(tp)}" in printed
            assert "world built by rankgroups" in results[0].stderr
        log = Path(env["STANDIN_DIR"], f"calls.{rank}").read_text()
        assert set(re.findall(r"device=(\d)", log)) == {str(rank % 2)}
