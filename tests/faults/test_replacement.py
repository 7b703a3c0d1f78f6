"""A new process takes a dead rank's place."""

import os
import signal
import sys
from datetime import timedelta

import harness
import lives
import pytest
import torch
import torch.distributed as dist
from checks import SPLITS_ON_CPU, all_are, check_sum, meet, raised
from lives import die

import rankgroups as rg
from rankgroups._calls import building

SIZE = 4


def start_routed():
    rg.install()
    dist.init_process_group("gloo")
    for ranks in ([0, 1], [2, 3], [0, 1], [0, 2], [1, 2, 3], [1]):
        dist.new_group(ranks)
    if SPLITS_ON_CPU:
        dist.split_group(split_ranks=[[0, 3], [1, 2]])
    dist.new_group([0, 3])


def start_ours():
    rg.init_dist(rg.Mesh(sp=2, tp=2))
    rg.init_dist([(0, 1)])
    rg.new_group([1, 2, 3], group_desc="late")


def use_all():
    for group in dist.distributed_c10d._world.pg_map:
        check_sum(group, dist.get_process_group_ranks(group))


def die_after_the_hand_over():
    rebuild = building.rebuild
    building.rebuild = lambda *arguments: (rebuild(*arguments), die())


def notice_the_death():
    def work():
        while True:
            dist.barrier()

    with pytest.raises(RuntimeError):
        work()
    rg.abort()


def first_life(start, victims, then):
    def main(rank):
        start()
        use_all()
        # The new process will not make these.
        for _ in range(2):
            passing = dist.new_group() if start is start_routed else rg.new_group()
            # As under torch, a peer may still be connecting.
            dist.barrier()
            dist.destroy_process_group(passing)
        harness.gather_ranks()
        if rank in victims:
            die()
        notice_the_death()
        return then(rank)

    return main


def carry_on(start):
    def main(rank):
        new = rg.resume(startup_timeout=40)
        use_all()
        for _ in range(2):
            check_sum(dist.new_group() if start is start_routed else rg.new_group(), range(SIZE))
        if SPLITS_ON_CPU and start is start_routed:
            check_sum(dist.split_group(split_ranks=[[0, 1], [2, 3]]), [rank & 2, rank | 1])
        with rg.suspended():
            pass
        use_all()
        harness.side_store().set(f"finished {rank}", "")
        harness.side_store().wait([f"finished {peer}" for peer in range(SIZE)])
        return new

    return main


def second_life(start):
    def main(rank):
        start()
        return carry_on(start)(rank)

    return main


def start_all(job, function, victims, **env):
    """The survivors, once the victims have died."""
    ranks = [job.start(function, rank, SIZE, **env) for rank in range(SIZE)]
    assert [ranks[rank].exit_status(60) for rank in victims] == [-signal.SIGKILL] * len(victims)
    return [each for each in ranks if each.rank not in victims]


@pytest.mark.parametrize("start", [start_routed, start_ours])
@pytest.mark.parametrize(
    ("victims", "setting"),
    [
        ([2], ""),
        ([0], ""),
        ([1, 2], "on demand"),
        ([0], "rank 0 serves"),
        ([3], "rank 0 serves"),
        ([1], "further stores"),
    ],
)
def test_new_processes_join_the_survivors(job, start, victims, setting):
    if setting == "rank 0 serves":
        job.let_rank_0_serve()
    env = {
        "RANKGROUPS_CONNECT": "on_demand" if setting == "on demand" else "",
        "RANKGROUPS_RANKS_PER_STORE": "2" if setting == "further stores" else "",
    }
    ranks = start_all(job, first_life(start, victims, carry_on(start)), victims, **env)
    ranks += [job.start(second_life(start), rank, SIZE, **env) for rank in victims]
    assert harness.results(ranks) == [victims] * SIZE


def test_whoever_is_still_missing_is_named(job):
    def survive(rank):
        error = raised(rg.resume, startup_timeout=3)
        assert all(each.suspended for each in rg.usage())
        harness.side_store().set(f"failed {rank}", "")
        return error.missing_ranks, carry_on(start_ours)(rank)

    ranks = start_all(job, first_life(start_ours, [2], survive), [2])
    job.store.wait([f"failed {each.rank}" for each in ranks])
    new = job.start(second_life(start_ours), 2, SIZE)
    assert harness.results([*ranks, new]) == [([2], [2])] * 3 + [[2]]


