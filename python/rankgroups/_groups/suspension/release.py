"""``suspend`` and ``abort``: groups give up their communicators."""

import contextlib
import time

import torch.distributed as dist
from torch.distributed import ProcessGroup

import rankgroups
from rankgroups import _core
from rankgroups._calls import pipeline
from rankgroups._calls.background import NoAnswer, by_deadline
from rankgroups._calls.world import World
from rankgroups._core import Clock
from rankgroups._groups import records
from rankgroups._groups.suspension import agreement, choice, light
from rankgroups._groups.suspension.choice import record, title
from rankgroups._torch import registry
from rankgroups.errors import Error, StartupTimeout


def suspend(
    world: World, chosen: list[ProcessGroup], is_all: bool, closes: bool, clock: Clock
) -> list[ProcessGroup]:
    """Returns the groups that it has suspended."""
    states = ("live", "paused") if closes else ("live",)
    groups = [group for group in choice.ours_among(world, chosen) if record(group).state in states]
    aborts = world.suspensions.aborts

    def require_no_abort() -> None:
        if world.suspensions.aborts != aborts:
            raise Error("abort was called during suspend; call resume on all members")

    failure: Exception | None = choice.refusal(chosen, "suspend", closes)
    if failure is None and groups and not closes:
        failure = light.refusal(groups)
    try:
        if failure is None:
            _finish_pending_work(groups, clock)
    except Exception as error:
        failure = error
    setting = [("close", str(closes)), ("all groups", str(is_all))]
    for members, own in choice.parts(groups):
        request = agreement.roll_call(world, "suspend", members, clock, own)
        request.terms = [*setting[: 1 if members else 2], *request.terms]
        request.failure, request.watch = failure, require_no_abort
        with (
            contextlib.suppress(*[Exception] * (failure is not None)),
            agreement.explained(world, "suspend", own, clock),
        ):
            pipeline.run(request)
    if failure is not None:
        raise failure
    if closes:
        light.resume([group for group in groups if record(group).state == "paused"], clock)
    _bar(groups, "suspended")
    if closes:
        _take_down(world, is_all)
        _close(world, groups, clock)
    else:
        light.suspend(groups, clock)
    return groups


def _finish_pending_work(groups: list[ProcessGroup], clock: Clock) -> None:
    """On gloo. NCCL finishes its own as it shuts down."""
    host = rankgroups._host

    def finish(group: ProcessGroup) -> None:
        host.finish_transfers(group)
        while not host.is_idle(group) and clock.now() < clock.timeout:
            time.sleep(0.001)

    for group in groups:
        with contextlib.suppress(NoAnswer):
            if not host.is_idle(group):
                by_deadline(lambda own=group: finish(own), clock)  # type: ignore[misc]
        if not host.is_idle(group):
            raise StartupTimeout(
                f"the pending work of {title(group)} did not finish within {clock.timeout:g} s, so "
                "nothing was suspended; have its other members match that work, or call abort"
            )


def _bar(groups: list[ProcessGroup], how: str) -> None:
    for group in groups:
        reason = f"{title(group)} has been {how}; call rankgroups.resume() on its members first"
        rankgroups._host.bar(group, reason)


def _take_down(world: World, is_whole: bool) -> None:
    if is_whole:
        world.suspensions.is_down = True
        world.session.forget_further_stores()


def take_backends(world: World, groups: list[ProcessGroup]) -> list[object]:
    """A group that a thread has still not left keeps its own, until a resume asks again."""
    deadline = time.monotonic() + _core.seconds("leave_group")
    while any(map(rankgroups._host.is_called, groups)) and time.monotonic() < deadline:
        time.sleep(0.001)
    released = []
    with world.suspensions.backends_lock:
        # Backwards through the order that all ranks share, since NCCL's teardown is collective.
        for group in reversed(groups):
            record(group).state = "closed"
            if not rankgroups._host.is_called(group):
                registry.detach_from_backends(group)
                released.append(rankgroups._host.release(group))
    return released


def _close(world: World, groups: list[ProcessGroup], clock: Clock) -> None:
    released = take_backends(world, groups)

    def close() -> None:
        rankgroups._host.close_all(released, False)
        for own in [own for own in world.suspensions.addresses_kept if own.is_spent()]:
            world.suspensions.addresses_kept.remove(own)
            with contextlib.suppress(dist.DistError):
                own.store.delete_key(own.key)

    try:
        by_deadline(close, clock)
    except NoAnswer:
        error = Error(
            f"the groups are suspended, but NCCL did not shut down within {clock.timeout:g} s. All "
            "members had come, and nothing shows which of them it waits for."
        )
        error.retryable = False
        raise error from None


def abort(world: World, chosen: list[ProcessGroup]) -> None:
    groups = choice.ours_among(world, chosen)
    comms = set(filter(None, (records.comm_of(g) for g in groups if record(g).state != "closed")))
    sharers = [group for group in registry.all_groups() if records.comm_of(group) in comms]
    groups = choice.ours_among(world, {*groups, *sharers})
    if failure := choice.refusal([*chosen, *sharers], "abort", True):
        raise failure
    with world.suspensions.backends_lock:
        world.suspensions.aborts += 1
        groups = [group for group in groups if record(group).state != "closed"]
        _bar(groups, "aborted")
        for group in groups:
            record(group).state = "closed"
    world.suspensions.was_aborted = True
    _take_down(world, world.group() in chosen)
    for comm in comms:
        if comm.first_use:
            comm.first_use.abort()
    discard(world, groups)


def discard(world: World, groups: list[ProcessGroup]) -> None:
    """Ends these barred groups' communicators, and waits for no peer."""
    host, clock = rankgroups._host, Clock(_core.seconds("abort"))
    with contextlib.suppress(NoAnswer):
        by_deadline(lambda: host.cut(groups, "the group has been aborted"), clock)
    released = take_backends(world, groups)
    with contextlib.suppress(NoAnswer):
        by_deadline(lambda: host.close_all(released, True), clock)
