"""What each rank is told when a start-up goes wrong, and what is left afterwards."""

import os
import re
import signal
import socket
import time

import harness
import pytest
import torch
import torch.distributed as dist
from checks import all_are, baseline, check_groups, check_sum, footprint, logged, raised
from tripwire import Tripwire

import rankgroups as rg
from rankgroups import _core

MESH = rg.Mesh(sp=2, tp=2)
# Far beyond the harness's deadline: a test that passes did not wait for it.
NEVER = 1000


@pytest.mark.parametrize("rank_0_serves", [False, True])
def test_an_absent_rank_is_named_on_every_rank(job, engine, rank_0_serves):
    def main(rank):
        lines = logged()
        before = baseline()
        harness.gather_ranks(3)
        error = raised(rg.init_dist, MESH, startup_timeout=3, engine=engine)
        assert footprint() == before
        assert not dist.is_initialized()
        assert any("waited" in line and "for rank 2. " in line for line in lines), lines
        return error

    if rank_0_serves:
        job.let_rank_0_serve()
    errors = job.run(4, main, ranks=[0, 1, 3])
    needs = 'rank 2: never arrived; groups "sp" (0, 2) and "tp" (2, 3) need it'
    all_are(errors, rg.StartupTimeout, "3 of 4 ranks", needs, "store at 127.0.0.1:")
    assert all(error.missing_ranks == [2] and error.retryable for error in errors)


@pytest.mark.parametrize(("rank_0_serves", "missing"), [(False, [0, 2]), (True, [0])])
def test_an_absent_leader_is_named(job, rank_0_serves, missing):
    if rank_0_serves:
        job.let_rank_0_serve()
    errors = job.run(4, lambda _: raised(rg.init_dist, MESH, startup_timeout=1.5), ranks=[1, 3])
    all_are(errors, rg.StartupTimeout, "never arrived")
    assert [error.missing_ranks for error in errors] == [missing] * 2


@pytest.mark.parametrize(
    ("odd", "ours", "theirs"),
    [
        ({"layout": [(0, 2)]}, "group (0, 1)", "group (0, 2)"),
        ({"layout": [(1, 0)]}, "group (0, 1)", "group (1, 0)"),
        ({"layout": rg.Layout(tp=(0, 1))}, "group (0, 1)", 'group "tp" (0, 1)'),
        ({"mixed": True}, "mixed=False", "mixed=True"),
        ({"connect": "on_demand"}, "connect=auto", "connect=on_demand"),
        ({"engine": "torch"}, "engine=native", "engine=torch"),
        ({"world_size": 4}, "world_size=3", "world_size=4"),
    ],
)
@pytest.mark.parametrize("rank_0_serves", [False, True])
def test_a_difference_is_shown_to_all_and_can_be_retried(job, odd, ours, theirs, rank_0_serves):
    def main(rank):
        before = baseline()
        error = raised(rg.init_dist, **{"layout": [(0, 1)], **(odd if rank == 2 else {})})
        assert error.retryable
        if not rank_0_serves:
            assert footprint() == before
        groups = rg.init_dist([(0, 1)])
        assert [g.device_group.group_name for g in groups] == [rg.group_name((0, 1), 0)][: 2 - rank]
        check_groups(groups)
        return error

    if rank_0_serves:
        job.let_rank_0_serve()
    all_are(
        job.run(3, main),
        rg.PlanMismatch,
        "rank 2 and rank 0 disagree",
        f"has {ours}",
        f"has {theirs}",
    )


def test_two_processes_that_claim_one_rank_are_named(job):
    ranks = [job.start(lambda _: raised(rg.init_dist, [], timeout=NEVER), r, 3) for r in (0, 1, 1)]
    pids = [f"pid {rank.process.pid}" for rank in ranks[1:]]
    all_are(harness.results(ranks), rg.PlanMismatch, "two processes claim rank 1", *pids)


def test_a_duplicate_that_comes_too_late_is_told_so(job):
    job.run(2, lambda _: check_groups(rg.init_dist([])))
    errors = job.run(2, lambda _: raised(rg.init_dist, [], startup_timeout=1), ranks=[1])
    all_are(errors, rg.StartupTimeout, "an earlier attempt, or a duplicate rank 1")


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize(
    ("cause", "text"), [("interface", "no-such-nic"), ("gpu", "device cuda:99 is not there")]
)
def test_a_local_failure_reaches_the_peers(job, failing, cause, text):
    def main(rank):
        if rank == failing and cause == "interface":
            os.environ["GLOO_SOCKET_IFNAME"] = "no-such-nic"
        device = "cuda:99" if rank == failing and cause == "gpu" else "cpu"
        harness.gather_ranks()
        time.sleep(0.5 * (rank == 2))
        return raised(rg.init_dist, [], device=device, timeout=NEVER)

    errors = job.run(3, main)
    assert text in str(errors.pop(failing))
    all_are(errors, rg.PeerFailed, f"rank {failing} on {socket.gethostname()}", text)


@pytest.mark.parametrize("interrupted", [0, 1])
def test_ctrl_c_ends_the_wait_and_tells_the_peers(job, engine, interrupted):
    def main(rank):
        try:
            return raised(rg.init_dist, [], timeout=NEVER, engine=engine)
        except KeyboardInterrupt:
            return "interrupted"

    ranks = [job.start(main, rank, 3) for rank in (0, 1)]
    job.store.wait(["rankgroups/status/0", "rankgroups/status/1"])
    ranks[interrupted].signal(signal.SIGINT)
    outcomes = harness.results(ranks)
    assert outcomes.pop(interrupted) == "interrupted"
    all_are(outcomes, rg.PeerFailed, f"rank {interrupted} on", "KeyboardInterrupt")


