"""Real ranks run the model's random programs, and match it after every step."""

import contextlib
import ctypes
import os
import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import gpu
import model
import pytest
import torch
import torch.distributed as dist
from checks import check_sum, raised

import rankgroups as rg
from rankgroups._torch import nccl_features

#: On gloo, and as many again on NCCL.
PROGRAMS = int(os.environ.get("RANKGROUPS_TEST_PROGRAMS", 15))
IN_ONE_JOB = 5
FIRST_SEEDS = range(0, PROGRAMS, IN_ONE_JOB)
REPLACE_ME = 77


class Player:
    """One process's part in a program. Its methods are the model's actions."""

    def __init__(self, program, rank, store):
        self.program, self.rank, self.store = program, rank, store
        self.device = gpu.device() if program.on_nccl else torch.device("cpu")
        self.handles = {}

    def start(self, groups):
        program, backend = self.program, "nccl" if self.program.on_nccl else "gloo"
        os.environ.update(
            RANKGROUPS_LAZY="lazy,lazy-shared" + ",world" * program.has_lazy_world,
            RANKGROUPS_SHARE="shared,lazy-shared",
            RANKGROUPS_CONNECT=program.connect,
            RANKGROUPS_STARTUP_TIMEOUT="20",
        )
        if program.is_routed:
            rg.install()
            device_id = self.device if program.on_nccl else None
            dist.init_process_group(backend, timeout=timedelta(seconds=40), device_id=device_id)
        else:
            rg.init_dist([], device=self.device, timeout=40)
        self.handles[0] = dist.group.WORLD
        for number in list(groups)[1:]:
            self.add(number, groups[number])

    def add(self, number, group):
        make = dist.new_group if self.program.is_routed else rg.new_group
        made = make(list(group.ranks), timeout=timedelta(seconds=40), group_desc=group.label)
        if self.rank in group.ranks:
            self.handles[number] = made

    def meet(self, name):
        key = f"{self.program.seed} {name}"
        if self.store.add(key, 1) == model.SIZE:
            self.store.set(f"{key} met", "")
        self.store.wait([f"{key} met"])

    def play(self, index):
        self.index, self.step = index, (step := self.program.steps[index])
        own = [self.handles[number] for number in step.groups if number in self.handles]
        action = getattr(self, step.action.replace(" ", "_"))
        with ThreadPoolExecutor(1, initializer=self.select_device) as thread:
            thread.submit(action, own).result() if step.on_thread else action(own)
        self.finish(index)

    def select_device(self):
        if self.program.on_nccl:
            torch.cuda.set_device(self.device)

    def finish(self, index):
        seen = {each.name: each for each in rg.usage()}
        for number, handle in self.handles.items():
            expected, found = self.program.steps[index].after[number], seen[handle.group_name]
            assert found.suspended == (expected.state != "live"), (number, expected, found)
            if expected.state == "live" and expected.has_connected is not None:
                assert found.connected == expected.has_connected, (number, expected, found)
        self.meet(index)

    def make(self, _):
        self.add(self.step.groups[0], self.step.after[self.step.groups[0]])

    def sum(self, _):
        def check(number):
            group = self.step.after[number]
            with contextlib.nullcontext() if group.state == "live" else pytest.raises(RuntimeError):
                check_sum(self.handles[number], group.ranks, self.device)

        numbers = [number for number in self.step.groups if number in self.handles]
        # NCCL's collectives must start in one order on all ranks.
        count = 1 if self.program.on_nccl else len(numbers) + 1
        with ThreadPoolExecutor(count, initializer=self.select_device) as threads:
            list(threads.map(check, numbers))

    def neighbours(self, group):
        ranks = dist.get_process_group_ranks(group)
        return ranks[group.rank() - 1], ranks[(group.rank() + 1) % len(ranks)]

    def message(self, sender):
        return torch.tensor([100.0 * self.index + sender]).to(self.device)

    def send(self, own):
        for group in own:
            (before, after), box = self.neighbours(group), self.message(-1)
            if self.rank == self.step.odd:
                dist.send(self.message(self.rank), after, group)
            elif before == self.step.odd:
                dist.recv(box, before, group)
                assert box.cpu().item() == self.message(before).cpu().item()

    def batch(self, own):
        for group in own:
            # As under torch, a group's first batch must follow a collective or have all members.
            check_sum(group, dist.get_process_group_ranks(group), self.device)
            (before, after), box = self.neighbours(group), self.message(-1)
            sending = dist.P2POp(dist.isend, self.message(self.rank), after, group)
            for work in dist.batch_isend_irecv(
                [sending, dist.P2POp(dist.irecv, box, before, group)]
            ):
                work.wait()
            assert box.cpu().item() == self.message(before).cpu().item()

    def destroy(self, own):
        if own:
            dist.destroy_process_group(self.handles.pop(self.step.groups[0]))

    def suspend(self, own, close=True):
        in_use = {each.name for each in rg.usage() if each.connected and not each.suspended}
        before = self.program.steps[self.index - 1].after if self.index else {}
        pending = []
        for number in self.step.groups:
            group, handle = before.get(number), self.handles.get(number)
            if group and handle and group.state == "live" and group.has_connected:
                assert handle.group_name in in_use
                total = torch.ones(1).to(self.device)
                pending.append((dist.all_reduce(total, group=handle, async_op=True), total, group))
        rg.suspend(own, close=close)
        for work, total, group in pending:
            work.wait()
            assert total.cpu().item() == len(group.ranks)

    def pause(self, own):
        self.suspend(own, close=False)

    def resume(self, own):
        assert rg.resume(own) == []

    def abort(self, own):
        rg.abort(own)

    def abort_alone(self, own):
        if self.rank == self.step.odd:
            rg.abort(own)

    def torch_abort(self, own):
        for group in own:
            group.abort()

    def torch_shutdown(self, own):
        for group in own:
            group.shutdown()

    def block(self, own):
        """One member starts a sum that the others never match, and another thread aborts it."""
        if self.rank == self.step.odd:
            (timer := threading.Timer(0.03, rg.abort, [own])).start()
            total = torch.ones(1).to(self.device)
            with contextlib.suppress(RuntimeError):
                dist.all_reduce(total, group=own[0])
                # On a GPU it has only been enqueued.
                assert (self.program.on_nccl, total.cpu().item()) == (True, 1)
            timer.join()
        self.meet(f"{self.index} blocked")
        rg.abort(own)

    def stay_away(self, own):
        if own and self.rank != self.step.odd:
            error = raised(rg.suspended(own, startup_timeout=3).__enter__)
            assert error.missing_ranks == [self.step.odd], error

    def replace(self, _):
        if self.rank == self.step.odd:
            self.store.set(f"{self.rank} died at", f"{self.program.seed} {self.index}")
            os._exit(REPLACE_ME)
        rg.abort()
        assert rg.resume() == [self.step.odd]


