"""Load, plan, check in, commit: the one path from a request to registered groups."""

import atexit
import functools
import os
import weakref
from datetime import timedelta
from typing import TYPE_CHECKING

from torch.distributed import ProcessGroup, Store

from rankgroups import _core
from rankgroups._core import Clock
from rankgroups._layout import environment
from rankgroups._runtime import exit, journal, request, terms
from rankgroups._runtime.checkin import attempt
from rankgroups._runtime.engines import choice, nccl
from rankgroups._runtime.engines.base import (
    WORLD_NAME,
    Built,
    Communicator,
    Engine,
    Settings,
    Venue,
)
from rankgroups._runtime.engines.nothing import NoEngine
from rankgroups._runtime.engines.stock import StockEngine
from rankgroups._runtime.order import Place
from rankgroups._runtime.request import Request
from rankgroups._runtime.result import Made, Result
from rankgroups._runtime.world import World
from rankgroups._torch import devices, features
from rankgroups.errors import Error, LayoutError

if TYPE_CHECKING:
    from rankgroups._runtime.engines.native import NativeEngine

# At import, so that it runs after the exit handlers that the program registers later.
atexit.register(exit.let_workers_settle)
os.register_at_fork(after_in_child=exit.keep_inherited_groups)


Planned = list[tuple[_core.PlannedGroup, list[Communicator]]]


def run(asked: Request) -> Result:
    """Builds a request's groups on every member, or on none."""
    features.notice_new_backends()
    request.check(asked)
    world = asked.world
    asked.settings.connect = request.connect_mode(asked.settings.connect, world)
    if not asked.makes_world:
        return _run_in_turn(asked)
    try:
        return _run(asked)
    finally:
        if not world.exists:
            world.connection.close()
            world.further.close()


def _run_in_turn(asked: Request) -> Result:
    world, members = asked.world, asked.series or tuple(sorted(asked.members or ()))
    with world.turn(members):
        if members in world.undecided:
            raise LayoutError(
                f"{asked.subject} was asked for inside another call with the same members, as from "
                "a signal handler; make it after that call has returned"
            )
        try:
            if asked.all_or_nothing:
                world.undecided.add(members)
            return _run(asked)
        finally:
            world.undecided.discard(members)


def _run(asked: Request) -> Result:
    world, settings, series = asked.world, asked.settings, asked.series
    clock = Clock(asked.startup_timeout.total_seconds())
    plan = _core.Plan(asked.layout, settings.rank, settings.single, world.occurrences)
    groups = plan.groups()
    if asked.makes_world:
        key = settings.name if world.is_apart else "world"
    else:
        key = groups[0].name if series is None else f"{series}-{world.calls[series]}"
    if not asked.all_or_nothing:
        # torch counts a call that fails too, so a late member's is not taken for the next.
        world.use_up(plan, series)
    if (entry := journal.enter(asked, key, clock.timeout)) is None:
        return _build(asked, key, plan, groups, clock)
    try:
        result = _build(asked, key, plan, groups, clock)
    except BaseException as error:
        journal.leave(entry, clock, error)
        raise
    journal.leave(entry, clock, None)
    return result


def _build(
    asked: Request, key: str, plan: _core.Plan, groups: list[_core.PlannedGroup], clock: Clock
) -> Result:
    world, settings = asked.world, asked.settings
    is_alone = asked.members is not None and len(asked.members) == 1
    try:
        name, fallbacks = choice.choose(asked.engine, settings, asked.makes_world)
        if asked.selects_device:
            devices.select(settings.device)
        clock.lap("load")
        clock.restart()
        planned = list(zip(groups, map(settings.communicators, groups), strict=True))
        engine = _engine(name, asked, planned)
        spreads = asked.makes_world and name == "native" and not world.is_apart
        ranks_per_store = environment.ranks_per_store() if spreads else 0
        clock.lap("plan")
    except Exception as error:
        if not is_alone:
            _announce(asked, key, error)
        raise

    if asked.makes_world:
        world.connect, world.share_device = settings.connect, settings.share_device
        world.lazy = settings.lazy
    met_in, committed = world.connection, None
    if is_alone:
        built = _commit(asked, plan, NoEngine(), epoch=0)
    elif world.epoch is not None and _meets_at_first_use(asked, planned):
        _connect_alone(engine, world, world.epoch)
        built = _commit(asked, plan, engine, world.epoch)
    else:
        call = terms.call(asked, key, engine)
        check_in = attempt.CheckIn(call, met_in, world.further, engine, clock, ranks_per_store)
        built = _check_in_and_commit(asked, plan, engine, check_in)
        met_in, committed = check_in.met_in, check_in.committed
    clock.lap("register")
    made = [
        Made(group, [built[spec.name].group for spec in specs])
        if specs[0].name in built
        else Made(group, functools.partial(_build_one_rank, weakref.ref(world), settings, specs))
        for group, specs in planned
    ]
    everyone = built[settings.name].group if asked.makes_world else None
    return Result(
        made, everyone, met_in.store, settings, engine, built, fallbacks, clock, committed
    )


