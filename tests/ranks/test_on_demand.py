"""Large gloo groups are as safe as eager ones. Among six ranks, 0 and 3 are not neighbours."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from datetime import timedelta
from unittest import mock

import harness
import observe
import pytest
import torch
import torch.distributed as dist
from checks import check_sum, footprint, raised

import rankgroups as rg
from rankgroups import _core
from rankgroups._calls.world import current

SIZE = 6
#: The higher rank of a pair dials, so each takes each part once.
EITHER_SIDE = pytest.mark.parametrize(("near", "far"), [(0, 3), (3, 0)])


def seconds(count):
    return timedelta(seconds=count)


def start(timeout=60):
    rg.init_dist([], connect="on_demand", timeout=60)
    os.environ["RANKGROUPS_STARTUP_TIMEOUT"] = "60"
    return rg.new_group(timeout=timeout)


def signal_to(name):
    harness.side_store().set(name, "")


def wait_for(name):
    harness.side_store().wait([name])


def gather(group, root, **options):
    boxes = [torch.zeros(1) for _ in range(group.size())] if dist.get_rank() == root else None
    work = dist.gather(torch.ones(1), boxes, root, group, **options)
    return work or sum(boxes or [])


FIRST_USES = {
    "recv": lambda group, peer: dist.recv(torch.zeros(1), peer, group),
    "send": lambda group, peer: dist.send(torch.zeros(1), peer, group),
    "gather": lambda group, peer: gather(group, peer),
    "scatter": lambda group, peer: dist.scatter(torch.zeros(1), None, peer, group),
}


@EITHER_SIDE
@pytest.mark.parametrize("use", FIRST_USES)
def test_a_first_use_times_out_names_the_peer_and_fails_the_group(job, near, far, use):
    def main(rank):
        group = start(0.5 if rank == near else 60)
        if rank == near:
            with pytest.raises(
                RuntimeError, match=rf"Timed out waiting \d+ms.*(rank {far} to connect|operation)"
            ) as caught:
                FIRST_USES[use](group, far)
            # The side that dials is connected at once, and then times out as an eager group does.
            assert (f"rank {far}" in str(caught.value)) == (near < far)
            with pytest.raises(RuntimeError, match=r"pair closure|Timed out"):
                dist.send(torch.ones(1), (near + 1) % SIZE, group)
            signal_to("failed")
        if rank == far:
            # It comes late, which must neither abort the other nor pass for a success.
            wait_for("failed")
            with pytest.raises(RuntimeError, match=r"closed|refused|reset|Broken pipe"):
                dist.send(torch.ones(1), near, group)
        check_sum(None, range(SIZE))

    job.run(SIZE, main, deadline=40)


@EITHER_SIDE
def test_a_peer_that_comes_after_another_timeout_aborts_nobody(job, near, far):
    def main(rank):
        group = start(0.5 if rank == near else 60)
        if rank == near:
            pending = dist.irecv(torch.zeros(1), far, group)
            with pytest.raises(RuntimeError, match="Timed out"):
                dist.all_reduce(torch.ones(1), group=group)
            signal_to("failed")
            with pytest.raises(RuntimeError, match="pair closure"):
                pending.wait(seconds(60))
        if rank == far:
            wait_for("failed")
            with pytest.raises(RuntimeError, match=r"closed|reset|Broken pipe"):
                dist.send(torch.ones(1), near, group)
        check_sum(None, range(SIZE))

    job.run(SIZE, main, deadline=40)


@pytest.mark.parametrize("way", ["wait", "set_timeout", "options"])
def test_a_longer_wait_than_the_groups_holds(job, way):
    def main(rank):
        rg.init_dist([], connect="on_demand", timeout=0.2, startup_timeout=60)
        group = dist.group.WORLD
        if way == "set_timeout":
            group.set_timeout(seconds(60))
        time.sleep(1.5 * (rank == 3))
        if way == "wait" and rank in (0, 3):
            (dist.isend if rank else dist.irecv)(torch.ones(1), 3 - rank).wait(seconds(60))
        elif way != "wait":
            options = torch._C._distributed_c10d.GatherOptions()
            if way == "options":
                options.timeout = seconds(60)
            boxes = [[torch.zeros(1) for _ in range(SIZE)]] if rank == 0 else []
            group.gather(boxes, [torch.ones(1)], options).wait()
            assert rank or sum(boxes[0]) == SIZE
        harness.gather_ranks()

    job.run(SIZE, main)


@EITHER_SIDE
@pytest.mark.parametrize("use", FIRST_USES)
@pytest.mark.parametrize("when", ["before", "during"])
def test_a_dead_peer_ends_a_first_use_at_once(job, near, far, use, when):
    def main(rank):
        rg.init_dist([], connect="on_demand", timeout=1000)
        harness.gather_ranks()
        time.sleep(0.4 * (rank == (near if when == "before" else far)))
        if rank == far:
            os._exit(0)
        if rank == near:
            with pytest.raises(RuntimeError, match=r"closed|refused|reset"):
                FIRST_USES[use](dist.group.WORLD, far)
            signal_to("done")
        wait_for("done")

    ranks = [job.start(main, rank, SIZE) for rank in range(SIZE)]
    harness.results([ranks[near]], deadline=30)


def test_every_survivor_of_twenty_notices_a_death_before_the_first_collective(job):
    def main(rank):
        groups = rg.init_dist([range(20)], mixed=True, timeout=1000)
        assert groups.report.groups[1].connection == "on_demand"
        harness.gather_ranks()
        if rank == 7:
            os._exit(0)
        with pytest.raises(RuntimeError, match=r"closed|reset|Broken pipe"):
            groups[range(20)].all_reduce(torch.ones(1))
        groups.destroy()

    ranks = [job.start(main, rank, 20) for rank in range(20)]
    harness.results(ranks[:7] + ranks[8:])


def test_a_first_collectives_timeout_does_not_run_while_it_is_queued(job):
    def main(rank):
        group, works = start(3), []
        for _ in range(7):
            time.sleep(0.6 * (rank == 3))
            works.append(dist.all_reduce(torch.ones(1), group=group, async_op=True))
        dist.all_to_all_single(box := torch.zeros(SIZE), torch.ones(SIZE), group=group)
        assert all(work.wait() for work in works)
        assert box.sum() == SIZE
        dist.barrier()

    job.run(SIZE, main)


def test_barriers_keep_their_own_timeouts_and_name_the_absent(job):
    def main(rank):
        group, other = start(), rg.new_group()
        if rank == 0:
            with pytest.raises(RuntimeError, match="Rank 3 failed to pass monitoredBarrier"):
                dist.monitored_barrier(group, seconds(2))
            options = torch._C._distributed_c10d.BarrierOptions()
            options.timeout = seconds(0.1)
            with pytest.raises(RuntimeError, match="Timed out waiting 100ms"):
                other.barrier(opts=options).wait()
        elif rank != 3:
            with pytest.raises(RuntimeError, match="successfully reached monitoredBarrier"):
                dist.monitored_barrier(group)
        dist.barrier()

    job.run(SIZE, main, deadline=40)


def test_pending_receives_share_one_thread_and_keep_their_order(job):
    def main(rank):
        rg.init_dist([])
        if rank == 0:
            before, _ = footprint()
            boxes = [(peer, torch.zeros(1)) for _ in range(3) for peer in range(1, 20)]
            works = [dist.irecv(box, peer) for peer, box in boxes]
            assert footprint()[0] == before + 1
            signal_to("posted")
            for work in works:
                work.wait()
            assert [box.item() for _, box in boxes] == [
                100 * n + p for n in range(3) for p in range(1, 20)
            ]
            assert footprint()[0] == before
        else:
            wait_for("posted")
            for work in [dist.isend(torch.tensor([100.0 * n + rank]), 0) for n in range(3)]:
                work.wait()
        dist.barrier()

    job.run(20, main)


@EITHER_SIDE
@pytest.mark.parametrize("limit", [2, 64], ids=["read late", "read at the start"])
def test_any_source_comes_before_any_connection_and_overtakes_nothing(job, near, far, limit):
    def main(rank):
        _core.PREFETCH_LIMIT = limit
        alone, after = start(), rg.new_group()
        if rank == near:
            assert dist.recv(box := torch.zeros(1), None, alone) == far
            first, second = torch.zeros(1), torch.zeros(1)
            works = [dist.irecv(first, far, after), dist.irecv(second, None, after)]
            signal_to("posted")
            for work in works:
                work.wait()
            assert (box.item(), first.item(), second.item()) == (7, 1, 2)
        if rank == far:
            dist.send(torch.tensor([7.0]), near, alone)
            wait_for("posted")
            for work in [dist.isend(torch.tensor([n]), near, after) for n in (1.0, 2.0)]:
                work.wait()
        dist.barrier()

    job.run(SIZE, main)


@EITHER_SIDE
def test_any_source_overtakes_nothing_on_a_connection_that_is_just_coming(job, near, far):
    def main(rank):
        start()
        for turn in range(30):
            group = rg.new_group()
            if rank == near:
                first, second = torch.zeros(1), torch.zeros(1)
                named = dist.irecv(first, far, group)
                time.sleep(turn * 20e-6)
                for work in (dist.irecv(second, None, group), named):
                    work.wait()
                assert (first.item(), second.item()) == (1, 2)
            if rank == far:
                for work in [dist.isend(torch.tensor([n]), near, group) for n in (1.0, 2.0)]:
                    work.wait()
            dist.barrier()
            dist.destroy_process_group(group)

    job.run(SIZE, main)


@EITHER_SIDE
def test_a_first_send_whose_handle_is_dropped_reaches_a_waiting_peer(job, near, far):
    def main(rank):
        group = start()
        if rank == far:
            work = dist.irecv(box := torch.zeros(1), near, group)
            signal_to("waiting")
            work.wait()
            assert box.item() == 7
        if rank == near:
            wait_for("waiting")
            dist.isend(torch.tensor([7.0]), far, group)
        dist.barrier()

    job.run(SIZE, main)


def test_a_first_exchange_shows_in_the_profiler_and_has_a_future_result(job):
    def observe(group, rank):
        with torch.profiler.profile() as profile:
            work = (dist.isend if rank else dist.irecv)(torch.ones(1), 3 - rank, group)
            work.wait()
        try:
            result = work.get_future_result().wait()
        except RuntimeError as error:
            result = type(error)
        return sorted(e.name for e in profile.events() if e.name.startswith("gloo")), result

    def main(rank):
        ours, theirs = start(), dist.new_group()
        if rank in (0, 3):
            assert (seen := observe(ours, rank)) == observe(theirs, rank)
            assert seen[0] == ["gloo:send" if rank else "gloo:recv"]
        dist.barrier()

    job.run(SIZE, main)


@pytest.mark.parametrize("use", ["recv", "gather"])
def test_a_first_use_yields_to_ctrl_c(job, use):
    def main(rank):
        group = start()
        if rank == 0:
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                FIRST_USES[use](group, 3)
            signal_to("interrupted")
        wait_for("interrupted")

    job.run(SIZE, main, deadline=30)


@EITHER_SIDE
@pytest.mark.parametrize("source", ["named", "any"])
def test_work_that_is_under_way_outlives_its_group_and_then_frees_it(job, near, far, source):
    def main(rank):
        rg.init_dist([], connect="on_demand", timeout=60)
        before, group, box, work = footprint(), rg.new_group(), torch.full([1], float(rank)), None
        if rank == near:
            work = dist.irecv(box, far if source == "named" else None, group)
        if rank == far:
            wait_for("destroyed")
            work = dist.isend(box, near, group)
        dist.destroy_process_group(group)
        del group
        if rank == near:
            signal_to("destroyed")
        if work is not None:
            work.wait()
            assert box.item() == far
        del work
        assert footprint() == before
        dist.barrier()

    job.run(SIZE, main)


def test_every_survivor_can_destroy_a_group_whose_first_all_to_all_failed(job):
    def main(rank):
        rg.init_dist([])
        group = rg.new_group(timeout=5)
        harness.gather_ranks()
        if rank == 1:
            os._exit(0)
        time.sleep(0.3)
        with pytest.raises(RuntimeError, match=r"closed|refused|reset|Timed out|pair closure"):
            dist.all_to_all_single(torch.zeros(18), torch.ones(18), group=group)
        # By now its peers have sent data that no buffer awaits.
        time.sleep(0.3)
        dist.destroy_process_group(group)
        del group
        return footprint()

    ranks = [job.start(main, rank, 18) for rank in range(18)]
    harness.results(ranks[:1] + ranks[2:])


def test_a_late_peer_keeps_no_socket_of_those_that_probed_it(job):
    def main(rank):
        rg.init_dist([], connect="on_demand")
        time.sleep(0.5 * (rank == 11))
        dist.all_to_all_single(torch.zeros(12), torch.ones(12))
        store, limit = int(os.environ["MASTER_PORT"]), time.monotonic() + 30
        while (count := sum(peer not in (None, store) for _, peer in observe.tcp_sockets())) > 11:
            assert time.monotonic() < limit, count
            time.sleep(0.05)
        harness.gather_ranks()
        return count

    assert job.run(12, main) == [11] * 12


def test_a_dialler_of_another_group_is_not_taken_for_a_member(job):
    """As one would be whose peer's port has since passed to this group."""

    def main(rank):
        group = start()
        for port, peer in observe.tcp_sockets() if rank == 0 else ():
            if peer is None:
                with socket.create_connection(("127.0.0.1", port)) as stale:
                    stale.sendall((3).to_bytes(8, sys.byteorder))
        dist.barrier()
        assert gather(group, 0) == SIZE * (rank == 0)
        dist.barrier()

    job.run(SIZE, main)


