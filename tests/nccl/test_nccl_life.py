"""NCCL groups that are suspended, aborted and resumed while something else goes on or fails."""

import contextlib
import os
import pickle
import threading
import time
from datetime import timedelta
from unittest import mock

import gpu
import pytest
import torch
import torch.distributed as dist
from checks import all_are, check_sum, meet, raised
from torch.distributed import distributed_c10d as c10d

import rankgroups as rg
from rankgroups._torch import nccl_features

pytestmark = pytest.mark.skipif(gpu.REAL, reason="these read what only the stand-in records")


@pytest.fixture
def run(gpu_job, nccl_class):
    """Ranks survive a failed operation."""
    return lambda size, main, **env: gpu_job.run(
        size, main, **{"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2", **env, **nccl_class}
    )


def route(seconds=60):
    rg.install()
    dist.init_process_group("nccl", device_id=gpu.device(), timeout=timedelta(seconds=seconds))


def use(group=None):
    check_sum(group, dist.get_process_group_ranks(group or dist.group.WORLD), gpu.device())


def number(value=1.0):
    return torch.tensor([float(value)]).to(gpu.device())


def backend(group=None):
    return (group or dist.group.WORLD)._get_backend(gpu.device())


def ring(base, group=None):
    rank, size, box = dist.get_rank(), dist.get_world_size(), number(0)
    sending = dist.P2POp(dist.isend, number(base + rank), (rank + 1) % size, group)
    receiving = dist.P2POp(dist.irecv, box, (rank - 1) % size, group)
    for work in dist.batch_isend_irecv([sending, receiving]):
        work.wait()
    assert box.cpu().item() == base + (rank - 1) % size


def pass_along(group):
    """Each rank gets a pair with each neighbour, if the group is lazy."""
    if (rank := dist.get_rank()) > 0:
        dist.recv(number(), rank - 1, group)
    if rank < dist.get_world_size() - 1:
        dist.send(number(), rank + 1, group)
    torch.cuda.synchronize()


def can_pause():
    """Where it cannot, that is an error."""
    if not nccl_features.nccl_can_suspend():
        assert "it needs NCCL 2.29.7" in str(raised(rg.suspend, close=False))
    return nccl_features.nccl_can_suspend()


@pytest.mark.parametrize("cause", ["abort", "suspend", "pause"])
def test_sums_are_right_after_a_batch_has_failed(run, cause):
    def main(rank):
        route()
        use()
        meet("used")
        if cause == "abort":
            rg.abort()
        else:
            rg.suspend(close=cause == "suspend" or not can_pause())
        with pytest.raises(RuntimeError):
            ring(0)
        rg.resume()
        use()
        ring(10)

    run(2, main)


def test_an_abort_may_come_at_any_point_of_a_batch(run):
    def main(rank):
        route()
        for attempt in range(8):
            meet(f"attempt {attempt}")
            (timer := threading.Timer(0.01 + 0.001 * attempt, rg.abort)).start()
            with contextlib.suppress(RuntimeError, AssertionError):
                while True:
                    ring(0)
            timer.join()
            rg.resume()
            use()

    run(2, main)


@pytest.mark.parametrize("pairs_again", [False, True])
def test_a_batch_works_after_one_has_failed_in_a_lazy_group_with_pairs(run, pairs_again):
    def pair_up(rank):
        if rank < 2:
            (dist.send, dist.recv)[rank](number(), 1 - rank)
            torch.cuda.synchronize()

    def main(rank):
        route()
        pair_up(rank)
        meet("paired")
        if rank == 0:
            (timer := threading.Timer(0.5, rg.abort)).start()
            with pytest.raises(RuntimeError, match="aborted"):
                ring(-7)
            timer.join()
        meet("failed")
        rg.abort()
        rg.resume()
        if pairs_again:
            pair_up(rank)
        ring(10)

    run(3, main, RANKGROUPS_LAZY="1")


@pytest.mark.parametrize("ends_at", ["its own timeout", "the suspend's"])
def test_a_suspend_does_not_hide_an_operation_that_cannot_finish(run, ends_at):
    def main(rank):
        meet("started")
        route(seconds=3 if ends_at == "its own timeout" else 600)
        use()
        if rank == 0:
            dist.all_reduce(number())
        limit = 40 if ends_at == "its own timeout" else 2
        error = raised(rg.suspended(startup_timeout=limit).__enter__)
        assert (gpu.calls("destroy"), rg.usage()[0].suspended) == ([], False)
        meet("refused")
        rg.abort()
        rg.resume()
        use()
        return str(error)

    own, peers = run(2, main, TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="100")
    assert "nothing was suspended" in own
    assert "rank 0" in peers


def test_an_abort_holds_during_a_resume_of_paused_groups(run):
    def main(rank):
        route()
        rg.suspend(close=not can_pause())
        if rank == 0:
            (timer := threading.Timer(0.5, rg.abort)).start()
            assert "abort was called during resume" in str(raised(rg.resume))
            timer.join()
            assert rg.usage()[0].suspended
        meet("aborted")
        rg.resume()
        use()

    run(2, main)