def live(rank, seeds, on_nccl, died_at):
    store = dist.TCPStore(
        "127.0.0.1", int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=60)
    )
    for seed in range(died_at[0] if died_at else seeds.start, seeds.stop):
        program = model.Program(seed, on_nccl, on_nccl and nccl_features.nccl_can_suspend())
        player, index, first = Player(program, rank, store), 0, 0
        try:
            if died_at and died_at[0] == seed:
                index, first = died_at[1], died_at[1] + 1
                player.start(program.steps[index].after)
                assert rg.resume() == [rank]
                player.finish(index)
            else:
                player.start({})
                player.meet("start")
            for index in range(first, len(program.steps)):
                player.play(index)
            dist.destroy_process_group()
            rg.uninstall()
            player.meet("end")
        except BaseException as error:
            steps = [f"{step.action} {step.groups}" for step in program.steps[: index + 1]]
            raise RuntimeError(f"seed {seed}: {steps}, {program.steps[index]}") from error


def supervise(rank, seeds, on_nccl):
    """Each life of the rank is a child."""

    def store():
        return dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))

    died_at = None
    while child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status != REPLACE_ME:
            assert status == 0, store().compare_set(f"{rank} failed", "", f"{status}").decode()
            return
        died_at = [int(each) for each in store().get(f"{rank} died at").split()]
    try:
        # PR_SET_PDEATHSIG
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)
        live(rank, seeds, on_nccl, died_at)
        os._exit(0)
    finally:
        store().set(f"{rank} failed", traceback.format_exc())
        os._exit(1)


@pytest.mark.parametrize("first", FIRST_SEEDS)
def test_random_programs_on_gloo(job, first):
    seeds = range(first, first + IN_ONE_JOB)
    job.run(model.SIZE, lambda rank: supervise(rank, seeds, False))


@pytest.mark.parametrize("first", FIRST_SEEDS)
def test_random_programs_on_nccl(gpu_job, nccl_class, first):
    seeds = range(first, first + IN_ONE_JOB)
    gpu_job.run(
        model.SIZE,
        lambda rank: supervise(rank, seeds, True),
        sets_device=False,
        TORCH_NCCL_ASYNC_ERROR_HANDLING="2",
        **nccl_class,
    )
