"""The one path from a check-in to its verdict, which every kind of call takes."""

import contextlib
import os
from collections.abc import Callable

from rankgroups import _core
from rankgroups._calls import background, exit, journal, verdicts
from rankgroups._calls.engines.base import Engine
from rankgroups._calls.requests import CheckIn, RollCall
from rankgroups._calls.world import World
from rankgroups._core import Clock, Verdict
from rankgroups._layout import environment
from rankgroups.errors import Error

#: Takes the verdict of a call that has committed. A signal handler may cut it short, and it is
#: then called again.
Commit = Callable[[Verdict], None]
#: Called now and then while a call waits. It raises to end the call.
Check = Callable[[], None]


def run(
    world: World,
    check_in: CheckIn,
    engine: Engine | None,
    clock: Clock,
    commit: Commit = lambda _: None,
    check: Check = lambda: None,
) -> Verdict:
    """Makes one native call, and returns its verdict if the members commit."""
    world.connection.make_ready(world.rank, clock)
    interface, pid = environment.first_gloo_interface(), os.getpid()
    call = _core.Call(world, check_in, engine, clock, interface, background.warn)
    try:
        # Signal handlers run between waits. The call goes on meanwhile.
        while not call.wait():
            if os.getpid() != pid:
                raise Error(
                    f"this process was forked during {check_in.subject}, and cannot finish it"
                )
            check()
        verdict = _settle(call, engine, commit)
    except BaseException as interruption:
        if os.getpid() != pid:
            exit.never_free(call, engine)
            raise
        call.interrupt(interruption)
        # Peers count on a commit, so it is honoured even on the way out with Ctrl-C.
        _settle(call, engine, commit)
        raise
    if verdict.outcome != "committed":
        if not verdict.is_retryable:
            # A stranded thread may hold the store's connection, and the exit must not wait for it.
            world.store_keeper.cancel()
        raise verdicts.error_for(verdict)
    if check_in.holdings and verdict.resumption and not verdict.resumption.groups_agree:
        raise verdicts.disagreement(check_in.subject, check_in.holdings, verdict.resumption)
    return verdict


def has_built(verdict: Verdict) -> bool:
    """Whether the members have connected, rather than only told each other what they hold."""
    return verdict.resumption is None or verdict.resumption.has_built


def _settle(call: _core.Call, engine: Engine | None, commit: Commit) -> Verdict:
    verdict = call.finish()
    background.forget(verdict.threads)
    if has_committed := verdict.outcome == "committed":
        commit(verdict)
    if engine is not None and not (has_committed and has_built(verdict)):
        engine.cancel()
    return verdict


def tell_peers(world: World, check_in: CheckIn, clock: Clock, error: Exception) -> None:
    """Has a call fail at once on its other members, since this rank cannot take part."""
    if not check_in.is_local:
        with contextlib.suppress(Error):
            run(
                world,
                check_in._replace(failure=error, ranks_per_store=0),
                None,
                Clock(clock.timeout),
            )


def next_in_series(world: World, series: str) -> tuple[str, Callable[[], None]]:
    """Returns the key of a series' next call, and what counts that call."""
    number, calls = world.calls.get(series, 0), world.calls
    return f"{series}-{number}", lambda: calls.update({series: number + 1})


def roll_call(
    world: World, request: RollCall, check: Check, agreed: Callable[[], None] = lambda: None
) -> None:
    """Like a ``Commit``, ``agreed`` runs in spite of Ctrl-C, and may be called again."""
    routed, clock = request.routed, Clock(request.startup_timeout.total_seconds())
    with world.turn(request.series, request.subject, routed is None):
        key, count = next_in_series(world, request.series)
        check_in = CheckIn(
            key,
            request.subject,
            request.members,
            terms=request.terms,
            holdings=request.holdings,
            all_or_nothing=routed is None,
            is_local=request.members == (world.rank,),
            unrouted_key=routed.unrouted_key if routed else None,
        )

        def commit(verdict: Verdict) -> None:
            count()
            if verdict.resumption is None or verdict.resumption.groups_agree:
                agreed()

        if routed is not None:
            # torch counts a call that fails too, so a late member's is not taken for the next.
            count()
        with journal.recording(world, check_in, clock):
            if request.failure is not None:
                tell_peers(world, check_in, clock, request.failure)
                raise request.failure
            world.connection.go_native()
            run(world, check_in, None, clock, commit, check)
