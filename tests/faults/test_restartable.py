"""Real trainers on gloo that lose a rank, and must end with the undisturbed result."""

import contextlib
import os
import signal
import time
from datetime import timedelta

import harness
import lives
import programs
import pytest
import torch
import torch.distributed as dist
from checks import check_sum, footprint, meet, raised
from lives import die

import rankgroups as rg

STEPS = 4


def layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4)))


def ddp():
    # Otherwise DDP reorders its buckets after a first step, which changes how sums are rounded.
    model = torch.nn.parallel.DistributedDataParallel(layers(), find_unused_parameters=True)
    return model, lambda batch: model(batch).square().mean().backward()


def hsdp():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    for part in (*(model := layers())[:3], model):
        fully_shard(part, mesh=mesh)
    return model, lambda batch: model(batch).square().mean().backward()


def pipeline():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    # As in SGLang's start-up, there is a collective between two groups.
    dist.barrier(dist.new_group())
    rank, group = dist.get_rank(), dist.new_group()
    stage = PipelineStage(model := layers()[rank], rank, 4, torch.device("cpu"), group=group)
    # In torch 2.9 this exchange sends 8 bytes where 4 are expected, which gloo does not survive.
    stage._get_init_p2p_neighbors_ops = list
    schedule = Schedule1F1B(stage, 4, torch.nn.functional.mse_loss)
    return model, lambda batch: schedule.step(*[batch][rank:], target=batch)


def local(parameter):
    return getattr(parameter, "to_local", lambda: parameter)().detach()


def train(model, step, folder, strike):
    """Each rank saves its own part at every step, and all go on from the last that all have."""
    rank, optimizer = dist.get_rank(), torch.optim.SGD(model.parameters(), 0.1)
    first = torch.tensor(max((int(p.suffix[1:]) for p in folder.glob(f"{rank}.*")), default=0))
    dist.all_reduce(first, dist.ReduceOp.MIN)
    saved = torch.load(folder / f"{rank}.{first}") if first else []
    for parameter, value in zip(model.parameters(), saved, strict=False):
        local(parameter).copy_(value)
    for number in range(int(first) + 1, STEPS + 1):
        strike(number)
        optimizer.zero_grad()
        step(torch.randn(8, 4, generator=torch.Generator().manual_seed(10 * number + rank)))
        optimizer.step()
        torch.save(list(map(local, model.parameters())), folder / f"new{rank}")
        (folder / f"new{rank}").rename(folder / f"{rank}.{number}")
    return [local(parameter).tolist() for parameter in model.parameters()]


@pytest.mark.parametrize("build", [ddp, hsdp, pipeline])
def test_a_trainer_survives_a_kill_a_freeze_and_a_kill_of_rank_0(job, tmp_path, build):
    faults = {(1, 2): signal.SIGKILL, (2, 3): signal.SIGSTOP, (0, 4): signal.SIGKILL}

    def main(rank, life, folder, faults):
        def strike(step):
            if life == 0 and (rank, step) in faults:
                die(faults[rank, step])

        @rg.restartable(attempts=4, watch=4)
        def run():
            dist.init_process_group("gloo", timeout=timedelta(seconds=600))
            return train(*build(), folder, strike)

        folder.mkdir(exist_ok=True)
        return run()

    def outcome(name, faults):
        job.let_rank_0_serve()
        each = lives.of(lambda rank, life: main(rank, life, tmp_path / name, faults), frozen_for=6)
        return job.run(4, each, deadline=200)

    assert outcome("disturbed", faults) == outcome("undisturbed", {})


@pytest.mark.parametrize("build", [hsdp, pipeline])
def test_kept_handles_leave_no_stale_step(job, tmp_path, build):
    def main(rank, life, folder, victim):
        def strike(step):
            if (rank, life, step) == (victim, 0, 3):
                time.sleep(1)
                die()

        folder.mkdir(exist_ok=True)
        rg.install()
        dist.init_process_group("gloo", timeout=timedelta(seconds=600))
        # A new process may run no operation between its groups.
        dist.barrier = lambda _: None
        made, told = build(), []
        with rg.watch():
            while True:
                try:
                    rg.resume()
                    return train(*made, folder, strike), told
                except RuntimeError as error:
                    told += ["build it again after resume" in str(error)]
                    rg.abort()
                    if told[-1]:
                        return None, told

    def outcome(name, victim):
        return job.run(4, lives.of(lambda rank, life: main(rank, life, tmp_path / name, victim)))

    from torch.distributed.fsdp import FSDPModule

    if build is hsdp and hasattr(FSDPModule, "reset_iter_state"):
        results = [[result for result, _ in outcome(*each)] for each in (("a", 1), ("b", None))]
        assert results[0] == results[1]
    else:

        def refused(rank):
            rg.install()
            dist.init_process_group("gloo", timeout=timedelta(seconds=600))
            model, step = build()
            step(batch := torch.ones(8, 4))
            if build is hsdp:
                model(batch)
            meet("stepped")
            rg.abort()
            rg.resume()
            return str(raised(step, batch))

        assert all("build it again after resume" in text for text in job.run(4, refused))