@pytest.mark.parametrize("reach", ["pointer", "graph", "pool"])
def test_an_abort_never_refuses_and_the_resume_names_what_is_still_reachable(
    run, reach, nccl_class
):
    if reach == "pointer" and gpu.is_first_nccl2(nccl_class):
        pytest.skip("this class gives out no pointer")

    def main(rank):
        stubs = ("capture_begin", "capture_end_pre", "capture_end_post", "reset")
        stubs = {name: lambda *_, **__: None for name in stubs}
        # The stand-in captures nothing, so only torch's own capture is left out.
        with mock.patch.multiple(torch.cuda.CUDAGraph, create=True, **stubs):
            route()
            own = backend(group := dist.new_group(group_desc="raw"))
            if reach == "pointer":
                own._comm_ptr() if hasattr(own, "_comm_ptr") else own.comm_ptr
                cure = lambda: dist.destroy_process_group(group)  # noqa: E731
            elif reach == "pool":
                own.register_mem_pool(pool := torch.cuda.MemPool())
                cure = lambda: own.deregister_mem_pool(pool)  # noqa: E731
            else:
                graph = torch._C._CUDAGraph.__new__(torch.cuda.CUDAGraph)
                graph.capture_begin()
                use(group)
                graph.capture_end_pre()
                graph.capture_end_post()
                cure = graph.reset
            meet("reached")
            if rank == 0:
                dist.all_reduce(number(), group=group)
            rg.abort()
            torch.cuda.synchronize()
            error = raised(rg.resume)
            cure()
            meet("cured")
            rg.resume()
        use()
        return error

    all_are(run(2, main), rg.LayoutError, 'resume cannot take group "raw" (0, 1)')


def test_an_abort_ends_a_stuck_pair_and_a_group_that_torch_has_built(run):
    def main(rank):
        route(seconds=600)
        pass_along(group := dist.new_group(group_desc="pp"))
        rg.uninstall()
        use(torchs := dist.new_group())
        meet("connected")
        if rank == 1:
            dist.all_reduce(number(), group=torchs, async_op=True)
            dist.irecv(number(), 2, group).wait()
            rg.abort()
            torch.cuda.synchronize()
        meet("aborted")
        rg.abort()

    run(3, main, RANKGROUPS_LAZY="pp")


def test_an_abort_that_does_not_end_says_so(run):
    def main(rank):
        route()
        rg._core.set_seconds("abort", 0.5)
        return raised(rg.abort)

    all_are(run(1, main, STANDIN_STALL="abort 1 3"), rg.Error, "abort could not end", "the world")


@pytest.mark.parametrize("how", ["each backend", "a sharer first", "paused", "after a shutdown"])
def test_torchs_own_aborts_free_each_communicator_once(run, how):
    def main(rank):
        route()
        groups = [dist.group.WORLD, *(dist.new_group(timeout=timedelta(seconds=60)) for _ in "ab")]
        for group in groups:
            use(group)
        meet("used")
        if how == "each backend":
            threads = [threading.Thread(target=backend(group).abort) for group in groups]
            for method in ("start", "join"):
                for thread in threads:
                    getattr(thread, method)()
        elif how == "a sharer first":
            c10d._abort_process_group(groups[1])
        elif how == "paused":
            rg.suspend(close=not can_pause())
        else:
            for group in groups:
                group.shutdown()
        c10d._abort_process_group()
        return dist.is_initialized(), len(gpu.calls("abort") + gpu.calls("destroy"))

    stall = "abort 1 1" if how == "each backend" else ""
    assert run(2, main, RANKGROUPS_SHARE="1", STANDIN_STALL=stall) == [(False, 1)] * 2


@pytest.mark.parametrize("close", [True, False])
def test_only_the_groups_that_live_are_resumed(run, close):
    def main(rank):
        groups = rg.init_dist(dict.fromkeys("abc", (0, 1)))
        dist.destroy_process_group(groups["a"].device_group)
        rg.suspend(close=(closes := close or not can_pause()))
        dist.destroy_process_group(groups["b"].device_group)
        rg.resume()
        use(groups["c"].device_group)
        assert len(gpu.calls("init")) == 4 + 2 * closes
        groups.destroy()

    run(2, main)


@pytest.mark.parametrize("history", ["lazy", "resumed", "suspended"])
def test_symmetric_memory_finds_the_communicator_and_keeps_it(run, history):
    def main(rank):
        import torch.distributed._symmetric_memory as symmetric

        route()
        group = dist.split_group(split_ranks=[[0, 1]], group_desc="tp")
        symmetric.set_backend("NCCL")
        if torch.__version__ < "2.11":
            for each in (dist.group.WORLD, group):
                symmetric.enable_symm_mem_for_group(each.group_name)
        if history != "lazy":
            rg.suspend()
        if history == "resumed":
            rg.resume()
        tensor = symmetric.empty(64, device=gpu.device())
        with pytest.raises(RuntimeError) as error:
            symmetric.rendezvous(tensor, group)
        if history == "suspended":
            assert ("has been suspended" in str(error.value), gpu.calls("window")) == (True, [])
        else:
            assert gpu.calls("window")[0]["id"] == gpu.calls("ready")[-1]["id"]
            assert "symmetric memory uses its communicator" in str(raised(rg.suspend))

    run(2, main, RANKGROUPS_LAZY="tp" if history == "lazy" else "")


