"""``suspend``: prepare, agree with the other members, and only then change anything."""

import functools
from datetime import timedelta

from torch.distributed import ProcessGroup

from rankgroups import _core
from rankgroups._build.loader import host
from rankgroups._calls import arguments, pipeline
from rankgroups._calls.aborts import AbortCheck
from rankgroups._calls.requests import Holdings, Members, RollCall
from rankgroups._calls.world import World
from rankgroups._core import Clock
from rankgroups._groups import ending, obstacles, parts, pausing, records
from rankgroups.errors import Error, StartupTimeout


def suspend(
    world: World, chosen: list[ProcessGroup], closes: bool, clock: Clock
) -> list[ProcessGroup]:
    """Returns the groups that it has suspended."""
    check = AbortCheck("suspend", any_group=True)
    states = ("live", "paused", "ended") if closes else ("live",)
    groups = [group for group in records.ours_among(world, chosen) if host.state(group) in states]
    failure: Exception | None = None
    try:
        obstacles.require_none(
            "suspend", chosen, obstacles.to_closing if closes else obstacles.to_pausing
        )
        if groups and not closes:
            obstacles.require_nccl_can_pause(groups)
        _finish_pending_work(groups, clock, check)
    except Exception as error:
        failure = error
    for members, own in parts.of(groups):
        try:
            jobs: ending.Jobs = {}
            change = (
                functools.partial(ending.release, own, jobs)
                if closes
                else functools.partial(pausing.refuse_operations, own)
            )
            pipeline.roll_call(
                world, _roll_call(members, own, closes, clock, failure), check, change
            )
            if not closes:
                pausing.pause(world, own, clock, check)
                continue
            if members is None:
                world.session.forget_further_stores()
            ending.await_release(jobs, Clock(arguments.time_left(clock).total_seconds()), check)
        except Exception as error:
            # The members of the remaining parts hear of it at once.
            failure = error
    if failure is not None:
        raise failure
    check()
    return groups


def _roll_call(
    members: Members,
    groups: list[ProcessGroup],
    closes: bool,
    clock: Clock,
    failure: Exception | None,
) -> RollCall:
    specs = {spec.name: spec for spec in (records.of(group).spec for group in groups)}
    return RollCall(
        "suspend",
        arguments.time_left(clock),
        members,
        "suspend" if members is None else f"suspend-{_core.group_name(members, 0)}",
        terms=[("close", str(closes))],
        holdings=Holdings([(name, spec.ranks, "", "") for name, spec in specs.items()], specs),
        failure=failure,
    )


def _finish_pending_work(groups: list[ProcessGroup], clock: Clock, check: AbortCheck) -> None:
    """Raises unless all their operations end well. NCCL's watchdog is still at work meanwhile."""

    def unfinished(whose: str) -> StartupTimeout:
        return StartupTimeout(
            f"the pending work of {whose} did not finish within {clock.timeout:g} s, so nothing "
            "was suspended; have the other members match that work, or call abort"
        )

    # On gloo, an operation that has failed by now has raised, or will when it is waited for.
    had_failed = {g for g in groups if host.has_failed(g) and not records.comm_of(g)}
    for group in groups:
        while not host.finish_on_gloo(group, timedelta(seconds=_core.seconds("signal_poll"))):
            check()
            if clock.now() >= clock.timeout:
                raise unfinished(records.title(group))
    comms = {
        g: comm.native for g in groups if (comm := records.comm_of(g)) and host.state(g) == "live"
    }
    for device in {comm.device for comm in comms.values()}:
        if device is not None and not ending.await_job(host.await_device(device), clock, check):
            raise unfinished(f"this rank's GPU, {device},")
    check()
    for group in groups:
        has_failed = (
            host.state(group) == "live" and host.has_failed(group) and group not in had_failed
        )
        if has_failed or (group in comms and comms[group].is_coalescing):
            what = "an operation" if has_failed else "a batch of operations"
            raise Error(
                f"{what} of {records.title(group)} has failed, so its results are not valid and "
                "nothing was suspended; call abort, and then resume"
            )