def test_ctrl_c_ends_the_wait_for_the_store(job):
    def main(rank):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        with pytest.raises(KeyboardInterrupt):
            rg.init_dist([], timeout=NEVER)

    job.let_rank_0_serve()
    job.run(2, main, ranks=[1])


def test_a_taken_port_is_named(job, engine):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        address = f"127.0.0.1:{squatter.getsockname()[1]}"
        errors = job.run(
            2,
            lambda _: raised(rg.init_dist, [], f"tcp://{address}", timeout=NEVER, engine=engine),
            [0],
        )
    all_are(errors, rg.Error, address, "Address already in use")


@pytest.mark.parametrize("phase", ["arrival", "check-in", "connect", "commit"])
@pytest.mark.parametrize("victim", [0, 2], ids=["leader", "follower"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "stop"])
def test_a_dead_or_stopped_rank_is_named_and_the_next_job_starts(job, phase, victim, number):
    def main(rank):
        harness.gather_ranks()
        error = raised(rg.init_dist, [(0, 1), (1, 2)], startup_timeout=1.5)
        assert not dist.is_initialized()
        return error

    with Tripwire(job.store.port) as wire:
        wire.hold_at(phase, lambda: struck.signal(number))
        struck = job.start(main, victim, 3, MASTER_PORT=str(wire.port))
        errors = job.run(3, main, ranks={0, 1, 2} - {victim})
    for error in errors:
        if isinstance(error, rg.StartupTimeout):
            assert error.missing_ranks == [victim], error
        else:
            all_are([error], rg.PeerFailed, f"rank {victim} on", "fell silent")
        connected = phase in ("connect", "commit") or (phase, victim) == ("check-in", 2)
        assert error.retryable == (not connected)
    struck.process.kill()

    def restarted(rank):
        time.sleep(0.2 * (rank == 0))
        check_groups(rg.init_dist([(0, 1), (1, 2)]))

    job.run(3, restarted)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "stop"])
def test_a_store_that_goes_is_named(job, number):
    def main(rank):
        harness.gather_ranks()
        if rank:
            harness.await_a_store_at(port)
        return raised(rg.init_dist, [], startup_timeout=2, connect="on_demand")

    job.let_rank_0_serve()
    port = int(job.env["MASTER_PORT"])
    with Tripwire(port) as wire:
        wire.hold_at("connect", lambda: (server.signal(number), wire.release()))
        server = job.start(main, 0, 3)
        ranks = [job.start(main, 1, 3), job.start(main, 2, 3, MASTER_PORT=str(wire.port))]
        errors = harness.results(ranks)
    for error, at in zip(errors, (port, wire.port), strict=True):
        all_are([error], rg.PeerFailed, f"store at 127.0.0.1:{at} on rank 0's host")


@pytest.mark.parametrize("value", [b"RGv1\xff\xff", b"\x80\x04cos\nsystem\n.", b"7"])
def test_a_foreign_head_is_an_error(job, value):
    job.store.set("rankgroups/world/head", value)
    errors = job.run(2, lambda _: raised(rg.init_dist, [], timeout=NEVER))
    all_are(errors, rg.PeerFailed, 'foreign value under "rankgroups/world/head"')


@pytest.mark.parametrize("offset", [5, 30], ids=["length", "content"])
def test_damaged_addresses_are_an_error(job, offset):
    def main(rank):
        # In a smaller call they would be on the roster, under its checksum.
        _core.PREFETCH_LIMIT = 1
        return raised(rg.init_dist, [], timeout=NEVER)

    def damage(data):
        if not (found := re.search(rb"/now/1.{8}RGv", data, re.S)):
            return data
        at = found.end() - 3 + offset
        return data[:at] + bytes([data[at] ^ 0x40]) + data[at + 1 :]

    with Tripwire(job.store.port) as wire:
        wire.alter = damage
        ranks = [job.start(main, 0, 2), job.start(main, 1, 2, MASTER_PORT=str(wire.port))]
        all_are(harness.results(ranks), rg.PeerFailed, "truncated or foreign value")


@pytest.mark.parametrize("dead", [0, 1])
def test_a_peer_that_dies_before_first_use_gives_a_bounded_error(job, dead):
    def main(rank):
        groups = rg.init_dist([(0, 1)], timeout=1, startup_timeout=30, connect="on_demand")
        if rank != dead:
            time.sleep(0.3)
            with pytest.raises(RuntimeError, match=r"closed by peer|reset by peer"):
                dist.recv(torch.zeros(1), dead)
            with pytest.raises(RuntimeError, match=r"closed by peer|reset by peer"):
                groups[0, 1].all_reduce(torch.zeros(1))

    job.run(2, main, deadline=30)


def test_an_on_demand_group_that_outlives_the_store_says_so(job):
    def main(rank):
        _core.PREFETCH_LIMIT = 2
        rg.init_dist([], connect="on_demand", timeout=20)
        check_sum(None, range(8))
        harness.gather_ranks()
        if rank == 0:
            os._exit(0)
        # The higher rank needs the address to dial, and the lower one to see if its peer lives.
        if rank in (1, 4):
            harness.await_the_stores_end()
            with pytest.raises(RuntimeError, match=rf"use of rank {5 - rank}.*store at 127.0.0.1"):
                dist.send(torch.zeros(1), 5 - rank)

    job.let_rank_0_serve()
    harness.results([job.start(main, rank, 8) for rank in range(8)][1:])