@pytest.mark.parametrize("setting", [{}, {"RANKGROUPS_SHARE": "1"}, {"RANKGROUPS_LAZY": "1"}])
def test_a_group_keeps_the_variables_that_nccl_read_at_its_init(run, setting):
    def main(rank):
        route()
        use()
        with mock.patch.dict(os.environ, NCCL_COLLNET_ENABLE="1"):
            use(group := dist.new_group())
        with rg.suspended():
            pass
        use(group)
        assert "NCCL_COLLNET_ENABLE" not in os.environ
        return [call["collnet"] for call in gpu.calls("init")]

    assert run(2, main, **setting) == [["unset", "1"] * 2] * 2


def test_a_group_that_had_connected_takes_a_batch_of_some_members_after_a_resume(run):
    def main(rank):
        rg.install()
        dist.init_process_group("nccl")
        use()
        with rg.suspended():
            pass
        if rank < 2:
            box, operation = number(rank + 5), dist.irecv if rank else dist.isend
            for work in dist.batch_isend_irecv([dist.P2POp(operation, box, 1 - rank)]):
                work.wait()
            assert box.cpu().item() == 5
        meet("exchanged")

    run(3, main, sets_device=False)


def test_a_timeout_after_a_resume_dumps_the_flight_recorder(run, tmp_path, nccl_class):
    if gpu.is_first_nccl2(nccl_class):
        pytest.skip("this class has no flight recorder")

    def main(rank):
        meet("started")
        route(seconds=3)
        use()
        with rg.suspended():
            pass
        use()
        if rank == 0:
            dist.all_reduce(number())
            while not list(tmp_path.glob("dump*")):
                time.sleep(0.1)
        meet("dumped")
        rg.abort()

    run(
        2,
        main,
        TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="1500",
        TORCH_FR_DUMP_TEMP_FILE=str(tmp_path / "dump"),
        TORCH_FR_BUFFER_SIZE="2000",
        TORCH_NCCL_DUMP_ON_TIMEOUT="1",
    )


def test_a_pause_runs_no_collective_and_takes_the_pairs(run):
    def main(rank):
        route()
        dist.new_group()
        pass_along(dist.new_group(group_desc="pp"))
        if can_pause():
            used = gpu.calls("used")
            with rg.suspended(close=False):
                assert len(gpu.calls("suspend")) == len(gpu.calls("ready")) == (3, 4, 3)[rank]
            assert gpu.calls("used") == used

    run(3, main, RANKGROUPS_LAZY="pp")


def test_a_pause_that_would_free_nothing_is_refused(run):
    def main(rank):
        route()
        if can_pause():
            assert "NCCL_CUMEM_ENABLE=0" in str(raised(rg.suspend, close=False))
        use()

    run(2, main, NCCL_CUMEM_ENABLE="0")


def test_pairs_are_recorded_and_their_batch_leaves_the_compute_stream_free(run, nccl_class):
    def main(rank):
        route()
        pass_along(group := dist.new_group(group_desc="pp"))
        bindings = torch._C._distributed_c10d
        if not gpu.is_first_nccl2(nccl_class):
            is_new = gpu.is_nccl2(nccl_class)
            dump = (
                bindings._dump_fr_trace(backend="nccl2") if is_new else bindings._dump_nccl_trace()
            )
            described = [entry["process_group"][1] for entry in pickle.loads(dump)["entries"]]
            assert described == ["pp"] * (1, 2, 1)[rank]
        use(group)
        if rank == 1:
            dist.batch_isend_irecv([dist.P2POp(dist.irecv, number(), n, group) for n in (0, 2)])
            assert torch.cuda.current_stream().query()
        meet("posted")
        rg.abort()

    run(3, main, RANKGROUPS_LAZY="pp", TORCH_FR_BUFFER_SIZE="100")


def test_a_death_in_a_resume_is_named_although_a_new_process_has_the_rank(run):
    def main(rank):
        if rank == 1 and (child := os.fork()):
            os.waitpid(child, 0)
            route(seconds=600)
            return rg.resume()
        if rank == 1:
            os.environ["STANDIN_STALL"] = "init 2 600"
        route(seconds=600)
        rg.suspend()
        if rank == 1:
            threading.Timer(1.5, os._exit, [0]).start()
        assert "rank 1" in str(raised(rg.resume))
        return rg.resume()

    assert run(2, main, sets_device=False) == [[1]] * 2
