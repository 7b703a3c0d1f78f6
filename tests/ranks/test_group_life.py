"""Suspending, aborting, resuming and destroying, mixed with each other and with failures."""

import contextlib
import signal
import sys
import threading
import time
from datetime import timedelta

import harness
import pytest
import torch
import torch.distributed as dist
from checks import SPLITS_ON_CPU, all_are, check_sum, logged, meet, raised

import rankgroups as rg


def route(seconds=60):
    rg.install()
    dist.init_process_group("gloo", timeout=timedelta(seconds=seconds))


def suspended_labels():
    return {each.label for each in rg.usage() if each.suspended}


def test_a_group_outlives_its_timeout_after_a_suspend_that_a_receive_has_refused(job):
    def main(rank):
        harness.gather_ranks()
        route(seconds=4)
        box = torch.zeros(1)
        standing = dist.irecv(box, 1, tag=7) if rank == 0 else None
        raised(rg.suspended(startup_timeout=1).__enter__)
        for _ in range(10):
            time.sleep(0.5)
            check_sum(None, range(2))
        standing.wait() if standing else dist.send(torch.ones(1), 0, tag=7)
        return box.item()

    assert job.run(2, main) == [1, 0]


def test_members_agree_on_each_group_after_a_suspend_of_several_has_failed(job):
    def main(rank):
        harness.gather_ranks()
        rg.init_dist(rg.Layout(a=[(0, 1)], b=[(1, 2)]), mixed=True, startup_timeout=3)
        if rank != 2:
            with contextlib.suppress(rg.Error):
                rg.suspend(["a", "b"])
        after_failure = suspended_labels()
        meet("failed")
        rg.suspend(["a", "b"])
        rg.resume(["a", "b"])
        for group in dist.distributed_c10d._world.pg_map:
            check_sum(group, dist.get_process_group_ranks(group))
        return after_failure

    first, middle, last = job.run(3, main)
    assert (first, last) == (middle, set())


@pytest.mark.parametrize(("torchs", "ours"), [("abort", rg.abort), ("shutdown", rg.suspend)])
def test_a_group_that_torch_has_ended_is_resumed(job, torchs, ours):
    def main(rank):
        route()
        groups = [dist.new_group(), dist.new_group()]
        meet("made")
        getattr(groups[0], torchs)()
        ours()
        rg.resume()
        for group in groups:
            check_sum(group, range(2))

    job.run(2, main)


def test_an_abort_of_what_all_have_suspended_changes_nothing(job):
    def main(rank):
        route()
        group = dist.new_group(group_desc="a")
        rg.suspend(["world", "a"])
        if rank == 0:
            rg.abort()
        rg.resume()
        check_sum(group, range(2))

    job.run(2, main)


@pytest.mark.parametrize("call", ["new_group", "members only", "ours", "layout", "torch's engine"])
def test_an_abort_ends_a_call_that_waits(job, call):
    def main(rank):
        route(seconds=600)
        if rank == 0:
            threading.Timer(1, rg.abort).start()
            wait = {
                "new_group": dist.new_group,
                "members only": lambda: dist.new_group([0, 1], use_local_synchronization=True),
                "ours": rg.new_group,
                "layout": lambda: rg.init_dist([(0, 1)]),
                "torch's engine": lambda: rg.init_dist([(0, 1)], engine="torch"),
            }[call]
            assert "abort was called during" in str(raised(wait))
        meet("aborted")
        rg.abort()
        rg.resume()
        check_sum(dist.new_group(), range(2))
        check_sum(rg.new_group(), range(2))

    job.run(2, main)


@pytest.mark.parametrize("delay", [0.02, 0.2])
@pytest.mark.parametrize("early", [0, 1])
def test_an_abort_early_in_a_call_leaves_the_store_usable(job, early, delay):
    def main(rank):
        route()
        if rank == early:
            threading.Timer(delay, rg.abort).start()
            assert raised(rg.new_group).retryable
        dist.distributed_c10d._get_default_store().set("note", "")
        meet("aborted")

    job.run(2, main, deadline=30)


def test_an_abort_beside_a_destroy_raises_nothing(job):
    def main(rank):
        route()
        errors, done = [], threading.Event()

        def keep_aborting():
            while not done.wait(0.0002):
                try:
                    rg.abort()
                except Exception as error:
                    errors.append(repr(error))

        sys.setswitchinterval(1e-4)
        (thread := threading.Thread(target=keep_aborting)).start()
        for _ in range(300):
            with contextlib.suppress(rg.Error):
                dist.destroy_process_group(dist.new_group([0]))
        done.set()
        thread.join()
        return errors

    assert job.run(1, main) == [[]]


