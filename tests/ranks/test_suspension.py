"""Groups that give up their communicators, and get new ones behind the same handles."""

import gc
import os
import re
import threading
import time
from datetime import timedelta

import harness
import pytest
import torch
import torch.distributed as dist
from checks import (
    CYCLES,
    HEAP_GROWTH,
    SPLITS_ON_CPU,
    all_are,
    allocated,
    check_groups,
    check_sum,
    footprint,
    raised,
)
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh

import rankgroups as rg
from rankgroups._torch import features

SQUARE = rg.Mesh(sp=2, tp=2)


def use_all():
    groups = dist.distributed_c10d._world.pg_map
    for group in sorted(groups, key=lambda each: dist.get_process_group_ranks(each)):
        check_sum(group, dist.get_process_group_ranks(group))


def described():
    return [
        (group, group.group_name, group.group_desc, group.rank(), features.timeout_of(group))
        for group in dist.distributed_c10d._world.pg_map
    ]


def route():
    rg.install()
    dist.init_process_group("gloo")
    made = [
        dist.new_group(ranks, timeout=timedelta(seconds=77)) for ranks in ([0, 1], [1, 2, 3], [3])
    ]
    if SPLITS_ON_CPU:
        made.append(dist.split_group(split_ranks=[[0, 2], [1, 3]]))
    return [group for group in made if isinstance(group, dist.ProcessGroup)]


@pytest.mark.parametrize("start", ["eager", "on_demand", "routed", "checked"])
def test_the_same_handles_work_again(job, start):
    def main(rank):
        store, idle = harness.side_store(), footprint()
        if start == "checked":
            dist.set_debug_level(dist.DebugLevel.DETAIL)
        if start == "routed":
            group = route()[0]
        else:
            group = rg.init_dist(SQUARE, connect=start.replace("checked", "eager"))["tp"].cpu_group
        use_all()
        dist.distributed_c10d._get_default_store().set("note", "kept")
        features.backend_of(group).set_timeout(timedelta(seconds=55))
        before, busy = described(), footprint()
        # The program may hold on to finished work.
        (work := dist.barrier(async_op=True)).wait()
        for _ in range(2):
            freed = rg.suspend()
            assert set(freed.groups) == {name for _, name, *_ in before}
            assert (freed.threads > 0, freed.descriptors > 0, freed.memory) == (True, True, None)
            assert all(each.suspended and not each.connected for each in rg.usage())
            with pytest.raises(RuntimeError, match=r"the world has been suspended; call .*resume"):
                dist.barrier()
            with pytest.raises(RuntimeError, match=r"group .*\(\d, \d.* has been suspended"):
                functional.all_reduce(torch.ones(1), "sum", group)
            assert rg.suspend().groups == ()
            work = None
            # All that is left is the connection to the store.
            if start != "checked":
                assert footprint((idle[0], idle[1] + 1)) == (idle[0], idle[1] + 1)
            assert (rg.resume(), rg.resume()) == ([], [])
            assert described() == before
            use_all()
        assert footprint()[0] <= busy[0]
        assert (dist.distributed_c10d._get_default_store().get("note"), work) == (b"kept", None)
        check_sum(dist.new_group([0, 1, 2, 3]), range(4))
        dist.destroy_process_group()
        del store

    job.run(4, main)


def test_some_groups_are_suspended_by_their_members_alone(job):
    def main(rank):
        groups = rg.init_dist(rg.Layout(SQUARE, far=(0, 3)))
        if rank in (0, 3):
            with rg.suspended(["far"]) as freed:
                assert len(freed.groups) == 2
                check_sum(groups["tp"].cpu_group, groups["tp"].group_members)
        else:
            assert rg.suspend(["far"]).groups == ()
            check_sum(groups["tp"].cpu_group, groups["tp"].group_members)
        rg.suspend([groups["tp"], dist.group.WORLD])
        check_sum(groups["sp"].cpu_group, groups["sp"].group_members)
        rg.suspend()
        rg.resume(["tp"])
        check_sum(groups["tp"].cpu_group, groups["tp"].group_members)
        rg.resume()
        check_groups(groups)
        rg.suspend(["sp"])
        dist.destroy_process_group(groups["sp"].cpu_group)
        rg.resume()
        check_sum(groups["sp"].device_group, groups["sp"].group_members)
        rg.suspend()
        groups.destroy()
        assert not dist.is_initialized()

    job.run(4, main)


def test_pending_work_finishes_first(job):
    def main(rank):
        rg.init_dist([])
        total, message = torch.ones(1 << 20), torch.tensor([rank])
        if rank == 1:
            harness.side_store().wait(["suspending"])
        works = [dist.all_reduce(total, async_op=True)]
        works.append(dist.isend(message, 0) if rank else dist.irecv(message))
        harness.side_store().set("suspending", "")
        rg.suspend()
        assert (total.unique().tolist(), message.item()) == ([2], 1)
        assert [work.wait() for work in works] == [True, True]

    job.run(2, main)


