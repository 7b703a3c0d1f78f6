"""What a forked child inherits, and a process that has few descriptors left."""

import contextlib
import os
import resource
import threading
import time
from datetime import timedelta

import harness
import observe
import pytest
import torch
import torch.distributed as dist
from checks import all_are, check_sum, raised

import rankgroups as rg
from rankgroups._calls.world import current


def fork_a_worker():
    """It lives until this process has ended, as a DataLoader's does."""
    reader, writer = os.pipe()
    if not os.fork():
        os.close(writer)
        os.read(reader, 1)
        os._exit(0)


@pytest.mark.parametrize("connect", ["eager", "on_demand"])
def test_a_forked_child_holds_only_its_connections_to_stores(job, connect):
    urls = [f"tcp://127.0.0.1:{harness.free_port()}" for _ in range(2)]

    def main(rank):
        rg.init_dist([], connect=connect)
        for url, check_in in zip(urls, (True, False), strict=True):
            rg.connect_group(url, url, rank=rank, world_size=6, backend="gloo", check_in=check_in)
        dist.all_to_all_single(torch.zeros(6), torch.ones(6))
        stores = {int(url.rpartition(":")[2]) for url in [os.environ["MASTER_PORT"], *urls]}
        stores |= {port for _, _, port in current().session.servers()}
        listeners = lambda: sum(peer is None for _, peer in observe.tcp_sockets())  # noqa: E731
        before, call = listeners(), threading.Thread(target=rg.new_group)
        if rank == 0:
            # The call's own port is open while it waits for the others.
            call.start()
            while listeners() <= before + (connect == "on_demand"):
                time.sleep(0.01)
        inherited = observe.in_a_child(observe.tcp_sockets)
        harness.gather_ranks()
        call.join() if rank == 0 else rg.new_group()
        check_sum(None, range(6))
        if rank == 0:
            # Without a check-in, the store is torch's own.
            inherited = [ends for ends in inherited if ends[0] != int(urls[1].rpartition(":")[2])]
        return [ends for ends in inherited if ends[1] not in stores]

    job.let_rank_0_serve()
    assert job.run(6, main, RANKGROUPS_RANKS_PER_STORE="3") == [[]] * 6


@pytest.mark.parametrize("check_in", [True, False])
def test_a_trainer_with_forked_workers_can_be_rejoined_after_a_death(job, check_in):
    url = f"tcp://127.0.0.1:{harness.free_port()}"

    def connect(rank):
        options = {"backend": "gloo", "startup_timeout": 60, "timeout": 1000, "check_in": check_in}
        return rg.connect_group("weights", url, rank=rank, world_size=3, **options)

    def main(rank):
        link = connect(rank)
        if rank == 0:
            fork_a_worker()
        dist.barrier(link)
        harness.gather_ranks()
        if rank == 2:
            os._exit(0)
        with pytest.raises(RuntimeError, match=r"closed|reset"):
            dist.recv(torch.ones(1), 2 if rank == 0 else 0, link)
        dist.destroy_process_group(link)
        if not check_in:
            # Without a check-in, a new group needs a new store.
            del link
            return None
        return dist.barrier(connect(rank))

    ranks = [job.start(main, rank, 3) for rank in range(3)]
    ranks.pop().process.join(harness.DEADLINE)
    if check_in:
        ranks.append(job.start(lambda rank: dist.barrier(connect(rank)), 2, 3))
    harness.results(ranks)


@contextlib.contextmanager
def only_free(count):
    limits, taken = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(count):
        os.close(taken.pop())
    yield
    list(map(os.close, taken))
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("connect", ["eager", "on_demand"])
@pytest.mark.parametrize("world", ["routed", "stock"])
def test_a_member_with_too_few_descriptors_is_named_on_every_member(job, connect, world):
    def main(rank):
        if world == "routed":
            rg.install()
        dist.init_process_group("gloo")
        rg.install()
        errors = []
        for free in range(5):
            dist.barrier()
            with only_free(free) if rank == 1 else contextlib.nullcontext():
                errors.append(raised(dist.new_group, timeout=timedelta(seconds=30)))
        dist.barrier()
        check_sum(dist.new_group(), range(4))
        return errors

    for errors in job.run(4, main, RANKGROUPS_CONNECT=connect):
        assert len(errors) == 5
        for error in errors:
            all_are([error], type(error), "Too many open files", "rank 1")


@pytest.mark.parametrize(("short", "other"), [(0, 3), (3, 0)], ids=["it accepts", "it dials"])
def test_a_first_use_without_a_free_descriptor_is_an_error(job, short, other):
    def main(rank):
        rg.init_dist([], connect="on_demand")
        group, store = rg.new_group(timeout=60), harness.side_store()
        if rank == short:
            with only_free(0), pytest.raises(RuntimeError, match="Too many open files"):
                (store.set("short", ""), dist.recv(torch.zeros(1), other, group))
        if rank == other > short:
            store.wait(["short"])
            with pytest.raises(RuntimeError, match=r"closed|reset|refused|Broken pipe"):
                dist.isend(torch.ones(1), short, group).wait(timedelta(seconds=30))
        check_sum(None, range(6))

    job.run(6, main)


def test_a_forked_child_of_an_on_demand_world_holds_no_listener(job):
    def main(rank):
        rg.init_dist([], connect="on_demand")
        peers = {peer for _, peer in observe.in_a_child(observe.tcp_sockets)}
        dist.barrier()
        return peers

    assert job.run(2, main, GLOO_SOCKET_IFNAME="lo,lo") == [{job.store.port}] * 2
