"""`watch` and `confirm` on gloo."""

import contextlib
import ctypes
import logging
import os
import signal
import socket
import time
from datetime import timedelta

import harness
import pytest
import torch
import torch.distributed as dist
from checks import all_are, check_sum, footprint, meet, raised
from lives import die

import rankgroups as rg


def route():
    rg.install()
    dist.init_process_group("gloo", timeout=timedelta(seconds=600))


def await_failure(watch):
    while watch.failure is None:
        time.sleep(0.01)
    return watch.failure


def start_all(job, main, size, **env):
    return [job.start(main, rank, size, **env) for rank in range(size)]


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize(
    ("how", "text"), [(signal.SIGKILL, "has died"), (signal.SIGSTOP, "has been silent for 3 s")]
)
def test_a_death_ends_waits_that_do_not_touch_the_dead_rank(job, victim, how, text):
    def main(rank):
        route()
        group = dist.new_group([1, 3, 4])
        watch = rg.watch(timeout=3)
        if rank == victim:
            rg.confirm()
            die(how)
        with contextlib.suppress(rg.PeerFailed):
            rg.confirm()
        if rank == 1:
            with pytest.raises(RuntimeError):
                dist.recv(torch.ones(1), 3, group)
        failure = await_failure(watch)
        while not all(each.suspended for each in rg.usage()):
            time.sleep(0.01)
        with pytest.raises(RuntimeError, match=f"aborted, since rank {victim} .*{text}") as error:
            dist.barrier()
        assert f"(pid {failure.pid})" in str(error.value)
        return failure

    job.let_rank_0_serve()
    ranks = start_all(job, main, 5)
    pid = ranks.pop(victim).process.pid
    for failure in harness.results(ranks):
        assert (failure.rank, failure.host, failure.pid) == (victim, socket.gethostname(), pid)
        assert (failure.is_dead, text in str(failure)) == (True, True)


def test_a_log_handler_that_raises_does_not_prevent_the_abort(job):
    def main(rank):
        route()
        handler = logging.Handler()
        handler.emit = lambda _: 1 / 0
        logging.getLogger("rankgroups").addHandler(handler)
        rg.watch()
        meet("watching")
        if rank == 2:
            die()
        with pytest.raises(RuntimeError):
            dist.recv(torch.ones(1), 1 - rank)

    harness.results(start_all(job, main, 3)[:2])


def test_a_rank_that_holds_the_gil_is_not_dead(job):
    def main(rank):
        route()
        with rg.watch(timeout=2) as watch:
            rg.confirm()
            if rank == 0:
                ctypes.PyDLL(None).sleep(6)
            for _ in range(3):
                rg.confirm()
                check_sum(None, range(3))
        return watch.failure

    job.let_rank_0_serve()
    assert job.run(3, main) == [None] * 3


def test_a_watch_and_a_confirm_need_no_store_once_they_have_begun(job):
    def main(rank):
        route()
        with rg.watch(timeout=2) as watch:
            meet("watching")
            harness.await_the_stores_end()
            time.sleep(3)
            rg.confirm()
        return watch.failure

    server = harness.serve_store()
    ranks = start_all(job, main, 3, MASTER_PORT=str(server.port))
    job.store.wait(["all at watching"])
    del server
    assert harness.results(ranks) == [None] * 3


@pytest.mark.parametrize("how", ["stop", "destroy", "with", "with an error", "destroy in finally"])
def test_a_rank_that_leaves_is_dead_only_with_an_exception_in_flight(job, how):
    def main(rank):
        route()
        watch = rg.watch(timeout=2)
        if rank == 0:
            time.sleep(3)
            return watch.failure and str(watch.failure)
        with contextlib.suppress(KeyError), contextlib.ExitStack() as leaving:
            if "with" in how:
                leaving.enter_context(watch)
            else:
                leaving.callback(watch.stop if how == "stop" else dist.destroy_process_group)
            if how in ("with an error", "destroy in finally"):
                raise KeyError("bug")
        time.sleep(1)
        return None

    seen = job.run(2, main)[0]
    if how in ("with an error", "destroy in finally"):
        assert "rank 1 on" in seen
        assert "has raised KeyError: 'bug'" in seen
    else:
        assert seen is None


