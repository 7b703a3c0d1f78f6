"""NCCL groups that are suspended, aborted and resumed."""

import ctypes
import os
import re
import runpy
import threading
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import gpu
import harness
import pytest
import replay
import torch
import torch.distributed as dist
from checks import CYCLES, HEAP_NOISE, allocated, check_sum, footprint, meet, raised
from gpu import sizes
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh

import rankgroups as rg
from rankgroups._torch import nccl_features

PAIRS = [(0, 1), (2, 3)]


def use(group):
    check_sum(group, dist.get_process_group_ranks(group), gpu.device())


def route():
    rg.install()
    dist.init_process_group("nccl", device_id=gpu.device())


def open_communicators():
    made = len(gpu.calls("ready"))
    return made - len(gpu.calls("destroy")) - len(gpu.calls("abort"))


def test_lazy_groups_come_back_as_they_were_and_shared_ones_shared(gpu_job, nccl_class):
    def main(rank):
        options = dist.ProcessGroupNCCL.Options()
        options.config.max_ctas = 4
        layout = rg.Layout(a=PAIRS, b=PAIRS, own=PAIRS, late=[(0, 2), (1, 3)], idle=PAIRS)
        groups = rg.init_dist(
            layout, lazy=["late", "idle"], share=["a", "b"], pg_options={"own": options}
        )
        handles = [dist.group.WORLD, *(group.device_group for group in groups)]
        handles.remove(groups["idle"].device_group)
        kind = type(handles[1]._get_backend(gpu.device()))
        assert sizes() == [4, 2, 2]
        for _ in range(2):
            for group in handles:
                use(group)
            before = len(sizes())
            freed = rg.suspend()
            assert (freed.communicators, len(gpu.calls("destroy"))) == (4, before)
            assert freed.memory > 0
            with pytest.raises(dist.DistBackendError, match="has been suspended"):
                use(handles[1])
            rg.resume()
            assert sizes()[before:] == [4, 2, 2, 2]
            assert type(handles[1]._get_backend(gpu.device())) is kind
        by_label = {each.label: each for each in rg.usage()}
        assert by_label["b"].shares == by_label["a"].name
        assert (by_label["late"].connected, by_label["idle"].connected) == (True, False)
        assert groups["own"].device_group._get_backend(gpu.device()).options.config.max_ctas == 4
        with rg.suspended(["a"]) as freed:
            use(groups["b"].device_group)
        use(groups["a"].device_group)
        assert (freed.communicators, len(sizes())) == (0, before + 4)
        assert {call["device"] for call in gpu.calls("init")} == {str(gpu.device().index)}
        groups.destroy()

    gpu_job.run(4, main, **nccl_class)


@pytest.mark.parametrize("start", ["routed", "unbound", "unrouted splits"])
def test_a_mesh_and_compiled_code_work_across_a_suspension(gpu_job, nccl_class, start):
    def main(rank):
        from torch.distributed.tensor import DTensor, Partial

        if start == "unbound":
            rg.install()
            dist.init_process_group("nccl")
        else:
            route() if start == "routed" else rg.init_dist([])
        mesh = init_device_mesh("cuda", (2, 2))
        total = torch.compile(
            lambda tensor: functional.all_reduce(tensor, "sum", mesh.get_group(1)),
            backend="eager",
        )
        ones = DTensor.from_local(torch.ones(2).to(gpu.device()), mesh, [Partial(), Partial()])
        names = [group.group_name for group in mesh.get_all_groups()]
        for _ in range(2):
            assert ones.full_tensor().cpu().tolist() == [4, 4]
            assert total(torch.ones(1).to(gpu.device())).cpu().item() == 2
            with rg.suspended():
                assert gpu.REAL or open_communicators() == 0
            for group in mesh.get_all_groups():
                use(group)
        assert [group.group_name for group in mesh.get_all_groups()] == names
        dist.destroy_process_group()

    gpu_job.run(4, main, sets_device=start != "unbound", imports_dynamo=True, **nccl_class)


@pytest.mark.skipif(gpu.REAL, reason="eight ranks' communicators do not fit one GPU")
def test_megatrons_groups_work_across_a_suspension(gpu_job, nccl_class):
    def main(rank):
        route()
        replay.make_groups(trace := replay.load("megatron-core"))
        before = replay.run_operations(trace, gpu.device())
        with rg.suspended() as freed:
            assert (freed.communicators, open_communicators()) == (8, 0)
        assert (replay.run_operations(trace, gpu.device()), open_communicators()) == (before, 8)
        dist.destroy_process_group()

    gpu_job.run(8, main, RANKGROUPS_SHARE="1", **nccl_class)