def test_work_that_cannot_finish_suspends_nothing(job):
    def main(rank):
        harness.gather_ranks()
        rg.init_dist([], startup_timeout=3)
        message = torch.zeros(1)
        work = dist.irecv(message, 1) if rank == 0 else None
        error = raised(rg.suspend)
        harness.side_store().set(f"failed {rank}", "")
        harness.side_store().wait(["failed 0"])
        work.wait() if work else dist.send(torch.ones(1), 0)
        check_sum(None, range(2))
        return error

    first, second = job.run(2, main)
    assert "the pending work of the world did not finish within 3 s" in str(first)
    assert "rank 0" in str(second)


@pytest.mark.parametrize("call", ["suspend", "resume"])
def test_an_absent_member_is_named_and_the_call_can_be_made_again(job, call):
    def main(rank):
        harness.gather_ranks()
        groups, store = rg.init_dist(rg.Mesh(tp=3), startup_timeout=3), harness.side_store()
        if call == "resume":
            rg.suspend()
        error = None if rank == 2 else raised(getattr(rg, call))
        assert [each.suspended for each in rg.usage()] == [call == "resume"] * 3
        store.set(f"tried {rank}", "")
        store.wait(["tried 0", "tried 1", "tried 2"])
        getattr(rg, call)()
        rg.resume()
        check_groups(groups)
        return error

    errors = job.run(3, main)[:2]
    all_are(errors, rg.StartupTimeout, f"2 of 3 ranks of {call}")
    assert [error.missing_ranks for error in errors] == [[2], [2]]


def test_what_cannot_be_rebuilt_is_refused_on_all_before_anything_goes(job):
    def main(rank):
        groups = rg.init_dist(rg.Mesh(tp=2))
        between = rg.connect_group("apart", store=harness.side_store(), rank=rank, world_size=2)
        assert "is between jobs" in str(raised(rg.suspend, [between]))
        assert "NCCL's own suspend, but none" in str(raised(rg.suspend, close=False))
        own = dist.new_group([0], use_local_synchronization=True)
        error = raised(rg.suspend)
        check_groups(groups)
        if rank == 0:
            dist.destroy_process_group(own)
        with rg.suspended():
            check_sum(between, range(2))
        return error

    own, peers = job.run(2, main)
    all_are([own], rg.LayoutError, "cannot take group (0): torch has built it by itself")
    all_are([peers], rg.PeerFailed, "rank 0", "cannot take group (0)")


@pytest.mark.parametrize("connect", ["eager", "on_demand"])
@pytest.mark.parametrize("blocked", ["all_reduce", "future", "recv", "any source", "large"])
def test_an_abort_ends_what_is_blocked_here_and_on_peers(job, connect, blocked):
    def block(rank, groups):
        tensor = torch.ones(1 << 22 if blocked == "large" else 1)
        # Each waits for the other, in another group.
        group = groups["tp"].cpu_group if rank else None
        while blocked == "large":
            dist.all_reduce(tensor)
        if blocked == "all_reduce":
            dist.all_reduce(tensor, group=group)
        elif blocked == "future":
            dist.all_reduce(tensor, group=group, async_op=True).get_future().wait()
        else:
            dist.recv(tensor, 1 - rank if blocked == "recv" or rank else None)

    def main(rank):
        groups = rg.init_dist(rg.Mesh(tp=2), connect=connect)
        # A peer that is half way through a message learns of nothing until it aborts too.
        timer = threading.Timer(0.5, rg.abort)
        if rank == 0 or blocked == "large":
            timer.start()
        with pytest.raises(RuntimeError):
            block(rank, groups)
        if blocked == "large":
            timer.cancel()
            timer.join()
        rg.abort()
        rg.abort()
        with pytest.raises(RuntimeError, match="the world has been aborted; call"):
            dist.barrier()
        assert rg.resume() == []
        check_groups(groups)

    job.run(2, main, deadline=40)


@pytest.mark.parametrize("how", ["suspend", "resume", "destroyed"])
def test_a_group_that_only_some_members_name_is_named(job, how):
    def main(rank):
        rg.init_dist([])
        group, world = rg.new_group([0, 1], group_desc="odd"), dist.group.WORLD
        listed = [world, group][: 2 - (rank == 1)]
        if how == "suspend":
            error = raised(rg.suspend, listed)
        else:
            rg.suspend()
            if how == "destroyed" and rank == 1:
                dist.destroy_process_group(group)
            error = raised(rg.resume, listed)
            if how == "destroyed" and rank == 0:
                dist.destroy_process_group(group)
        rg.resume()
        use_all()
        return error

    errors = job.run(3, main)
    all_are(errors, rg.PlanMismatch, "disagree on which groups")
    assert re.search(r'group "odd" \(0, 1\): left out.* or destroyed by rank 1', str(errors[0]))