def test_an_abort_reaches_groups_that_torch_has_built(job):
    def main(rank):
        rg.init_dist([], timeout=600)
        torchs = dist.new_group(timeout=timedelta(seconds=600))
        meet("made")
        if rank == 0:
            (timer := threading.Timer(0.5, rg.abort)).start()
            with pytest.raises(RuntimeError):
                check_sum(torchs, range(2))
            timer.join()
        meet("aborted")
        rg.abort()
        error = raised(rg.resume)
        dist.destroy_process_group(torchs)
        rg.resume()
        check_sum(None, range(2))
        check_sum(dist.new_group(), range(2))
        return error

    all_are(job.run(2, main), rg.LayoutError, "resume cannot take group (0, 1): torch has built it")


def test_descriptions_may_differ_and_the_world_may_end_while_suspended(job):
    def main(rank):
        route()
        group = dist.new_group(group_desc=f"of rank {rank}")
        with rg.suspended():
            pass
        check_sum(group, range(2))
        with rg.suspended():
            dist.destroy_process_group()
        return dist.is_initialized()

    assert job.run(2, main) == [False] * 2


def test_an_old_worlds_groups_have_no_effect_on_the_next(job):
    def main(rank):
        old = rg.init_dist([(0, 1)])
        dist.destroy_process_group()
        new = rg.init_dist([(0, 1)])
        old.destroy()
        with rg.suspended() as freed:
            assert len(freed.groups) == 3
        check_sum(new[0, 1].cpu_group, range(2))

    job.run(2, main)


def test_a_rank_that_has_not_called_resume_is_named_as_such(job):
    def main(rank):
        route()
        meet("made")
        error = None
        if rank == 1:
            rg.abort()
            error = raised(rg.resume, startup_timeout=3)
        meet("failed")
        return error

    error = job.run(3, main)[1]
    all_are([error], rg.StartupTimeout, "not called resume")
    assert 0 in error.missing_ranks
    assert not any(word in str(error) for word in ("duplicate", "cycle"))


def test_an_abort_ends_a_collective_that_torch_is_checking(job):
    def main(rank):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        route(seconds=600)
        child = dist.split_group(split_ranks=[[0, 1]]) if SPLITS_ON_CPU else dist.new_group()
        kind = type(child._get_backend(torch.device("cpu")))
        meet("made")
        if rank == 0:
            (timer := threading.Timer(0.5, rg.abort)).start()
            with pytest.raises(RuntimeError):
                check_sum(None, range(2))
            timer.join()
        meet("aborted")
        rg.abort()
        rg.resume()
        check_sum(None, range(2))
        assert type(child._get_backend(torch.device("cpu"))) is kind

    job.run(2, main)


def test_a_collective_that_fails_while_a_suspend_waits_for_it_suspends_nothing(job):
    def main(rank):
        route()
        group = dist.new_group(timeout=timedelta(seconds=3))
        meet("made")
        if rank == 0:
            dist.barrier(group, async_op=True)
        return str(raised(rg.suspend)), suspended_labels()

    for text, suspended in job.run(2, main):
        assert ("has failed, so its results are not valid" in text, suspended) == (True, set())


def test_members_agree_on_what_is_suspended_wherever_ctrl_c_comes(job):
    def main(rank):
        route()
        for _ in range(3):
            dist.new_group()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        seen = []
        for attempt in range(30):
            meet(f"attempt {attempt}")
            with contextlib.suppress(KeyboardInterrupt, rg.Error):
                signal.setitimer(signal.ITIMER_REAL, (0.0002 * attempt + 0.0005) * rank)
                rg.suspend()
                time.sleep(rank * 5)
            seen.append([each.suspended for each in rg.usage()])
            meet(f"seen {attempt}")
            rg.abort()
            rg.resume()
        return seen

    first, second = job.run(2, main, deadline=200, RANKGROUPS_STARTUP_TIMEOUT="4")
    assert first == second


def test_a_long_wait_for_a_resume_after_a_suspend_is_not_logged(job):
    def main(rank):
        route()
        rg._core.set_seconds("first_log", 0.5)
        lines = logged()
        with rg.suspended():
            time.sleep(3 * rank)
        return lines

    assert job.run(2, main) == [[], []]