def test_nccls_own_suspend_keeps_the_communicators(gpu_job, nccl_class):
    def main(rank):
        groups = rg.init_dist(rg.Layout(a=PAIRS, b=PAIRS, c=PAIRS), share=["a", "b"], lazy=["c"])
        if not nccl_features.nccl_can_suspend():
            assert "it needs NCCL 2.29.7 or later" in str(raised(rg.suspend, close=False))
        else:
            with rg.suspended(["a"], close=False) as freed:
                use(groups["b"].device_group)
            assert freed.communicators == 0
            with rg.suspended(close=False) as freed:
                with pytest.raises(dist.DistBackendError, match="has been suspended"):
                    use(groups["a"].device_group)
                assert (freed.communicators, freed.memory > 0, sizes()) == (2, True, [4, 2])
            assert (sizes(), gpu.calls("destroy")) == ([4, 2], [])
            rg.suspend(close=False)
            assert rg.suspend().descriptors > 0
            rg.resume()
        for group in groups:
            use(group.device_group)
        groups.destroy()

    gpu_job.run(4, main, **nccl_class)


def test_what_could_reach_a_freed_communicator_is_refused(gpu_job, nccl_class):
    def main(rank):
        # The stand-in captures nothing, so only torch's own capture is left out.
        graphs = torch._C._CUDAGraph
        stubs = dict.fromkeys(("capture_begin", "capture_end", "reset"), lambda *_, **__: None)
        with mock.patch.multiple(torch.cuda.CUDAGraph, **stubs):
            groups = rg.init_dist(dict.fromkeys(("graph", "pool", "raw"), (0, 1)))
            graph = graphs.__new__(torch.cuda.CUDAGraph)
            graph.capture_begin()
            use(groups["graph"].device_group)
            graph.capture_end()
            assert "a CUDA graph has captured" in str(raised(rg.suspend))
            with rg.suspended(["pool", "raw"]):
                use(groups["graph"].device_group)
            graph.reset()
        backend, pool = groups["pool"].device_group._get_backend(gpu.device()), torch.cuda.MemPool()
        # The keyword differs between torch's classes.
        keyword = re.search(r", (\w+):", backend.register_mem_pool.__doc__)[1]
        backend.register_mem_pool(symm=False, **{keyword: pool})
        assert "memory is registered with it" in str(raised(rg.suspend))
        backend.deregister_mem_pool(pool)
        with rg.suspended():
            pass
        if hasattr(backend, "_comm_ptr"):
            groups["raw"].device_group._get_backend(gpu.device())._comm_ptr()
            assert "has taken its communicator's address" in str(raised(rg.suspend))
        for group in groups:
            use(group.device_group)
        groups.destroy()

    gpu_job.run(2, main, **nccl_class)


def test_an_abort_ends_a_wait_for_a_first_use(gpu_job, nccl_class):
    def main(rank):
        groups = rg.init_dist({"a": (0, 1), "b": (0, 1)}, lazy=["a"], share=["world", "b"])
        if rank == 0:
            (timer := threading.Timer(0.5, rg.abort, [["a"]])).start()
            with pytest.raises(RuntimeError, match="has been aborted"):
                use(groups["a"].device_group)
            timer.join()
        os.environ["JOB_STORE_PORT"] = os.environ["MASTER_PORT"]
        harness.gather_ranks()
        rg.abort(["a", "b"])
        assert [each.suspended for each in rg.usage() if each.backend == "nccl"] == [True] * 3
        rg.resume()
        for group in groups:
            use(group.device_group)
        groups.destroy()

    gpu_job.run(2, main, **nccl_class)


@pytest.mark.parametrize("end", [rg.suspend, rg.abort])
def test_work_can_be_waited_for_after_a_resume(gpu_job, nccl_class, end):
    def main(rank):
        route()
        group, tensors = dist.new_group(), [torch.ones(2).to(gpu.device()) for _ in range(3)]
        works = [dist.all_reduce(tensors[0], group=group, async_op=True)]
        works.append((dist.irecv if rank else dist.isend)(tensors[1], 1 - rank, group))
        pending = functional.all_reduce(tensors[2], "sum", group)
        torch.cuda.synchronize()
        harness.gather_ranks()
        if end is rg.abort and gpu.is_nccl2(nccl_class):
            # Its abort may fail a work that it has not yet seen complete. It looks in a `wait`.
            for _ in range(2):
                dist.barrier(group, async_op=True).wait()
        end()
        rg.resume()
        for work in works:
            work.wait()
        assert pending.cpu().tolist() == tensors[0].cpu().tolist() == [2, 2]
        dist.destroy_process_group()

    def perturbed(rank):
        # M_PERTURB: what is freed is overwritten.
        ctypes.CDLL(None).mallopt(-6, 165)
        os.environ["JOB_STORE_PORT"] = os.environ["MASTER_PORT"]
        main(rank)

    gpu_job.run(2, perturbed, imports_dynamo=True, **nccl_class)


