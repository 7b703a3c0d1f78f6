"""Members that are stopped, killed or far from the store, at each of the store's answers."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import harness
import pytest
import torch.distributed as dist
from checks import all_are, check_sum, raised
from tripwire import Tripwire

import rankgroups as rg
from rankgroups._tools.bench.relay import relay

#: More answers than a member gets in a quick call, its handshake aside.
STEPS = range(1, 14)


def outcome_of(call):
    try:
        return call()
    except rg.Error as error:
        return error.with_traceback(None)


def strike_at(step, victim, entry_point, number, timeout, connect="eager"):
    """Each survivor's outcome, after the victim got this signal with the step-th answer."""

    def main(rank):
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        if entry_point == "new_group":
            rg.init_dist([], store=store, timeout=60, connect=connect)
        harness.gather_ranks()
        if rank == victim:
            harness.side_store().set("armed", "")
            harness.side_store().wait(["counting"])
        # A paused member's own deadline may be the first to pass, or the last.
        limit = timeout * (8 if rank == victim and step % 2 else 1)
        if entry_point == "new_group":
            made = outcome_of(lambda: rg.new_group(timeout=limit))
        else:
            made = outcome_of(
                lambda: rg.init_dist(
                    [(0, 2)], store=store, timeout=60, startup_timeout=limit, connect=connect
                )
            )
        if number == signal.SIGSTOP:
            side = harness.side_store()
            if side.add("ended", 1) == 3:
                side.set("all ended", "")
            side.wait(["all ended"])
            # The world that was there, or that has just been made, still works.
            if dist.is_initialized():
                check_sum(None, range(3))
        return made if isinstance(made, rg.Error) else "committed"

    with harness.Job() as job, Tripwire(job.store.port) as wire:
        ports = {victim: str(wire.port)}
        ranks = [
            job.start(main, r, 3, MASTER_PORT=ports.get(r, job.env["MASTER_PORT"]))
            for r in range(3)
        ]
        side = dist.TCPStore("127.0.0.1", job.store.port)
        side.wait(["armed"])
        wire.arm(step, lambda: ranks[victim].signal(number))
        side.set("counting", "")
        if number == signal.SIGKILL:
            return harness.results(ranks[:victim] + ranks[victim + 1 :])
        if wire.tripped.wait(5):
            time.sleep(timeout + 3.5)
            # On a busy machine the peers' deadlines began later.
            deadline = time.monotonic() + 30
            while side.add("ended", 0) < 2 and time.monotonic() < deadline:
                time.sleep(0.05)
            ranks[victim].signal(signal.SIGCONT)
        wire.disarm()
        return harness.results(ranks)


def at_every_step(*arguments):
    with ThreadPoolExecutor(7) as pool:
        return dict(
            zip(STEPS, pool.map(lambda step: strike_at(step, *arguments), STEPS), strict=True)
        )


@pytest.mark.parametrize(
    ("victim", "entry_point", "connect"),
    [
        (0, "new_group", "eager"),
        (2, "new_group", "eager"),
        (1, "new_group", "on_demand"),
        (0, "init_dist", "on_demand"),
        (2, "init_dist", "eager"),
    ],
)
def test_a_pause_at_any_step_splits_nothing_and_is_owned_up_to(victim, entry_point, connect):
    outcomes = at_every_step(victim, entry_point, signal.SIGSTOP, 2, connect)
    for step, each in outcomes.items():
        if "committed" in each:
            assert each == ["committed"] * 3, step
            continue
        assert [getattr(error, "missing_ranks", error) for error in each] == [[victim]] * 3, (
            step,
            each,
        )
        assert "was itself suspended" in str(each[victim]), step
    assert 2 <= sum("committed" in each for each in outcomes.values()) <= len(STEPS) - 2


@pytest.mark.parametrize("victim", [0, 2])
def test_a_death_after_signing_in_is_raised_long_before_the_deadline(victim):
    with ThreadPoolExecutor(7) as pool:
        steps = range(1, 8)
        outcomes = list(
            pool.map(lambda s: strike_at(s, victim, "new_group", signal.SIGKILL, 1000), steps)
        )
    failures = [each for each in outcomes if each != ["committed"] * 2]
    assert failures
    for each in failures:
        all_are(each, rg.PeerFailed, f"rank {victim} on")


def test_a_distant_store_is_not_blamed_for_an_absent_rank(job):
    with relay(job.store.port, 4, round_trip_seconds=0.5) as distant:
        ranks = [
            job.start(
                lambda _: raised(rg.init_dist, [], startup_timeout=8),
                r,
                4,
                MASTER_PORT=str(distant.ports[r]),
            )
            for r in (0, 1, 3)
        ]
        errors = harness.results(ranks)
    all_are(errors, rg.StartupTimeout, "rank 2: never arrived")
    assert [error.missing_ranks for error in errors] == [[2]] * 3


def test_a_rank_that_is_suspended_while_it_dials_does_not_blame_the_store(job):
    def main(rank):
        if rank == 1:
            harness.side_store().set("dialling", "")
        else:
            harness.side_store().wait(["resumed"])
        rg.init_dist([], startup_timeout=3)
        check_sum(None, range(2))

    job.let_rank_0_serve()
    ranks = [job.start(main, rank, 2) for rank in range(2)]
    job.store.wait(["dialling"])
    time.sleep(0.3)
    ranks[1].signal(signal.SIGSTOP)
    time.sleep(5)
    ranks[1].signal(signal.SIGCONT)
    job.store.set("resumed", "")
    harness.results(ranks)


def test_threads_take_turns_over_one_rank_set_and_not_over_others(job):
    def main(rank):
        rg.init_dist([])
        pairs = [pair for pair in [(0, 1), (1, 2), (0, 2)] if rank in pair]
        # Each rank begins with another pair, which would be a cycle without threads.
        asked = [*pairs[:: 1 if rank != 2 else -1], *[range(3)] * 4, *[[rank]] * 8]
        with ThreadPoolExecutor(len(asked)) as pool:
            groups = sorted(pool.map(rg.new_group, asked), key=lambda group: group.group_name)
        for group in groups:
            check_sum(group, dist.get_process_group_ranks(group))
        return len({group.group_name for group in groups})

    assert job.run(3, main) == [14] * 3