def test_the_programs_own_errors_and_ctrl_c_pass_through(job):
    def main(rank):
        runs = []

        @rg.restartable
        def run(error):
            runs.append(dict(os.environ))
            dist.init_process_group("gloo")
            meet(f"raising {error}")
            raise error

        for error in (RuntimeError("a bug"), KeyboardInterrupt(), SystemExit(3)):
            with pytest.raises(type(error)):
                run(error)
            assert not dist.is_initialized()
        assert runs[0]["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
        return len(runs), os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"]

    assert job.run(1, main, TORCH_NCCL_ASYNC_ERROR_HANDLING="1") == [(3, "1")]


@pytest.mark.parametrize("confirms", [False, True])
def test_attempts_count_the_failures_since_the_last_confirm(job, confirms):
    def main(rank, life):
        seen = []

        @rg.restartable(attempts=2)
        def run():
            seen.append(os.environ["MASTER_PORT"])
            dist.init_process_group("gloo")
            os.environ["MASTER_PORT"] = "spoilt"
            if confirms:
                rg.confirm()
            meet(f"life {life if rank else len(seen) - 1}")
            if rank == 1 and life < 3:
                die()
            check_sum(None, range(2))
            dist.destroy_process_group()

        if rank == 1 and life == 2 and not confirms:
            return None
        if confirms:
            return run(), seen
        return raised(run), seen

    error, seen = job.run(2, lives.of(main))[0]
    assert (len(seen), len(set(seen))) == (4 if confirms else 2, 1)
    if not confirms:
        assert (error.rank, str(error).count("has died")) == (1, 2)
        assert "attempt 2: rank 1 on" in str(error)


@pytest.mark.parametrize("stubborn", ["computes", "swallows it once"])
def test_a_survivor_that_runs_no_operation_is_interrupted(job, stubborn):
    def main(rank, life):
        runs = []

        @rg.restartable
        def run():
            runs.append(life)
            dist.init_process_group("gloo")
            if len(runs) + life == 1:
                meet("started")
                die() if rank else None
                if stubborn != "computes":
                    with pytest.raises(BaseException):  # noqa: B017, PT011, PT012
                        while True:
                            pass
                while True:
                    pass
            check_sum(None, range(2))
            return len(runs)

        return run()

    assert job.run(2, lives.of(main)) == [2, 1]


def test_a_survivor_that_cannot_be_interrupted_is_named(job):
    def main(rank, life):
        @rg.restartable(attempts=2)
        def run():
            dist.init_process_group("gloo")
            meet("started")
            if rank == 1:
                die()
            if rank == 2:
                harness.side_store().wait(["named"])
                os._exit(0)
            dist.barrier()

        if life == 0:
            meet("alive")
        error = raised(run)
        if rank == 0:
            harness.side_store().set("named", "")
        return str(error)

    ranks = [job.start(lives.of(main), r, 3, RANKGROUPS_STARTUP_TIMEOUT="4") for r in range(3)]
    text = harness.results(ranks[:1])[0]
    assert ("attempt 1: rank 1 on" in text, "rank 2" in text.partition("attempt 2")[2]) == (
        True,
        True,
    )


def test_a_world_that_would_be_left_to_torch_is_refused(job):
    def main(rank):
        start = rg.restartable(
            lambda: dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=1)
        )
        return str(raised(start))

    assert "world must be routed" in job.run(1, main)[0]