def test_a_watch_carries_on_across_suspensions_and_replacements(job):
    def main(rank, life=0):
        route()
        group, watch, told = dist.new_group(), rg.watch(), []
        for round in range(life, 3):
            if life and round == life:
                assert rg.resume() == [rank]
            with rg.suspended():
                pass
            check_sum(group, range(3))
            rg.confirm()
            meet(f"round {round}")
            if round < 2:
                if rank == 1 + round:
                    die()
                told.append((raised(rg.confirm).rank, rg.abort(), rg.resume()))
        watch.stop()
        return told

    ranks = start_all(job, main, 3)
    for victim in (1, 2):
        ranks[victim].exit_status(60)
        ranks[victim] = job.start(lambda rank: main(rank, rank), victim, 3)
    assert harness.results(ranks)[0] == [(1, None, [1]), (2, None, [2])]


def test_a_death_ends_a_resume_and_a_new_group_with_the_culprit(job):
    def main(rank):
        route()
        rg.watch()
        rg.suspend()
        if rank == 2:
            time.sleep(1)
            die()
        return raised(rg.resume if rank else dist.new_group)

    all_are(harness.results(start_all(job, main, 3)[:2]), rg.PeerFailed, "rank 2 on", "has died")


def test_an_abort_under_a_watch_reaches_every_member(job):
    def main(rank):
        route()
        watch = rg.watch()
        if rank == 0:
            rg.abort()
        elif rank == 1:
            with pytest.raises(RuntimeError):
                dist.recv(torch.ones(1), 2)
        else:
            assert "rank 0 on" in str(await_failure(watch))
        rg.abort()
        assert rg.resume() == []
        time.sleep(1)
        check_sum(None, range(3))
        rg.confirm()
        watch.stop()

    job.run(3, main)


def test_a_rank_that_has_been_declared_dead_cannot_come_back(job):
    def main(rank):
        route()
        watch = rg.watch(timeout=2)
        if rank == 1:
            die(signal.SIGSTOP)
        assert await_failure(watch).rank == 1
        harness.side_store().set("declared", "")
        return rank and raised(rg.resume)

    ranks = start_all(job, main, 2)
    job.store.wait(["declared"])
    ranks[1].signal(signal.SIGCONT)
    all_are(harness.results(ranks)[1:], rg.PeerFailed, "has been declared dead")


def test_a_forked_child_hides_no_death(job):
    def main(rank):
        route()
        watch = rg.watch()
        if rank == 1:
            if not os.fork():
                harness.side_store().wait(["seen"])
                os._exit(0)
            die()
        text = str(await_failure(watch))
        harness.side_store().set("seen", "")
        return text

    assert "has died" in harness.results(start_all(job, main, 2)[:1])[0]


def test_only_the_chosen_groups_are_watched(job):
    def main(rank):
        groups = rg.init_dist(rg.Layout(a=[(0, 1), (2, 3)], b=[(0, 2), (1, 3)]))
        watch = rg.watch(["a"])
        rg.confirm(["a", "b"])
        meet("watching")
        if rank == 3:
            die()
        if rank == 2:
            assert await_failure(watch).rank == 3
        if rank != 1:
            check_sum(groups["b"].cpu_group, [0, 2])
        if rank != 2:
            rg.confirm(["a"])
            watch.stop()

    harness.results(start_all(job, main, 4)[:3])


