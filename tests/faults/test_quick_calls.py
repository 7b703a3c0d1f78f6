"""Later calls, which first try the quick check-in."""

import os
import signal
import threading
import time
from datetime import timedelta

import gpu
import harness
import pytest
import torch.distributed as dist
from checks import all_are, check_sum, never_be_late, raised

import rankgroups as rg
from rankgroups._tools.bench.relay import relay

FURTHER_STORES = pytest.mark.parametrize("ranks_per_store", ["0", "2"])


def routed_world():
    rg.install()
    dist.init_process_group("gloo")
    dist.barrier()


@FURTHER_STORES
def test_a_routed_call_that_fails_is_counted_as_under_torch(job, ranks_per_store):
    def main(rank):
        routed_world()
        if rank == 2:
            harness.side_store().wait(["failed 0", "failed 1"])
        raised(dist.new_group, timeout=timedelta(seconds=2))
        harness.side_store().set(f"failed {rank}", "")
        check_sum(dist.new_group(), range(3))

    job.run(3, main, RANKGROUPS_RANKS_PER_STORE=ranks_per_store)


@pytest.mark.parametrize("routed", [True, False])
@pytest.mark.parametrize("failing", [[0, 1, 2], [0], [2]])
def test_a_call_that_fails_before_its_check_in_leaves_the_next_alone(job, routed, failing):
    def main(rank):
        routed_world()
        new_group = dist.new_group if routed else rg.new_group
        for _ in range(3):
            raised(new_group, backend="nccl" if rank in failing else "gloo")
            check_sum(new_group(), range(3))

    job.run(3, main, CUDA_VISIBLE_DEVICES="")


def test_a_store_without_libuv_serves_every_call(job):
    def main(rank):
        routed_world()
        for new_group in (dist.new_group, rg.new_group):
            check_sum(new_group(), range(3))

    job.let_rank_0_serve()
    job.run(3, main, USE_LIBUV="0")


def test_a_slow_call_leaves_no_thread_that_cannot_be_joined(job):
    def main(rank):
        routed_world()
        if rank == 0:
            raised(dist.new_group, timeout=timedelta(seconds=4))
        dist.barrier()
        return [thread.name for thread in threading.enumerate()]

    assert job.run(2, main) == [["MainThread"]] * 2


@pytest.mark.parametrize("victim", [0, 1])
def test_a_member_that_dies_early_in_a_call_is_named_long_before_the_deadline(job, victim):
    def main(rank):
        routed_world()
        if rank == victim:
            threading.Timer(0.6, os._exit, [0]).start()
        elif rank == 2:
            harness.side_store().wait(["dead"])
            # Any sooner, and the quick check-in would pass and the connections fail instead.
            time.sleep(2)
        return raised(dist.new_group)

    ranks = [job.start(main, rank, 3) for rank in range(3)]
    ranks.pop(victim).process.join(harness.DEADLINE)
    job.store.set("dead", "")
    all_are(harness.results(ranks), rg.PeerFailed, f"rank {victim} on", "died in")


def test_ctrl_c_in_a_quick_wait_reaches_the_peers(job):
    def main(rank):
        routed_world()
        if rank == 0:
            return raised(dist.new_group)
        if rank == 1:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 2)
            with pytest.raises(KeyboardInterrupt):
                dist.new_group()
        return harness.side_store().wait(["end"])

    ranks = [job.start(main, rank, 3, RANKGROUPS_RANKS_PER_STORE="2") for rank in range(3)]
    errors = harness.results(ranks[:1])
    job.store.set("end", "")
    harness.results(ranks[1:])
    all_are(errors, rg.PeerFailed, "rank 1 on", "KeyboardInterrupt")


@pytest.mark.parametrize(("setup", "most"), [("init_dist", 17), ("world", 11), ("routed", 26)])
def test_round_trips_on_an_nccl_cube(job, gpu_job, setup, most):
    def main(rank):
        os.environ["MASTER_PORT"] = str(ports[rank])
        never_be_late()
        if setup == "init_dist":
            groups = [group.device_group for group in rg.init_dist(rg.Mesh(dp=2, pp=2, tp=2))]
        else:
            rg.install()
            dist.init_process_group("nccl", device_id=gpu.device())
            pairs = [sorted([rank, rank ^ bit]) for bit in (1, 2, 4) if setup == "routed"]
            groups = list(map(dist.new_group, pairs))
        for group in groups:
            check_sum(group, dist.get_process_group_ranks(group), gpu.device())

    with relay(job.store.port, 8) as counter:
        ports = counter.ports
        gpu_job.run(8, main, TORCH_NCCL_DUMP_ON_TIMEOUT="0")
        assert max(counter.round_trips()) == most
