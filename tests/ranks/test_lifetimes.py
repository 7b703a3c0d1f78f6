"""Nothing is held for longer than stock torch holds it, and hooks see what callers get."""

import gc
import os
import threading
import time
import tracemalloc
import weakref
from datetime import timedelta

import gpu
import harness
import observe
import pytest
import torch
import torch.distributed as dist
from checks import SPLITS_ON_CPU, check_sum
from torch.distributed.device_mesh import init_device_mesh

import rankgroups as rg
from rankgroups._adapters import routing

#: Among six ranks, 0 and 3 are not neighbours.
WAYS = pytest.mark.parametrize("way", ["stock", "eager", "on_demand"])


def run(job, way, size, main):
    def start(rank):
        if way != "stock":
            rg.install()
        dist.init_process_group("gloo")
        result = main(rank)
        harness.gather_ranks()
        return result

    return job.run(size, start, RANKGROUPS_CONNECT=way.replace("stock", ""))


def tracked(references):
    references.append(weakref.ref((tensor := torch.ones(4)).untyped_storage()))
    return tensor


@WAYS
def test_the_tensors_of_finished_messages_are_freed_at_once(job, way):
    def main(rank):
        groups = [dist.new_group()]
        if SPLITS_ON_CPU and way != "on_demand":
            groups.append(dist.split_group(None, [list(range(6))]))
        for group in groups if rank in (0, 3) else ():
            start, tensors = dist.irecv if rank else dist.isend, []
            works = [start(tracked(tensors), 3 - rank, group) for _ in range(70)]
            while works:
                works.pop(0).wait()
            for _ in range(3):
                assert not any(observe.alive(tensors))
                dist.recv(tracked(tensors), None, group) if rank else dist.send(
                    tracked(tensors), 3, group
                )

    run(job, way, 6, main)


@WAYS
@pytest.mark.parametrize("sender", [0, 3])
def test_the_tensor_of_a_send_whose_handle_was_dropped_is_freed(job, way, sender):
    def main(rank):
        tensors, store = [], harness.side_store()
        if rank == 3 - sender:
            work = dist.irecv(torch.zeros(4), sender)
            store.set("waiting", "")
            store.wait(["dropped"])
            # On stock gloo the send is lost if the news of this receive has not reached it.
            work.wait() if way == "on_demand" else None
        elif rank == sender:
            store.wait(["waiting"])
            dist.isend(tracked(tensors), 3 - sender)
            store.set("dropped", "")
        return observe.alive(tensors, 20)

    assert run(job, way, 6, main)[sender] == [False]


def test_sends_that_are_dropped_and_never_received_share_one_thread(job):
    def main(rank):
        group, tensors = dist.new_group(), []
        before = len(observe.thread_names())
        for _ in range(100 if rank == 0 else 0):
            dist.isend(tracked(tensors), 3, group)
        # The other is the one that watches the connection.
        assert len(observe.thread_names()) <= before + 2
        dist.barrier()
        dist.destroy_process_group(group)
        del group
        assert not any(observe.alive(tensors, 20))

    run(job, "on_demand", 6, main)


@WAYS
def test_a_second_threads_wait_for_a_receive_keeps_its_timeout(job, way):
    def main(rank):
        if rank:
            return None
        work = dist.irecv(torch.zeros(1), 3)
        first = threading.Thread(target=observe.outcome, args=[work.wait], daemon=True)
        first.start()
        time.sleep(0.3)
        with pytest.raises(RuntimeError, match="Timed out"):
            work.wait(timedelta(seconds=0.3))
        first.join(20)
        return first.is_alive()

    assert run(job, way, 6, main)[0] is False


def hooks_see_the_child_of_a_split(device):
    children, names = [], []

    def after(call):
        if (child := getattr(call, "group", None)) is not None:
            children.append(child)
            child.register_pre_hook(5, lambda operation: names.append(str(operation.name)))

    dist.group.WORLD.register_post_hook(77, after)
    check_sum(child := dist.split_group(None, [[0, 1]]), (0, 1), device)
    return [each is child for each in children], names


HAS_HOOKS = pytest.mark.skipif(
    not hasattr(dist.ProcessGroup, "register_post_hook"), reason="this torch has no hooks"
)


@HAS_HOOKS
@pytest.mark.skipif(not SPLITS_ON_CPU, reason="this torch splits only a bound world")
def test_a_hook_gets_the_group_that_a_split_returns():
    def seen(way):
        with harness.Job() as job:
            return run(job, way, 2, lambda _: hooks_see_the_child_of_a_split("cpu"))

    assert seen("eager") == seen("stock")


@HAS_HOOKS
def test_a_hook_gets_the_group_that_an_nccl_split_returns(gpu_job, nccl_class):
    def seen(routed):
        def main(rank):
            if routed:
                rg.install()
            dist.init_process_group("nccl", device_id=gpu.device())
            return hooks_see_the_child_of_a_split(gpu.device())

        return gpu_job.run(2, main, **nccl_class)

    assert seen(True) == seen(False)


def growth_per_cycle(make, device, cycles=60):
    """In bytes of Python's heap that rankgroups has allocated."""
    sizes = []
    tracemalloc.start()
    for cycle in range(2 * cycles + 1):
        for group in make():
            check_sum(group, dist.get_process_group_ranks(group), device)
            dist.destroy_process_group(group)
        if cycle in (cycles, 2 * cycles):
            # The report keeps a fixed number of the latest calls.
            for calls in routing._router.calls.values():
                calls.clear()
            # torch keeps an empty list for each group that it has destroyed.
            by_tag = dist.distributed_c10d._world.tags_to_pg
            kept = {tag: groups for tag, groups in by_tag.items() if groups}
            by_tag.clear(), by_tag.update(kept)
            gc.collect()
            ours = tracemalloc.Filter(True, f"{os.path.dirname(rg.__file__)}/*")
            traces = tracemalloc.take_snapshot().filter_traces([ours]).traces
            sizes.append(sum(trace.size for trace in traces))
    dist.barrier()
    return (sizes[1] - sizes[0]) / cycles


def split_twice():
    parent = dist.new_group()
    return [dist.split_group(parent, [[0, 1]]), parent]


MAKERS = {
    "new_group": lambda _: [dist.new_group(), dist.new_group(use_local_synchronization=True)],
    "ours": lambda _: [rg.new_group()],
    "split": lambda device: split_twice() if SPLITS_ON_CPU or device != "cpu" else [],
    "mesh": lambda device: (
        set(init_device_mesh(device, (2, 1)).get_all_groups()) - {dist.group.WORLD}
    ),
    "our mesh": lambda device: rg.init_device_mesh(device, (2, 1)).get_all_groups(),
    "init_dist": lambda _: [rg.init_dist([(0, 1)], mixed=True)[0, 1].device_group],
}
#: Tables that are pruned now and then are not always equally full.
NOISE = 100


@pytest.mark.parametrize("maker", MAKERS)
def test_groups_that_are_made_and_destroyed_leave_nothing(job, maker):
    def main(rank):
        return growth_per_cycle(lambda: MAKERS[maker]("cpu"), "cpu")

    assert max(run(job, "eager", 2, main)) < NOISE


@pytest.mark.parametrize("lazy", ["0", "1"])
def test_nccl_groups_that_are_made_and_destroyed_leave_nothing(gpu_job, lazy):
    def main(rank):
        rg.install()
        dist.init_process_group("nccl", device_id=gpu.device())
        return growth_per_cycle(split_twice, gpu.device())

    assert max(gpu_job.run(2, main, RANKGROUPS_LAZY=lazy)) < NOISE