def test_cycles_leave_no_keys_and_no_more_memory_than_on_stock_torch(gpu_job, nccl_class):
    def main(rank):
        route()
        groups = [dist.new_group(group_desc=label) for label in ("a", "b", "late")]
        store, seen = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"])), []
        for cycle in range(CYCLES):
            for group in groups:
                use(group)
            # An abort waits for no peer. This leaves two keys.
            meet(f"{cycle}")
            rg.abort() if cycle % 4 == 1 else rg.suspend()
            if cycle in (2, CYCLES - 1):
                seen.append((*footprint(), store.num_keys() - 2 * cycle, allocated()))
            rg.resume()
        dist.destroy_process_group()
        return seen

    def on_stock(rank):
        """What torch and NCCL themselves keep of as many communicators."""
        store, heap = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"])), []
        for cycle in range(CYCLES):
            own = dist.PrefixStore(str(cycle), store)
            dist.init_process_group(
                "nccl", store=own, rank=rank, world_size=2, device_id=gpu.device()
            )
            for group in (dist.group.WORLD, dist.new_group(), dist.new_group()):
                use(group)
            dist.destroy_process_group()
            if cycle in (2, CYCLES - 1):
                footprint()
                heap.append(allocated())
        return heap[1] - heap[0]

    env = {"TORCH_FR_BUFFER_SIZE": "0", **nccl_class}
    stocks = max(gpu_job.run(2, on_stock, **env))
    env |= {"RANKGROUPS_SHARE": "a,b", "RANKGROUPS_LAZY": "late"}
    for early, late in gpu_job.run(2, main, **env):
        # The peer may be a step ahead.
        assert (late[:2], late[2] < early[2] + 16) == (early[:2], True), (early, late)
        assert late[3] - early[3] < stocks + HEAP_NOISE, (early, late, stocks)


@pytest.mark.parametrize("lazy", ["0", "1"])
def test_a_new_process_joins_a_routed_mesh(gpu_job, nccl_class, lazy):
    def start():
        route()
        return [*init_device_mesh("cuda", (2, 2)).get_all_groups(), dist.group.WORLD]

    def life(rank):
        groups = start()
        for group in groups:
            use(group)
        harness.gather_ranks()
        if rank == 1:
            os._exit(0)
        rg.abort()
        return groups

    def main(rank):
        os.environ["JOB_STORE_PORT"] = os.environ["MASTER_PORT"]
        # Rank 1's first life is a child, so that this process can be its second.
        if rank == 1 and (child := os.fork()):
            os.waitpid(child, 0)
            groups = start()
        else:
            groups = life(rank)
        new = rg.resume()
        for group in (*groups, *init_device_mesh("cuda", (2, 2)).get_all_groups()):
            use(group)
        dist.destroy_process_group()
        return new

    found = gpu_job.run(4, main, sets_device=False, RANKGROUPS_LAZY=lazy, **nccl_class)
    assert found == [[1]] * 4


@pytest.mark.parametrize("maker", ["gloo", "nccl", "connect_group"])
def test_the_recipe_for_slime_and_miles(gpu_job, nccl_class, maker):
    def weights_group(rank):
        server = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        store, place = dist.PrefixStore("weights", server), rank // 2
        if maker == "connect_group":
            return rg.connect_group("weights", store=store, rank=place, world_size=2)
        # As they make it, with torch's private helper, which must not split it from the world.
        c10d, world = dist.distributed_c10d, dist.group.WORLD
        bound, world.bound_device_id = world.bound_device_id, None
        group, _ = c10d._new_process_group_helper(
            2, place, [], dist.Backend(maker), store, "weights", timeout=timedelta(seconds=60)
        )
        world.bound_device_id, c10d._world.pg_group_ranks[group] = bound, {0: 0, 1: 1}
        return group

    def send_weights(group):
        total = torch.ones(1).to("cpu" if maker == "gloo" else gpu.device())
        group.allreduce([total]).wait()
        assert total.cpu().item() == 2

    def main(rank):
        recipe = SimpleNamespace(**runpy.run_path(harness.ROOT / "examples/reloading.py"))
        recipe.monkey_patch_torch_dist()
        dist.init_process_group("nccl")
        recipe.register_default_process_group(timeout=timedelta(minutes=10))
        on_gloo = dist.new_group(backend="gloo")
        pair = [dist.new_group(ranks) for ranks in PAIRS][rank // 2]
        if (weights := weights_group(rank) if rank % 2 == 0 else None) is not None:
            send_weights(weights)
            assert "is between jobs" in str(raised(rg.suspend, [weights]))
        for _ in range(2):
            recipe.reload_process_groups()
            use(dist.group.WORLD), use(pair)
            recipe.destroy_process_groups()
            recipe.destroy_process_groups()
            assert open_communicators() == (weights is not None and maker != "gloo")
            check_sum(on_gloo, range(4))
            recipe.reload_process_groups()
        with rg.suspended():
            if weights is not None:
                send_weights(weights)
        use(pair)

    gpu_job.run(4, main, sets_device=False, **nccl_class)
