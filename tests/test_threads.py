"""Calls that follow each other closely share a thread, and nothing else shows it."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import gpu
import pytest
import torch.distributed as dist
from checks import check_sum, footprint

import rankgroups as rg
from rankgroups._runtime import threads as _threads


def threads():
    return set(map(int, os.listdir("/proc/self/task")))


def thread_of(pool):
    """It returns once the thread is idle."""
    seen = []
    assert pool.start(lambda: seen.append(threading.get_native_id())).acquire(timeout=30)
    footprint()
    return seen[0]


def test_an_idle_thread_takes_the_next_call_and_a_busy_one_delays_none(job):
    def main(rank):
        _threads._IDLE_SECONDS = 60
        pool, release = _threads.Pool(), threading.Event()
        first = thread_of(pool)
        assert thread_of(pool) == first
        blocked = pool.start(release.wait)
        assert thread_of(pool) != first
        release.set()
        assert blocked.acquire(timeout=30)

    job.run(1, main)


def test_no_call_is_lost_to_a_thread_that_is_leaving_and_none_stays(job):
    def main(rank):
        _threads._IDLE_SECONDS = 1e-6
        before, pool, ran = footprint(), _threads.Pool(), []
        for number in range(5000):
            assert pool.start(lambda n=number: ran.append(n)).acquire(timeout=30)
        assert ran == list(range(5000))
        assert footprint() == before

    job.run(1, main)


def test_a_thread_serves_only_the_one_that_started_it(job):
    """Under gevent it could not run while that one is blocked."""

    def main(rank):
        _threads._IDLE_SECONDS = 60
        pool = _threads.Pool()
        with ThreadPoolExecutor(1) as other:
            assert other.submit(thread_of, pool).result() != thread_of(pool)

    job.run(1, main)


def test_an_interruption_at_any_point_of_a_hand_over_strands_no_thread_and_no_call(job):
    def is_interrupted(pool, point):
        points = iter(range(point))

        def interrupt(frame, *_):
            if frame.f_code.co_filename == _threads.__file__ and next(points, None) is None:
                raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            pool.start(lambda: None)
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)
        return False

    def main(rank):
        _threads._IDLE_SECONDS = 0.01
        before, pool, point = footprint(), _threads.Pool(), 0
        while pool.start(lambda: None).acquire() and is_interrupted(pool, point):
            point += 1
        assert point > 10
        assert footprint() == before

    job.run(1, main)


def test_a_forked_child_does_not_wait_for_its_parents_idle_thread(job):
    def main(rank):
        _threads._IDLE_SECONDS = 60
        pool = _threads.Pool()
        thread_of(pool)
        if not (child := os.fork()):
            os._exit(0 if pool.start(lambda: None).acquire(timeout=30) else 1)
        assert os.waitpid(child, 0)[1] == 0

    job.run(1, main)


def inherits_from_the_caller(device, engine):
    """A thread inherits its niceness as it does its cores, and that needs no second core."""
    _threads._IDLE_SECONDS = 60
    rg.init_dist([], device=device)
    footprint()
    before, niceness = threads(), os.nice(3)
    groups = rg.init_dist([(0, 1)], device=device, engine=engine)
    footprint()
    started = threads() - before
    assert {os.getpriority(os.PRIO_PROCESS, thread) for thread in started} == {niceness}
    check_sum(groups[0, 1].device_group, [0, 1], device)
    dist.destroy_process_group()


@pytest.mark.parametrize("debug", ["OFF", "DETAIL"])
def test_gloos_threads_are_placed_as_the_caller_is_now(job, engine, debug):
    def main(rank):
        dist.set_debug_level(getattr(dist.DebugLevel, debug))
        inherits_from_the_caller("cpu", engine)

    job.run(2, main)


def test_nccls_threads_are_placed_as_the_caller_is_now(gpu_job):
    gpu_job.run(2, lambda rank: inherits_from_the_caller(gpu.device(), "native"))
