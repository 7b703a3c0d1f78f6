"""Groups give up their backends: in step with their other members, or by an abort."""

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from rankgroups import _core
from rankgroups._build import loader
from rankgroups._build.loader import host
from rankgroups._calls.world import World
from rankgroups._core import Clock
from rankgroups._groups import records
from rankgroups._layout import values
from rankgroups._torch import features, nccl_features, registry
from rankgroups.errors import Error, NativeUnavailable

Jobs = dict[ProcessGroup, "host.Job"]

#: Held while groups change backends, and never while anything is waited for.
changing = threading.RLock()
#: The groups that torch has built by itself, and that have been aborted.
aborted_foreign: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()
#: Each is told of the groups that are about to be aborted, and why unless the program asks for it.
before_abort: list[Callable[[list[ProcessGroup], Error | None], None]] = []

#: The libraries whose abort ends blocked operations. A fake group has none.
_CAN_ABORT = {"gloo", "nccl", "xccl", "fake"}


def refusal(group: ProcessGroup, how: str) -> str:
    is_apart = registry.is_between_jobs(group)
    cure = "connect it again" if is_apart else "call rankgroups.resume() on its members first"
    return f"{records.title(group)} has been {how}; {cure}"


def has_failed(group: ProcessGroup) -> bool:
    """Whether it has been aborted, or is known to have had an operation fail."""
    if records.is_ours(group):
        return host.has_failed(group)
    if group in aborted_foreign:
        return True
    return features.uses_nccl(registry.backend_of(group)) and nccl_features.has_nccl_error(group)


def announce_abort(groups: list[ProcessGroup], cause: Error | None = None) -> None:
    for listener in list(before_abort):
        listener(groups, cause)


def await_job(job: "host.Job", clock: Clock, check: Callable[[], None] = lambda: None) -> bool:
    """Returns whether it has ended by the deadline, or raises its error."""
    while not job.wait(timedelta(seconds=_core.seconds("signal_poll"))):
        check()
        if clock.now() >= clock.timeout:
            return False
    return True


def release(groups: list[ProcessGroup], jobs: Jobs) -> None:
    """Starts to shut down groups that have no pending work, as all their members do."""
    on_nccl = None
    with changing:
        # Backwards through the order that all ranks share, since NCCL's teardown is collective.
        for group in reversed(groups):
            host.release(group, refusal(group, "suspended"), False)
            if group not in jobs:
                jobs[group] = host.end_backends(group, False, on_nccl)
            on_nccl = jobs[group] if records.comm_of(group) else on_nccl


def await_release(jobs: Jobs, clock: Clock, check: Callable[[], None]) -> None:
    problems = _await_all(jobs, clock, check, "all its members had come, but it did not shut down")
    _drop_backends(list(jobs), clock)
    if problems:
        raise _error("the groups are suspended, but not cleanly.", problems)


def abort(world: World | None, chosen: list[ProcessGroup], cause: Error | None = None) -> None:
    """Aborts these groups, whoever has built them, and those that share their communicators."""
    if not chosen:
        return
    loader.load_host()
    ours = [group for group in chosen if records.find(group)]
    if world is not None:
        ours = records.ours_among(world, chosen)
        comms = {records.comm_of(g) for g in ours if host.state(g) != "released"} - {None}
        sharers = [group for group in registry.all_groups() if records.comm_of(group) in comms]
        ours = records.ours_among(world, {*ours, *sharers})
        if dist.group.WORLD in ours:
            world.history = world.history._replace(was_aborted=True)
    foreign = [group for group in chosen if not records.find(group)]
    announce_abort([*(g for g in ours if host.state(g) != "released"), *foreign], cause)
    discard(ours, foreign, f"aborted, since {cause}" if cause else "aborted")


def discard(
    ours: list[ProcessGroup],
    foreign: Iterable[ProcessGroup] = (),
    how: str = "aborted",
    seconds: float = math.inf,
) -> None:
    """Ends the groups' operations and backends side by side, and waits for no peer."""
    clock, problems = Clock(min(seconds, _core.seconds("abort"))), []
    jobs: Jobs = {}
    with changing:
        for group in ours:
            record = records.of(group)
            _prepare_abort(group)
            if host.release(group, refusal(group, how), True):
                record.abort = host.end_backends(group, True, None)
            if record.abort is not None:
                jobs[group] = record.abort
        for group in foreign:
            if others := features.libraries(registry.backend_of(group)) - _CAN_ABORT:
                problems.append(f"{records.title(group)}: {min(others)} may have no way to abort.")
            if group not in aborted_foreign:
                aborted_foreign.add(group)
                _prepare_abort(group)
                jobs[group] = host.abort_foreign(group, f"the group has been {how}")
    stuck = "its abort, which waits for all the GPU's work, did not end"
    problems += _await_all(jobs, clock, lambda: None, stuck)
    for group, job in jobs.items():
        if (record_now := records.find(group)) and record_now.abort is job:
            record_now.abort = None
    if ours:
        host.abandon_batches()
    # A signal handler or a hook that runs inside an operation cannot wait for that to end.
    if ours and not host.is_starting_an_operation():
        while _called(ours) and clock.now() < clock.timeout:
            time.sleep(0.001)
        problems += [
            f"{records.title(group)}: a thread is still blocked in it, as in NCCL's init."
            for group in _called(ours)
        ]
    _drop_backends(ours, Clock(_core.seconds("grace")))
    if problems:
        raise _error("abort could not end everything. End this process if it is stuck.", problems)


def _prepare_abort(group: ProcessGroup) -> None:
    if features.uses_nccl(registry.backend_of(group)) and nccl_features.uses_nccl2():
        with contextlib.suppress(NativeUnavailable):
            loader.load_nccl()
            loader.nccl.give_own_lock(features.backend_of(group, torch.device("cuda")))


def _called(groups: list[ProcessGroup]) -> list[ProcessGroup]:
    return [
        g
        for g in groups
        if host.state(g) == "released" and host.has_backends(g) and host.is_called(g)
    ]


def _await_all(jobs: Jobs, clock: Clock, check: Callable[[], None], stuck: str) -> list[str]:
    """Returns a line for each that has failed or is stuck."""
    problems = []
    for group, job in jobs.items():
        try:
            if not await_job(job, clock, check):
                problems.append(f"{records.title(group)}: {stuck} within {clock.timeout:g} s.")
        except RuntimeError as error:
            if isinstance(error, Error):
                raise
            problems.append(f"{records.title(group)}: {values.first_line(error)}")
    return problems


def _drop_backends(groups: list[ProcessGroup], clock: Clock) -> None:
    """Frees them. A group that a thread has not left keeps its own until a resume asks again."""
    jobs = []
    with changing:
        for group in groups:
            if (
                host.state(group) == "released"
                and host.has_backends(group)
                and not host.is_called(group)
            ):
                registry.detach_from_backends(group)
                jobs.append(host.drop_backends(group))
    for job in jobs:
        await_job(job, clock)


def _error(headline: str, problems: list[str]) -> Error:
    error = Error("\n  ".join([headline, *problems]))
    error.retryable = False
    return error
