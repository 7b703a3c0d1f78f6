"""Recovery on NCCL, where a failed operation raises nothing and leaves garbage."""

import signal
import threading
import time
from datetime import timedelta

import gpu
import lives
import pytest
import torch
import torch.distributed as dist
from checks import all_are, meet, raised
from lives import die

import rankgroups as rg

pytestmark = pytest.mark.skipif(gpu.REAL, reason="these kill ranks that share a GPU")

STEPS = 4


def start(seconds=600):
    rg.install()
    dist.init_process_group("nccl", device_id=gpu.device(), timeout=timedelta(seconds=seconds))


def total(value, group=None):
    tensor = torch.tensor([float(value)]).to(gpu.device())
    dist.all_reduce(tensor, group=group)
    return tensor


@pytest.fixture
def run(gpu_job, nccl_class):
    def run(size, main, **env):
        each = lives.of(main, frozen_for=5)
        return gpu_job.run(size, each, sets_device=False, **env, **nccl_class)

    return run


@pytest.mark.parametrize(
    "fault",
    ["kill", "freeze", "kill rank 0", "timeout", "our abort", "torch's abort", "backend's abort"],
)
def test_no_garbage_is_saved_or_returned(run, tmp_path, fault):
    def main(rank, life):
        def strike(group):
            if "abort" in fault and rank == 0:
                aborts = {
                    "our abort": rg.abort,
                    "torch's abort": group.abort,
                    "backend's abort": group._get_backend(gpu.device()).abort,
                }
                threading.Timer(0.5, aborts[fault]).start()
            elif rank == (fault != "kill rank 0"):
                if "kill" in fault or fault == "freeze":
                    die(signal.SIGSTOP if fault == "freeze" else signal.SIGKILL)
                while True:
                    time.sleep(0.01)

        runs = []

        @rg.restartable(watch=3)
        def train():
            runs.append(life)
            start()
            group = dist.new_group(timeout=timedelta(seconds=3 if fault == "timeout" else 600))
            for step in range(STEPS):
                if step == 2 and runs == [0]:
                    torch.cuda.synchronize()
                    meet("striking")
                    strike(group)
                weight = total(rank + 1, group).cpu()
                with (tmp_path / "saved").open("a") as file:
                    file.write(f"{weight.item()}\n")
            return weight.item()

        return train()

    assert run(3, main, TORCH_NCCL_ASYNC_ERROR_HANDLING="1") == [6] * 3
    assert set((tmp_path / "saved").read_text().split()) == {"6.0"}


@pytest.mark.parametrize("destroys", ["never", "at its end", "in a handler"])
def test_a_function_does_not_return_before_its_operations_have_ended(run, destroys):
    def main(rank, life):
        @rg.restartable
        def train():
            start()
            if rank == 1 and life == 0:
                time.sleep(1)
                die()
            result = total(1)
            try:
                next(iter([] if destroys == "in a handler" else [0]))
            except StopIteration:
                dist.destroy_process_group()
            if destroys == "at its end":
                dist.destroy_process_group()
            return result

        return train().cpu().item()

    assert run(2, main) == [2, 2]


@pytest.mark.parametrize("watches", [False, True])
def test_with_kept_handles_a_confirm_keeps_garbage_from_the_weights(run, watches, tmp_path):
    def main(rank, life):
        start(seconds=600 if watches else 3)
        watch = rg.watch() if watches else None
        weight, step = 0.0, 0
        while step < STEPS:
            try:
                rg.resume()
                own = [(step * (rank == each), weight * (rank == each)) for each in range(2)]
                state = max([total(value).cpu().item() for value in each] for each in own)
                rg.confirm()
                step, weight = state
                while step < STEPS:
                    if (rank, life, step) == (1, 0, 2):
                        time.sleep(0.5 if watches else 5)
                        die()
                    gradient = total(rank + 1).cpu().item()
                    rg.confirm()
                    weight, step = weight + gradient, step + 1
            except RuntimeError:
                rg.abort()
        if watch:
            watch.stop()
        # torch's older class would end a process that found the old backends' request for a dump.
        time.sleep(0 if watches else 8)
        return weight

    env = {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",
        "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "4",
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",
        "TORCH_FR_DUMP_TEMP_FILE": str(tmp_path / "dump"),
        "RANKGROUPS_STARTUP_TIMEOUT": "60",
    }
    assert run(2, main, **env) == [3 * STEPS] * 2


def test_a_confirm_connects_no_lazy_group_and_names_a_stuck_gpu(run):
    def main(rank, _):
        start()
        dist.new_group(group_desc="idle")
        rg.confirm()
        assert gpu.sizes() == [2]
        if rank == 1:
            total(1)
        error = raised(rg.confirm, timeout=1)
        rg.abort()
        return error

    errors = run(2, main, RANKGROUPS_LAZY="idle")
    all_are(errors, rg.PeerFailed, "rank 1 on", "its GPU's work has not finished")


def test_a_death_ends_a_first_use_with_the_culprit(run):
    def main(rank, life):
        if life:
            return None
        start()
        group = dist.new_group([0, 1])
        rg.watch()
        meet("watching")
        if rank == 2:
            time.sleep(1)
            die()
        if rank == 0:
            with pytest.raises(RuntimeError, match=r"aborted, since rank 2 on .* has died"):
                total(1, group)
        return raised(rg.confirm).rank

    assert run(3, main, RANKGROUPS_LAZY="1") == [2, 2, None]


def test_an_inner_watch_lets_no_garbage_be_saved(run, tmp_path):
    def main(rank, life):
        runs = []

        @rg.restartable(watch=60)
        def train():
            runs.append(life)
            start()
            rg.watch([group := dist.new_group()], timeout=2)
            if runs == [0] and rank == 1:
                die(signal.SIGSTOP)
            weight = total(1, group).cpu().item()
            with (tmp_path / "saved").open("a") as file:
                file.write(f"{weight}\n")

        train()

    run(2, main)
    assert (tmp_path / "saved").read_text().split() == ["2.0"] * 2