@pytest.mark.parametrize("dies", ["the new process", "a survivor"])
def test_a_death_during_a_recovery_takes_another(job, dies):
    def survive(rank):
        if rank == 3 and dies == "a survivor":
            die_after_the_hand_over()
        error = raised(rg.resume, startup_timeout=8)
        harness.side_store().set(f"failed {rank}", "")
        return error, carry_on(start_routed)(rank)

    def fail(rank):
        if dies == "a survivor":
            return start_routed(), raised(rg.resume)
        rg.install()
        dist.init_process_group("gloo")
        dist.new_group([0, 1])
        die()

    ranks = start_all(job, first_life(start_routed, [1], survive), [1])
    job.start(fail, 1, SIZE).exit_status(60)
    gone = [1, 3] if dies == "a survivor" else [1]
    ranks = [each for each in ranks if each.rank not in gone]
    job.store.wait([f"failed {each.rank}" for each in ranks])
    new = [job.start(second_life(start_routed), rank, SIZE) for rank in gone]
    outcomes = harness.results([*ranks, *new])
    assert outcomes[len(ranks) :] == [gone] * len(gone)
    assert [told for _, told in outcomes[: len(ranks)]] == [gone] * len(ranks)
    for error, _ in outcomes[: len(ranks)]:
        # A death while its peer is still connecting is found before the deadline.
        assert f"rank {gone[-1]}" in str(error) or gone[-1] in error.missing_ranks
        assert set(getattr(error, "missing_ranks", ())) <= set(gone), error


@pytest.mark.parametrize(
    ("action", "text"),
    [
        (lambda: (dist.new_group([0, 1, 2]), rg.resume()), "still wait for it to make group"),
        (lambda: dist.all_reduce(torch.ones(1)), "rank 1 ran an operation while the other"),
        (rg.resume, "rank 1 called resume while the other"),
        (sys.exit, "rank 1 exited while the other ranks still wait for it to make group"),
    ],
    ids=["other group", "collective", "resume", "exit"],
)
def test_a_replacement_that_strays_fails_all_at_once(job, action, text):
    def survive(rank):
        error = raised(rg.resume, startup_timeout=300)
        assert all(each.suspended for each in rg.usage())
        return error

    def stray(rank):
        rg.install()
        dist.init_process_group("gloo")
        with pytest.raises((RuntimeError, SystemExit)) as error:
            action()
        assert text in str(error.value) or action is sys.exit

    ranks = start_all(job, first_life(start_routed, [1], survive), [1])
    *errors, _ = harness.results([*ranks, job.start(stray, 1, SIZE)], 60)
    all_are(errors, rg.PeerFailed, text)


def test_a_replacement_with_another_layout_is_refused(job):
    def survive(rank):
        return raised(rg.resume)

    ranks = start_all(job, first_life(start_ours, [3], survive), [3])
    new = job.start(lambda _: raised(rg.init_dist, rg.Mesh(tp=4)), 3, SIZE)
    all_are(harness.results([*ranks, new]), rg.PlanMismatch, "rank 3 and rank 0 disagree")


def test_a_process_that_has_been_replaced_cannot_come_back(job):
    def main(rank):
        rg.init_dist([])
        harness.gather_ranks()
        if rank == 1:
            harness.side_store().wait(["replaced"])
        rg.abort()
        if rank == 0:
            assert rg.resume() == [1]
            rg.abort()
            harness.side_store().set("replaced", "")
        return os.getpid(), raised(rg.resume)

    ranks = [job.start(main, rank, 2) for rank in range(2)]
    job.store.wait(["all gathered"])
    new = job.start(lambda _: (rg.init_dist([]).engine, rg.resume()), 1, 2)
    (_, survivors), (pid, own), _ = harness.results([*ranks, new])
    all_are([survivors, own], rg.PlanMismatch, f"pid {pid}, has come back", "End that process")


def test_a_new_rank_is_reported_after_a_recovery_that_failed_late(job):
    def start():
        rg.init_dist([])
        rg.new_group([0, 1])

    def main(rank):
        start()
        harness.gather_ranks(3)
        if rank == 1:
            die()
        rg.abort()
        if rank == 2:
            die_after_the_hand_over()
        raised(rg.resume, startup_timeout=5)
        store().set("failed", "")
        return rg.resume()

    def first_replacement(rank):
        start()
        raised(rg.resume, startup_timeout=5)
        store().wait(["failed"])
        return rg.resume()

    store = harness.side_store
    ranks = [job.start(main, rank, 3) for rank in range(3)]
    ranks[1].exit_status(60)
    ranks[1] = job.start(first_replacement, 1, 3)
    job.store.wait(["failed"])
    ranks[2] = job.start(lambda _: (start(), rg.resume())[1], 2, 3)
    assert harness.results(ranks) == [[1, 2]] * 3


