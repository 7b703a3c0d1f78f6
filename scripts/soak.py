"""Starts up over and over, on random layouts, with ranks that are late, paused and killed. Then it
suspends and resumes, perhaps with new processes in place of killed ones. Then it makes first uses
of an on-demand group, under the same faults and with work pending at its destroy.
Checks that no rank crashes or hangs, that all commit or none does, that sums are right, that no
message is lost, and that nothing grows.
"""

import argparse
import functools
import gc
import os
import random
import signal
import sys
import time
from collections import Counter
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

import rankgroups as rg
from rankgroups._tools import launch
from rankgroups._tools.sums import check_sum

CPU = torch.device("cpu")
STARTUP_SECONDS = 3.0
ROUND_SECONDS = 60
#: The timeout of a group that a fault is to fail.
SHORT_SECONDS = 0.15


def held() -> dict[str, int]:
    return {kind: len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")}


#: An operation, its tensor, and what that must hold once it has succeeded.
Pending = tuple[Any, torch.Tensor, list[float]]


def post(group: dist.ProcessGroup, shared: random.Random, pending: list[Pending]) -> None:
    """Starts this rank's part in some random exchanges, and perhaps in an all-to-all."""
    rank, size = group.rank(), group.size()
    for tag in range(shared.randint(1, 2 * size)):
        (source, target), from_any = shared.sample(range(size), 2), shared.random() < 0.3
        box = torch.full([1], float(tag if rank == source else -1))
        if rank == source:
            pending.append((dist.isend(box, target, group, tag), box, [tag]))
        elif rank == target:
            pending.append((dist.irecv(box, None if from_any else source, group, tag), box, [tag]))
    if shared.random() < 0.5:
        box, own = torch.zeros(size), torch.full([size], float(rank))
        work = dist.all_to_all_single(box, own, group=group, async_op=True)
        pending.append((work, box, [*range(size)]))


class Rank:
    """What a rank does when it is told to. Each method returns its outcome."""

    def __init__(self, rank: int, world_size: int, port: int) -> None:
        self.rank, self.size, self.groups = rank, world_size, None
        os.environ.update(launch.environment(rank, world_size, port))
        self.fresh: dist.ProcessGroup | None = None
        # A forked rank inherits the pipes of those before it.
        self._at_birth = held()

    def start_up(self, seed: int, timeout: float) -> object:
        shared, own = random.Random(seed), random.Random(f"{seed} {self.rank}")
        sizes = [shared.randint(1, self.size) for _ in range(shared.randint(0, 4))]
        layout = [shared.sample(range(self.size), size) for size in sizes]
        connect, mixed = shared.choice(["eager", "on_demand"]), shared.random() < 0.3
        time.sleep(own.random() * 0.02)
        try:
            self.groups = rg.init_dist(
                layout, connect=connect, mixed=mixed, timeout=30, startup_timeout=timeout
            )
        except rg.Error as error:
            return error.with_traceback(None)
        return "committed"

    def use(self, seed: int) -> str:
        assert self.groups is not None
        for group in self.groups:
            check_sum(group.device_group, group.group_members, CPU)
            check_sum(group.cpu_group, group.group_members, CPU)
        if self.rank in (pair := random.Random(seed).sample(range(self.size), 2)):
            check_sum(rg.new_group(pair), pair, CPU)
        # This one reaches peers that are not neighbours.
        dist.all_to_all_single(
            everyone := torch.zeros(self.size), torch.full([self.size], float(self.rank))
        )
        if everyone.tolist() != list(range(self.size)):
            raise RuntimeError(f"the all-to-all gave {everyone}")
        check_sum(None, range(self.size), CPU)
        return "right"

    def suspend(self, aborts: bool) -> None:
        rg.abort() if aborts else rg.suspend()

    def resume(self, seed: int) -> object:
        """A new process starts up instead."""
        if self.groups is None and (outcome := self.start_up(seed, 30)) != "committed":
            return outcome
        return rg.resume(startup_timeout=30)

    def renew(self, timeout: float) -> None:
        """Makes a group whose distant members have never talked."""
        options = {"connect": "on_demand", "mixed": True, "startup_timeout": 30}
        everyone = range(self.size)
        self.fresh = rg.init_dist([everyone], timeout=timeout, **options)[everyone].cpu_group

    def use_first(self, seed: int, absent: int | None) -> str:
        shared, own = random.Random(seed), random.Random(f"{seed} {self.rank}")
        group, self.fresh = self.fresh, None
        assert group is not None
        time.sleep(own.random() * 0.01)
        pending: list[Pending] = []
        outcome = "delivered"
        try:
            if self.rank == absent:
                time.sleep(own.choice([0, 2 * SHORT_SECONDS]) * own.random())
            else:
                post(group, shared, pending)
        except RuntimeError as error:
            outcome = f"failed: {error}"
        if own.random() < 0.5:
            dist.destroy_process_group(group)
            group = None
        for work, box, expected in pending:
            try:
                work.wait()
            except RuntimeError as error:
                outcome = f"failed: {error}"
            else:
                if box.tolist() != expected:
                    raise RuntimeError(f"it received {box.tolist()} in place of {expected}")
        if group is not None:
            dist.destroy_process_group(group)
        return outcome

    def end(self) -> str:
        if self.groups is not None:
            self.groups.destroy()
        self.groups = None
        return "ended"

    def footprint(self) -> dict[str, int]:
        gc.collect()
        time.sleep(0.2)
        return {kind: count - self._at_birth[kind] for kind, count in held().items()}


class Job(launch.Processes):
    def __init__(self, world_size: int, port: int) -> None:
        super().__init__()
        self.size, self.port = world_size, port

    def start_missing_ranks(self) -> None:
        def serve(rank: int, pipe: Connection) -> None:
            own = Rank(rank, self.size, self.port)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            while True:
                method, *arguments = pipe.recv()
                pipe.send(getattr(own, method)(*arguments))

        for rank in range(self.size):
            if rank not in self:
                self.start(rank, functools.partial(serve, rank))

    def order(self, *order: object) -> None:
        self.tell(order)

    def outcomes(self) -> dict[int, Any]:
        return dict(self.answers(ROUND_SECONDS))

    def ask(self, *order: object) -> dict[int, Any]:
        self.order(*order)
        return self.outcomes()


def play_first_uses(job: Job, seed: int, share: float) -> str:
    """Returns how they ended."""
    rng = random.Random(f"first use {seed}")
    faults = ["absence", "short pause", "long pause", "kill"]
    fault, victim = rng.choice(faults) if rng.random() < share else None, rng.randrange(job.size)
    may_fail = fault not in (None, "short pause")
    job.ask("renew", SHORT_SECONDS if may_fail else 30)
    job.order("use_first", seed, victim if fault == "absence" else None)
    time.sleep(rng.uniform(0, 0.015))
    if fault == "kill":
        job.end(victim)
    elif fault in ("short pause", "long pause"):
        job.send_signal(victim, signal.SIGSTOP)
        time.sleep(rng.uniform(0.5, 2) * SHORT_SECONDS)
        job.send_signal(victim, signal.SIGCONT)
    failures = {rank: text for rank, text in job.outcomes().items() if text != "delivered"}
    if failures and not may_fail:
        raise RuntimeError(f"after {fault} of rank {victim}, first uses were lost: {failures}")
    return f"first uses with {fault or 'no fault'}, {'cut short' if failures else 'delivered'}"


def play_suspension(job: Job, seed: int, share: float) -> str:
    """Returns how it went."""
    rng = random.Random(f"suspension {seed}")
    fault = rng.choice(["pause", "pause", "replacement"]) if rng.random() < share else None
    victims = sorted(rng.sample(range(job.size), rng.randint(1, 2)))
    if fault == "replacement":
        job.end(*victims)
    job.ask("suspend", aborts := fault == "replacement" or rng.random() < 0.3)
    job.start_missing_ranks()
    job.order("resume", seed)
    if fault == "pause":
        time.sleep(rng.uniform(0, 0.03))
        job.send_signal(victims[0], signal.SIGSTOP)
        time.sleep(rng.uniform(0, 0.3))
        job.send_signal(victims[0], signal.SIGCONT)
    outcomes = job.outcomes()
    if list(outcomes.values()) != [victims * (fault == "replacement")] * job.size:
        raise RuntimeError(f"after {fault} of ranks {victims}, resume gave {outcomes}")
    return f"{'abort' if aborts else 'suspend'} and resume with {fault or 'no fault'}"


def play_round(job: Job, seed: int, share: float) -> list[str]:
    """One start-up, in which that share of the time a rank is struck. Returns how it ended."""
    rng = random.Random(f"fault {seed}")
    fault = (
        rng.choice(["short pause"] * 6 + ["long pause", "kill"]) if rng.random() < share else None
    )
    victim = rng.randrange(job.size)
    job.order("start_up", seed, STARTUP_SECONDS if fault in ("long pause", "kill") else 30)
    time.sleep(rng.uniform(0.005, 0.04) if fault else 0)
    if fault == "kill":
        job.end(victim)
    elif fault:
        job.send_signal(victim, signal.SIGSTOP)
        time.sleep(
            rng.uniform(0, 0.3)
            if fault == "short pause"
            else STARTUP_SECONDS + rng.uniform(-1.5, 2.5)
        )
        job.send_signal(victim, signal.SIGCONT)
    outcomes = job.outcomes()
    errors = [outcome for outcome in outcomes.values() if outcome != "committed"]
    if errors and (len(errors) < len(outcomes) or fault in (None, "short pause")):
        raise RuntimeError(f"after {fault} of rank {victim}, the outcomes are {outcomes}")
    for error in errors:
        named = victim in getattr(error, "missing_ranks", ()) or f"rank {victim}" in str(error)
        if not named or "lost the store" in str(error):
            raise RuntimeError(f"after {fault} of rank {victim}, a rank says: {error}")
    endings = [f"start-up with {fault or 'no fault'}, {'failed' if errors else 'committed'}"]
    if not errors and fault != "kill":
        endings.append(play_suspension(job, seed, share))
        job.ask("use", seed)
        endings.append(play_first_uses(job, seed, share))
    job.ask("end")
    # As the errors ask: a rank that may hold a stuck thread is started again.
    stuck = [rank for rank, outcome in outcomes.items() if not getattr(outcome, "retryable", True)]
    job.end(*stuck)
    job.start_missing_ranks()
    return endings


def soak(job: Job, options: argparse.Namespace) -> None:
    endings: Counter[str] = Counter()
    play_round(job, options.seed - 1, 0)
    before, most_keys = job.ask("footprint")[0], 0
    for number in range(1, options.count + 1):
        try:
            endings.update(play_round(job, options.seed + number, options.faults))
        except RuntimeError as error:
            sys.exit(f"seed {options.seed + number}: {error}")
        # Each call that a fault cuts short may strand an address of each rank.
        allowed = (
            job.size * (8 + sum(n for ending, n in endings.items() if "failed" in ending)) + 30
        )
        keys = (
            launch.run_forked(lambda: dist.TCPStore("127.0.0.1", job.port).num_keys(), 30)
            if number % 10 == 0
            else 0
        )
        if (most_keys := max(most_keys, keys)) > allowed:
            sys.exit(f"{keys} keys are more than two jobs and the failures can account for")
        if number % 100 == 0:
            print(f"{number} start-ups, {keys} keys in the store", flush=True)
    play_round(job, options.seed - 1, 0)
    for rank, after in job.ask("footprint").items():
        if after != before:
            sys.exit(f"rank {rank} grew from {before} to {after}")
    print(*(f"{count:5} {ending}" for ending, count in sorted(endings.items())), sep="\n")
    print("no crash, hang, split, loss or wrong sum; no leaked thread or descriptor")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=float, default=0.4, help="the share of rounds with one")
    options = parser.parse_args()
    os.environ.update(RES_OPTIONS="attempts:0", TORCH_CPP_LOG_LEVEL="ERROR")
    rg.load_native()
    with launch.local_store() as port, Job(options.ranks, port) as job:
        job.start_missing_ranks()
        soak(job, options)


if __name__ == "__main__":
    main()