def test_a_peer_that_comes_as_a_timeout_fires_aborts_nobody(job):
    """gloo fails its pairs one by one, and waits for each connected one. Rank 5 comes meanwhile."""

    def main(rank):
        start()
        for turn in range(20):
            group = rg.new_group()
            dist.barrier()
            with pytest.raises(RuntimeError) if rank in (0, 5) else contextlib.nullcontext():
                if rank == 0:
                    dist.irecv(torch.zeros(1), 5, group, tag=1).wait(seconds(0.02))
                if rank == 5:
                    time.sleep(turn * 0.004)
                    dist.isend(torch.ones(1), 0, group).wait(seconds(0.2))
            dist.barrier()
            dist.destroy_process_group(group)

    job.run(10, main)


@pytest.mark.parametrize(
    ("version", "asked", "connection"),
    [
        ("2.9.1+cu128", "auto", "on_demand"),
        ("2.17.0", "auto", "eager"),
        ("2.16.0a0+git1234567", "auto", "eager"),
        ("2.17.0", "on_demand", "on_demand"),
    ],
)
def test_auto_is_eager_on_a_torch_that_has_not_been_tested(job, version, asked, connection):
    def main(rank):
        rg.load_native()
        torch.__version__ = version
        return rg.init_dist([], connect=asked).report.groups[0].connection

    assert job.run(17, main) == [connection] * 17


def test_a_transport_that_cannot_connect_late_is_asked_for_an_eager_device(job):
    def main(rank):
        # With no certificate, or no TLS in this build, torch then refuses for that reason instead.
        with mock.patch.object(_core, "Exchange", wraps=_core.Exchange) as exchange:
            return str(raised(rg.init_dist, [], connect="on_demand")), exchange.call_args.args[2]

    for message, connect in job.run(2, main, GLOO_DEVICE_TRANSPORT="TCP_TLS"):
        assert ("lazy" in message.lower(), connect) == (False, "eager")


def test_a_group_of_more_than_64_reads_further_addresses_at_first_use(job):
    def main(rank):
        rg.init_dist([])
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        check_sum(None, range(66))
        total = gather(dist.group.WORLD, 11)
        assert rank != 11 or total == 66
        dist.barrier()
        if rank == 65:
            # 65 and 20 are not neighbours, so only the store knows where 20 listens.
            assert store.delete_key(f"rankgroups/{current().epoch:016x}/later/20")
            with pytest.raises(RuntimeError, match="rank 20 has destroyed the group"):
                dist.send(torch.ones(1), 20)
        dist.barrier()

    job.run(66, main, deadline=200)
