"""``resume``: groups get communicators again, with any new process among their members."""

import logging
from datetime import timedelta

from torch.distributed import ProcessGroup

from rankgroups import _core
from rankgroups._calls import arguments, pipeline
from rankgroups._calls.world import World
from rankgroups._core import Clock
from rankgroups._groups.records import Call
from rankgroups._groups.suspension import agreement, choice, itinerary, light, release
from rankgroups._groups.suspension.alarm import Alarm
from rankgroups._groups.suspension.choice import record
from rankgroups._groups.suspension.rebuild import Rebuild
from rankgroups._torch import registry

_log = logging.getLogger("rankgroups")


def resume(world: World, chosen: list[ProcessGroup], clock: Clock) -> list[int]:
    """Returns the ranks that new processes have taken."""
    if world.joining is not None:
        world.joining.refuse("called resume")
    world.catch_up()
    groups = choice.ours_among(world, chosen)
    for members, own in choice.parts([g for g in groups if record(g).state == "paused"]):
        with agreement.explained(world, "resume", own, clock):
            pipeline.run(agreement.roll_call(world, "wake", members, clock, own))
        light.resume(own, clock)
    closed = [group for group in groups if record(group).state == "closed"]
    if world.suspensions.is_down and world.group() in closed:
        return _resume_world(world, closed, clock)
    for members, own in choice.parts(closed):
        with Rebuild(world, clock) as rebuild:
            rebuild.in_one_batch(members, own)
            rebuild.hand_over(own, with_stores=False)
    new, world.suspensions.joined_with = world.suspensions.joined_with, []
    return new


def _resume_world(world: World, groups: list[ProcessGroup], clock: Clock) -> list[int]:
    """It begins with the call that made the world, which is how a new process begins too."""
    first, state = record(world.group()).call, world.suspensions
    assert first is not None
    rest = [group for group in groups if record(group).call is not first]
    if state.was_aborted and world.rank != 0 and world.connection.rank_0_serves:
        # Its host may have vanished without closing the connection.
        world.connection.forget()
    with Rebuild(world, clock) as rebuild:
        request = rebuild.request_again(first)
        request.resumes = state.as_survivor(bool(rest))
        request.balance = agreement.balance(world, None, groups)
        with agreement.explained(world, "resume", groups, clock):
            resumption = rebuild.build(request, first.specs).resumption
        assert resumption is not None
        state.round, state.untold = resumption.round, sorted({*resumption.untold, *resumption.new})
        if resumption.new:
            groups = _recover(world, rebuild, first, resumption.new, clock)
        elif resumption.has_more:
            rebuild.in_one_batch(None, rest)
        rebuild.hand_over(groups, with_stores=state.has_replaced)
    state.is_down = state.was_aborted = False
    new, state.untold, state.joined_with = state.untold, [], []
    if state.has_replaced:
        world.arrange_parting_again()
    return new


def _recover(
    world: World, rebuild: Rebuild, first: Call, new: list[int], clock: Clock
) -> list[ProcessGroup]:
    """Makes every later call again, one at a time, as the new processes make them."""
    world.suspensions.has_replaced = True
    own = [group for group in registry.all_groups() if not registry.is_between_jobs(group)]
    groups = choice.ours_among(world, own)
    if live := [group for group in groups if record(group).state != "closed"]:
        release.abort(world, live)
        rebuild.excuse_abort()
    calls = list({call for group in groups if (call := record(group).call)} - {first})
    calls.sort(key=lambda call: call.place)
    with Alarm(world) as alarm:
        expected = itinerary.exchange(world, new, [first, *calls], clock)
        for call in _with_calls_for_all(world, calls, expected.for_all):
            awaits_new = call.members is None or not set(call.members).isdisjoint(new)
            request = rebuild.request_again(
                call, _core.seconds("recovery_margin") * (not awaits_new)
            )
            request.watch = alarm.check
            rebuild.build(request, call.specs)
        survivors = tuple(sorted(set(range(world.size)) - set(new)))
        request = arguments.for_suspension(world, "resume", survivors, "recovered", clock)
        request.startup_timeout += timedelta(seconds=2 * _core.seconds("recovery_margin"))
        request.watch = alarm.check
        pipeline.run(request)
    if world.rank == survivors[0]:
        _log.warning("resumed with a new process as %s", _core.rank_phrase(new))
    return groups


def _with_calls_for_all(world: World, own: list[Call], keys: set[str]) -> list[Call]:
    """All ranks take part in a call for all, even those that have no group from it."""
    others = [world.calls_for_all[key] for key in keys if key in world.calls_for_all]
    return sorted({*own, *others}, key=lambda call: call.place)