def test_a_dead_engine_does_not_block_a_weight_sync(job):
    def main(rank):
        group = rg.connect_group("weights", store=harness.side_store(), rank=rank, world_size=3)
        rg.watch([group], timeout=2)
        rg.confirm([group])
        if rank == 2:
            die(signal.SIGSTOP)
        with pytest.raises(RuntimeError):
            dist.all_reduce(torch.ones(1), group=group)
        failure = raised(rg.confirm, [group])
        return failure.rank

    assert harness.results(start_all(job, main, 3)[:2]) == [2, 2]


@pytest.mark.parametrize("fault", ["late", "frozen", "dead", "collective", "receive"])
def test_a_confirm_names_who_failed_with_no_watch(job, fault):
    def main(rank):
        route()
        group = dist.new_group([1, 2], timeout=timedelta(seconds=3))
        rg.confirm()
        meet("confirmed")
        if rank == 2 and fault == "late":
            harness.side_store().wait(["raised 0", "raised 1"])
        elif rank == 2 and fault in ("frozen", "dead"):
            die(signal.SIGSTOP if fault == "frozen" else signal.SIGKILL)
        elif rank == 2:
            with pytest.raises(RuntimeError):
                dist.barrier(group) if fault == "collective" else dist.recv(torch.ones(1), 1, group)
        error = raised(rg.confirm, timeout=1 if fault in ("late", "frozen") else 60)
        harness.side_store().set(f"raised {rank}", "")
        if fault == "late":
            rg.confirm()
            check_sum(None, range(3))
        return error

    ranks = start_all(job, main, 3)
    errors = harness.results(ranks[: 2 if fault in ("frozen", "dead") else 3])
    texts = {"late": "not called confirm", "frozen": "silent", "dead": "has died"}
    all_are(errors, rg.PeerFailed, "rank 2 on", texts.get(fault, "an operation of group (1, 2)"))


def test_a_stranger_is_not_admitted(job):
    def main(rank):
        from rankgroups._core import Clock, WatchListener

        own, peer = (WatchListener(each, "host", "127.0.0.1") for each in range(2))
        links = own.start([peer.address], Clock(0))
        # An address ends with its nonce.
        forged = own.address[:-2] + bytes([own.address[-2] ^ 1]) + own.address[-1:]
        WatchListener(1, "host", "127.0.0.1").start([forged], Clock(0)).report("is an impostor")
        time.sleep(1)
        both = links, peer.start([own.address], Clock(0))
        for each in both:
            each.begin()
            each.be_ready()
        return [(each.await_confirmation(30), each.failure) for each in both]

    assert job.run(1, main) == [[(True, None)] * 2]


def test_watches_leave_nothing_behind(job):
    def main(rank):
        route()
        store, seen = harness.side_store(), []
        for cycle in range(30):
            with rg.watch(), rg.watch(timeout=5):
                rg.confirm()
            dist.barrier()
            if cycle in (9, 29):
                time.sleep(1)
                seen.append((footprint(), store.num_keys()))
                dist.barrier()
        return seen

    for early, late in job.run(3, main):
        assert (late[0], late[1] < early[1] + 8) == (early[0], True)


def test_bad_arguments_are_named(job):
    def main(rank):
        assert "no default process group" in str(raised(rg.watch))
        route()
        assert "pass at least 2 seconds" in str(raised(rg.watch, timeout=0.5))
        assert "labels that this rank knows" in str(raised(rg.confirm, ["tp"]))
        assert "attempts is 0" in str(raised(rg.restartable, attempts=0))
        assert "by name" in str(raised(rg.restartable, 3))
        assert "must make the default process group" in str(raised(rg.restartable(print)))
        rg.confirm()

    job.run(1, main)


def test_a_watch_follows_its_own_group_and_not_others_of_the_same_ranks(job):
    def main(rank):
        route()
        watched, other = dist.new_group(), dist.new_group()
        watch = rg.watch([watched])
        rg.abort([other])
        time.sleep(1)
        check_sum(watched, range(2))
        meet("summed")
        if rank == 1:
            dist.destroy_process_group(watched)
        else:
            time.sleep(3)
        return watch.failure

    assert job.run(2, main) == [None] * 2