def test_an_inner_block_leaves_the_outer_ones_groups_suspended(job):
    def main(rank):
        rg.init_dist(rg.Layout(a=[(0, 1)], b=[(0, 1)]))
        with rg.suspended(["a"]):
            with rg.suspended():
                pass
            assert {each.label for each in rg.usage() if each.suspended} == {"a", "a:cpu"}
        use_all()

    job.run(2, main)


def test_a_forked_child_leaves_its_parents_groups_alone(job):
    def main(rank):
        rg.init_dist([(0, 1)])
        if not (child := os.fork()):
            rg.abort()
            os._exit("forked child" not in str(raised(rg.suspend)))
        assert os.waitpid(child, 0)[1] == 0
        use_all()

    job.run(2, main)


def test_a_suspend_that_waits_ends_at_its_timeout_or_an_abort(job):
    def main(rank):
        rg.init_dist([], startup_timeout=600)
        if rank == 1:
            return harness.side_store().wait(["end"])
        assert raised(rg.suspended(startup_timeout=2).__enter__).missing_ranks == [1]
        threading.Timer(1, rg.abort).start()
        assert "abort was called during suspend" in str(raised(rg.suspend))
        return harness.side_store().set("end", "")

    job.run(2, main)


def test_an_abort_ends_a_resume(job):
    def main(rank):
        rg.init_dist([])
        rg.suspend()
        if rank == 0:
            ended = threading.Event()

            def keep_aborting():
                while not ended.wait(0.3):
                    rg.abort()

            (thread := threading.Thread(target=keep_aborting)).start()
            assert "abort was called during resume" in str(raised(rg.resume))
            ended.set()
            thread.join()
            harness.side_store().set("ended", "")
        harness.side_store().wait(["ended"])
        rg.resume()
        check_sum(None, range(2))

    job.run(2, main)


def test_models_train_across_a_suspension_as_without_one(job):
    def main(rank):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import Shard, distribute_tensor

        rg.install()
        dist.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

        @torch.compile(backend="aot_eager", fullgraph=True)
        def total(tensor):
            return functional.all_reduce(tensor, "sum", mesh["tp"]) + 1

        def train(between):
            torch.manual_seed(0)
            models = [
                torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4)),
                fully_shard(torch.nn.Linear(4, 4), mesh=mesh),
            ]
            matrix = distribute_tensor(torch.randn(4, 4), mesh, [Shard(0), Shard(1)])
            optimizers, results = [torch.optim.SGD(m.parameters(), 0.1) for m in models], []
            torch.manual_seed(rank)
            for _ in range(3):
                for model, optimizer in zip(models, optimizers, strict=True):
                    (loss := model(torch.randn(2, 4)).square().mean()).backward()
                    optimizer.step()
                    results.append(total(loss.detach()).item())
                results.append((matrix @ matrix).full_tensor().tolist())
                between()
            return results

        assert train(lambda: (rg.suspend(), rg.resume())) == train(lambda: None)

    job.run(4, main, deadline=200)


@pytest.mark.parametrize("start", ["init_dist", "routed"])
def test_cycles_leave_nothing_behind(job, start):
    def main(rank):
        route() if start == "routed" else rg.init_dist(SQUARE, connect="on_demand")
        store, seen = harness.side_store(), []
        for cycle in range(CYCLES):
            rg.abort() if cycle % 4 == 1 else rg.suspend()
            rg.resume()
            use_all()
            dist.barrier()
            if cycle in (7, CYCLES - 1):
                gc.collect()
                seen.append((footprint()[1], len(gc.get_objects()), store.num_keys(), allocated()))
            # An abort does not wait for a peer to finish.
            store.set(f"at {rank}", str(cycle))
            while any(int(store.get(f"at {peer}")) < cycle for peer in range(4)):
                time.sleep(0.002)
        return seen

    # The flight recorder would grow until its ring is full.
    for early, late in job.run(4, main, deadline=280, TORCH_FR_BUFFER_SIZE="0"):
        # A slow call leaves a few keys.
        assert [
            after - before < room
            for before, after, room in zip(early, late, (1, 20, 8, HEAP_GROWTH), strict=True)
        ] == [True] * 4, (early, late)


def test_a_python_wrapper_of_a_group_is_called_what_it_is(job):
    def main(rank):
        class Reloadable(dist.ProcessGroup):
            pass

        rg.init_dist([])
        calls = rg.suspend, rg.resume, rg.abort, rg.watch, rg.confirm, rg.warm_up
        errors = [raised(call, [Reloadable(0, 1)]) for call in calls]
        all_are(errors, rg.LayoutError, "got a Reloadable", "pass the group that it wraps")

    job.run(1, main)