def _announce(asked: Request, key: str, error: Exception) -> None:
    """For a rank that fails before it has an engine."""
    world, clock = asked.world, Clock(asked.startup_timeout.total_seconds())
    call = terms.call(asked, key, None)
    attempt.CheckIn(call, world.connection, world.further, NoEngine(), clock).announce(error)


def _engine(name: str, asked: Request, planned: Planned) -> Engine:
    settings, makes_world = asked.settings, asked.makes_world
    first_use = asked.startup_timeout
    if settings.is_routed and not asked.world.has_own_startup_timeout:
        # Under torch the first member waits in NCCL's init for as long as it takes.
        first_use = max(first_use, features.default_timeout("gloo"))
    if name == "none":
        return NoEngine()
    if name == "torch":
        everyones = _core.Plan(asked.layout, None, settings.single, asked.world.occurrences)
        return StockEngine(settings, everyones.groups(), makes_world, asked.patience)
    shared = [spec for _, specs in planned for spec in specs if len(spec.ranks) > 1]
    world = [settings.world()] if makes_world else []
    roll_call = functools.partial(_call_the_roll, weakref.ref(asked.world), first_use, asked.place)
    return _native()(settings, world + shared, asked.patience, roll_call, asked.all_or_nothing)


@functools.cache
def _native() -> "type[NativeEngine]":
    from rankgroups._runtime.engines.native import NativeEngine

    return NativeEngine


def _check_in_and_commit(
    asked: Request, plan: _core.Plan, engine: Engine, check_in: attempt.CheckIn
) -> dict[str, Built]:
    world, settings = asked.world, asked.settings
    built = {}
    try:
        check_in.run(settings.timeout_for(settings.backend))
    except Error as error:
        if not error.retryable:
            world.skip_parting()
        raise
    finally:
        # Peers count on a commit, so it is honoured even on the way out with Ctrl-C.
        if (done := check_in.committed) and (epoch := done.epoch()) is not None:
            built = _commit(asked, plan, engine, epoch, done.takes_lease)
    return built


def _commit(
    asked: Request, plan: _core.Plan, engine: Engine, epoch: int, takes_lease: bool = False
) -> dict[str, Built]:
    if asked.all_or_nothing:
        asked.world.use_up(plan, asked.series)
    return asked.world.commit(engine, epoch, takes_lease)


def _build_one_rank(
    made_in: weakref.ref[World], settings: Settings, specs: list[Communicator]
) -> list[ProcessGroup]:
    """Such a group has nobody to check in with."""
    if (world := made_in()) is None or not world.exists:
        raise Error("this group's world has been destroyed; call init_dist again")
    roll_call = functools.partial(_call_the_roll, made_in, timedelta(), None)
    engine = _native()(settings, specs, timedelta(), roll_call, True)
    _connect_alone(engine, world, attempt.new_epoch())
    return [made.group for made in world.register(engine).values()]


def _connect_alone(engine: Engine, world: World, epoch: int) -> None:
    """For groups whose construction needs no peer."""
    connection, store = world.connection, world.connection.store
    try:
        engine.prepare(connection.location(engine.chooses_address).address)
        engine.connect(Venue(store, connection.where, epoch, store, None), [])
    except BaseException:
        engine.cancel()
        raise


def _meets_at_first_use(asked: Request, planned: Planned) -> bool:
    """As under torch, a routed call for a lazy NCCL group waits for nobody."""
    settings = asked.settings
    if asked.all_or_nothing or settings.checks_collectives or not planned:
        return False
    return features.uses_nccl(settings.backend) and all(
        spec.libraries == {"nccl"} and nccl.is_lazy(spec) for _, specs in planned for spec in specs
    )


def _call_the_roll(
    made_in: weakref.ref[World],
    patience: timedelta,
    place: Place | None,
    spec: Communicator,
    members: tuple[int, ...],
) -> Store:
    """Before a lazy communicator's init. Its members may come as late as to any collective."""
    if (world := made_in()) is None:
        raise Error("this group's world has been destroyed, so it cannot be used")
    subject = "the world" if spec.name == WORLD_NAME else f"group {spec.title}"
    series = f"first-use-{spec.name}-{_core.group_name(members, 0)}"
    asked = request.for_roll_call(
        world, f"the first use of {subject}", members, spec.backend, series
    )
    asked.startup_timeout = max(spec.timeout, patience)
    asked.place, asked.settings.description = place, spec.description
    if list(members) != sorted(members):
        asked.terms = [("the order of ranks", str(members))]
    return run(asked).store