@pytest.mark.parametrize("form", ["start again", "keep the handles"])
def test_a_checkpoint_process_is_replaced_with_the_rank(job, tmp_path, form):
    def main(rank, life):
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

        def save(name):
            how = {"async_checkpointer_type": AsyncCheckpointerType.PROCESS}
            dcp.async_save({"x": torch.ones(2)}, checkpoint_id=tmp_path / name, **how).result()

        def first_save():
            if not (tmp_path / "first/.metadata").exists():
                save("first")
                meet("saved")
                die() if rank else dist.barrier()

        def run():
            dist.init_process_group("gloo")
            first_save()
            save("second")

        if form == "start again":
            rg.restartable(run)()
        else:
            rg.install()
            dist.init_process_group("gloo")
            try:
                first_save()
            except RuntimeError:
                rg.abort()
            rg.resume()
            save("second")
        dist.barrier()
        rg._torch.leftovers.forget_peers()

    job.run(2, lives.of(main), deadline=250)
    assert (tmp_path / "second/.metadata").exists()


@pytest.mark.parametrize("handler", ["inside", "around", "none"])
def test_neither_a_handled_exception_nor_a_slow_last_rank_is_a_failure(job, handler):
    def main(rank):
        runs = []

        @rg.restartable
        def run():
            runs.append(rank)
            meet("started")
            dist.init_process_group("gloo")
            check_sum(None, range(2))
            time.sleep(5 * rank)
            try:
                next(iter([] if handler == "inside" else [0]))
                dist.destroy_process_group()
            except StopIteration:
                dist.destroy_process_group()
            return len(runs)

        try:
            return {}[0] if handler == "around" else run()
        except KeyError:
            return run()

    assert job.run(2, main, RANKGROUPS_STARTUP_TIMEOUT="3") == [1, 1]


@pytest.mark.parametrize("cleanup", ["watch", "abort", "destroy"])
def test_an_own_error_passes_whatever_its_text_and_its_cleanup_and_is_blamed(job, cleanup):
    def main(rank):
        @rg.restartable(attempts=1)
        def run():
            dist.init_process_group("gloo")
            with contextlib.ExitStack() as leaving:
                leaving.callback(time.sleep, 2 * rank * (cleanup != "destroy"))
                if cleanup == "watch":
                    leaving.enter_context(rg.watch())
                else:
                    leaving.callback(rg.abort if cleanup == "abort" else dist.destroy_process_group)
                if rank:
                    raise FileNotFoundError("runs/gloo/config has been aborted")
                dist.barrier()

        with pytest.raises(FileNotFoundError if rank else rg.PeerFailed) as error:
            run()
        return str(error.value)

    assert "has raised FileNotFoundError" in job.run(2, main)[0]


def test_restarts_leave_nothing_behind(job):
    def main(rank, life):
        seen, kept = [], []

        @rg.restartable(attempts=9)
        def run():
            # As a framework does when it resets its globals.
            while kept:
                dist.destroy_process_group(kept.pop())
            dist.init_process_group("gloo")
            kept.append(dist.new_group())
            check_sum(kept[0], range(2))
            seen.append(None)
            if (number := life if rank else len(seen) - 1) in (1, 6):
                # A failed watch's port may stay open for a moment.
                time.sleep(4)
                seen[-1] = footprint()
            meet(f"life {number}")
            if rank == 1 and life < 6:
                die()
            dist.barrier()

        run()
        return seen

    seen = job.run(2, lives.of(main))[0]
    assert seen[1] == seen[6]


def test_a_restart_can_come_while_a_part_of_torch_is_being_imported():
    script = """
import gc, sys
from rankgroups._torch import leftovers

class Restarts:
    def find_spec(name, *_):
        if name.startswith("torch.distributed."):
            leftovers.forget_world()
            leftovers.drop_interrupted_steps([])
            print(name)

gc.collect = gc.get_objects = list
sys.meta_path.insert(0, Restarts)
import torch.distributed.checkpoint, torch.distributed.fsdp, torch.distributed.pipelining
"""
    result = programs.run("-c", script)
    assert result.returncode == 0, result.stderr
    assert "torch.distributed.tensor._api" in result.stdout.split()


def test_a_second_world_is_refused(job):
    def run():
        for _ in range(2):
            dist.init_process_group("gloo")
            dist.destroy_process_group()

    assert "only one default group" in job.run(1, lambda _: str(raised(rg.restartable(run))))[0]


def test_a_death_while_suspended_starts_all_again(job):
    def main(rank, life):
        @rg.restartable
        def run():
            dist.init_process_group("gloo")
            with rg.suspended():
                if (rank, life) == (1, 0):
                    die()
            check_sum(None, range(2))

        run()

    job.run(2, lives.of(main))