@pytest.mark.parametrize("history", ["made again", "made again, routed", "layout", "listed"])
def test_a_replacement_meets_the_groups_that_are_left(job, history):
    def start():
        if "routed" in history:
            rg.install()
            dist.init_process_group("gloo")
            return None, dist.new_group(), dist.new_group()
        return rg.init_dist(rg.Layout(a=[(0, 1)]))["a"].device_group, rg.new_group(), None

    def finish(group):
        assert rg.resume() == [1]
        with rg.suspended():
            pass
        check_sum(group, [0, 1])
        check_sum(dist.new_group() if "routed" in history else rg.new_group(), [0, 1])

    def main(rank):
        first, group, _ = start()
        dist.barrier()
        if "made again" in history:
            dist.destroy_process_group(group)
            group = dist.new_group() if "routed" in history else rg.new_group()
        elif history == "layout":
            dist.destroy_process_group(first)
        dist.barrier()
        harness.gather_ranks()
        if rank == 1:
            die()
        rg.abort([dist.group.WORLD] if history == "listed" else None)
        finish(group)

    def replacement(rank):
        first, group, later = start()
        if history == "layout":
            with pytest.raises(dist.DistBackendError, match="other members have destroyed group"):
                check_sum(first, [0, 1])
        finish(later or group)

    survivor, victim = (job.start(main, rank, 2) for rank in range(2))
    victim.exit_status(60)
    harness.results([survivor, job.start(replacement, 1, 2)])


def lose_rank_1(job, size, start, before_death, finish):
    """`start` gets whether the process is its rank's first. `finish` gets what that returns."""

    def main(rank):
        made = start(True)
        meet("started")
        before_death(rank)
        if rank == 1:
            die()
        rg.abort()
        assert rg.resume() == [1]
        return finish(made)

    def replacement(rank):
        made = start(False)
        assert rg.resume() == [1]
        return finish(made)

    ranks = [job.start(main, rank, size) for rank in range(size)]
    ranks[1].exit_status(60)
    ranks[1] = job.start(replacement, 1, size)
    return harness.results(ranks)


def route():
    rg.install()
    dist.init_process_group("gloo")


@pytest.mark.parametrize("makes_it_too", [False, True])
def test_a_replacement_may_leave_out_a_destroyed_group(job, makes_it_too):
    def start(is_first):
        route()
        if is_first or makes_it_too:
            passing = dist.new_group([0, 1, 2])
            if is_first:
                meet("made")
            dist.destroy_process_group(passing)
        return [dist.new_group([0, 1]) for _ in range(2)]

    def finish(groups):
        for group in groups * (dist.get_rank() < 2):
            check_sum(group, [0, 1])
        check_sum(dist.new_group(), range(3))

    lose_rank_1(job, 3, start, lambda _: None, finish)


def test_names_agree_after_a_death_that_only_some_have_met_in_new_group(job):
    def before_death(rank):
        if rank == 0:
            raised(dist.new_group, timeout=timedelta(seconds=2))
        meet("failed")

    def finish(_):
        check_sum(group := dist.new_group(), range(3))
        return group.group_name

    assert len(set(lose_rank_1(job, 3, lambda _: route(), before_death, finish))) == 1


def test_the_programs_keys_outlive_a_replacement(job):
    def start(is_first):
        route()
        groups = dist.group.WORLD, dist.new_group()
        for group in groups * is_first:
            dist.distributed_c10d._get_process_group_store(group).set("note", group.group_name)
        return groups

    def finish(groups):
        for group in groups:
            store = dist.distributed_c10d._get_process_group_store(group)
            assert store.get("note").decode() == group.group_name

    lose_rank_1(job, 2, start, lambda _: None, finish)


@pytest.mark.parametrize("history", ["last", "first", "first, and alike", "made again, and alike"])
def test_a_replacement_that_makes_destroyed_groups_gets_the_right_ones_or_an_error(job, history):
    def main(rank, life):
        route()
        names = ["same"] * 3 if "alike" in history else ["passing", "kept", "later"]
        passing, kept = (dist.new_group(group_desc=name) for name in names[:2])
        if history == "last":
            passing, kept = kept, passing
        if life == 0:
            meet("made")
        if life == 0 or "again" in history:
            dist.destroy_process_group(passing)
        groups = [kept, *([dist.new_group(group_desc=names[2])] if "again" in history else [])]
        if life == 0:
            meet("started")
            die() if rank else rg.abort()
        rg.resume()
        for group in groups:
            check_sum(group, range(2))

    if "alike" in history:
        errors = job.run(2, lives.of(lambda rank, life: str(raised(main, rank, life))))
        assert all("give the two different descriptions" in error for error in errors)
    else:
        job.run(2, lives.of(main))


def test_a_new_process_that_an_operation_has_joined_learns_who_is_new(job):
    def main(rank, life):
        route()
        if life == 0:
            meet("started")
            die() if rank else rg.abort()
        new = [] if life else rg.resume()
        dist.barrier()
        with rg.suspended():
            pass
        return new + rg.resume()

    assert job.run(2, lives.of(main)) == [[1]] * 2
