"""Load, plan, check in, commit: the one path from a request to registered groups."""

import atexit
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta

from torch.distributed import ProcessGroup, Store

from rankgroups import _core, _environment
from rankgroups._call import exit, journal, request
from rankgroups._call.request import Request
from rankgroups._call.world import World
from rankgroups._checkin import attempt
from rankgroups._clock import Clock
from rankgroups._engines import choice, nccl
from rankgroups._engines.base import WORLD_NAME, Built, Communicator, Engine, Settings, Venue
from rankgroups._engines.nothing import NoEngine
from rankgroups._engines.stock import StockEngine
from rankgroups._torch import devices, features
from rankgroups.errors import Error
from rankgroups.report import Report

# At import, so that it runs after the exit handlers that the program registers later.
atexit.register(exit.let_workers_settle)


@dataclass
class Made:
    """One of this rank's planned groups."""

    planned: _core.PlannedGroup
    #: The device group and any twin. For a group of one rank, what builds them when needed.
    handles: list[ProcessGroup] | Callable[[], list[ProcessGroup]]

    def first(self) -> ProcessGroup:
        return (self.handles() if callable(self.handles) else self.handles)[0]


@dataclass
class Result:
    groups: list[Made]
    report: Report
    #: The group of all the ranks, if this call made it.
    world: ProcessGroup | None
    #: Groups that only keep torch's counters level, and must live as long as the others.
    stand_ins: list[ProcessGroup]
    #: The store that the members met in.
    store: Store


def run(asked: Request) -> Result:
    """Builds a request's groups on every member, or on none."""
    request.check(asked)
    if not asked.world.is_apart:
        asked.settings.connect = request.connect_mode(asked.settings.connect)
    world = asked.world
    if world.exists:
        with world.turn(asked.series or frozenset(asked.members or ())):
            return _run(asked)
    try:
        return _run(asked)
    finally:
        if not world.exists:
            world.connection.close()
            world.further.close()


def _run(asked: Request) -> Result:
    settings, clock = asked.settings, Clock(asked.startup_timeout.total_seconds())
    plan = _core.Plan(asked.layout, settings.rank, settings.single, asked.world.occurrences)
    groups = plan.groups()
    call = _call(asked, groups)
    if (entry := journal.enter(call, clock.timeout)) is None:
        return _build(asked, call, plan, groups, clock)
    try:
        result = _build(asked, call, plan, groups, clock)
    except BaseException as error:
        journal.leave(entry, clock, error)
        raise
    journal.leave(entry, clock, None)
    return result


def _build(
    asked: Request,
    call: attempt.Call,
    plan: _core.Plan,
    groups: list[_core.PlannedGroup],
    clock: Clock,
) -> Result:
    world, settings, makes_world = asked.world, asked.settings, call.recurring
    is_alone = asked.members is not None and len(asked.members) == 1
    try:
        name, fallbacks = choice.choose(asked.engine, settings)
        if asked.selects_device:
            devices.select(settings.device)
        clock.lap("load")
        clock.restart()
        planned = [(group, settings.communicators(group)) for group in groups]
        engine = _engine(name, asked, planned)
        call.ranks_per_store = (
            _environment.ranks_per_store()
            if makes_world and name == "native" and not asked.world.is_apart
            else 0
        )
        clock.lap("plan")
    except Exception as error:
        if not is_alone:
            attempt.CheckIn(
                call, world.connection, world.further, NoEngine(), Clock(clock.timeout)
            ).announce(error)
        if not asked.all_or_nothing:
            world.use_up(plan, asked.series)
        raise

    if makes_world:
        world.connect, world.share_device = settings.connect, settings.share_device
        world.lazy = settings.lazy
    met_in, slowest = world.connection, None
    if is_alone:
        built = world.commit(plan, asked.series, engine=NoEngine(), epoch=0)
    elif world.epoch is not None and _meets_at_first_use(asked, planned):
        _connect_alone(engine, world, world.epoch)
        built = world.commit(plan, asked.series, engine, world.epoch)
    else:
        check_in = attempt.CheckIn(call, world.connection, world.further, engine, clock)
        built = _check_in_and_commit(asked, call, plan, engine, check_in)
        met_in, slowest = check_in.met_in, check_in.slowest
    clock.lap("register")
    made = [
        Made(group, [built[spec.name].group for spec in specs])
        if group.name in built
        else Made(group, functools.partial(_build_one_rank, weakref.ref(world), settings, specs))
        for group, specs in planned
    ]
    reports = tuple(each.report for each in built.values())
    place = settings.rank, settings.world_size, str(settings.device)
    return Result(
        made,
        Report(engine.name, *place, reports, clock.phases, tuple(fallbacks), slowest),
        built[settings.name].group if makes_world else None,
        engine.stand_ins if isinstance(engine, StockEngine) else [],
        met_in.store,
    )


def _call(asked: Request, groups: list[_core.PlannedGroup]) -> attempt.Call:
    world, series = asked.world, asked.series
    key = groups[0].name if series is None else f"{series}-{world.calls[series]}"
    # Ranks that have made a world together need no second warning about their launchers.
    is_known = world.epoch is not None or asked.world.is_apart
    hints = [*asked.hints, *(() if is_known else _environment.launch_ids())]
    return attempt.Call(
        key if world.exists else asked.settings.name if asked.world.is_apart else "world",
        world.epoch,
        asked.subject,
        asked.members or asked.settings.world_size,
        asked.settings.rank,
        asked.layout,
        recurring=not world.exists,
        quick=world.epoch is not None,
        commits=asked.all_or_nothing,
        job=world.job,
        neighbours=() if is_known else _environment.neighbours(asked.settings.rank),
        hints=hints,
        unrouted_key=None if world.is_routed else asked.unrouted_key,
    )


def _engine(
    name: str, asked: Request, planned: list[tuple[_core.PlannedGroup, list[Communicator]]]
) -> Engine:
    settings, makes_world = asked.settings, not asked.world.exists
    first_use = asked.startup_timeout
    if asked.unrouted_key is not None and not asked.world.has_own_startup_timeout:
        # Under torch the first member waits in NCCL's init for as long as it takes.
        first_use = max(first_use, features.default_timeout("gloo"))
    if name == "none":
        return NoEngine()
    if name == "torch":
        everyones = _core.Plan(asked.layout, None, settings.single, asked.world.occurrences)
        return StockEngine(settings, everyones.groups(), makes_world, asked.startup_timeout)
    shared = [spec for group, specs in planned if len(group.ranks) > 1 for spec in specs]
    world = [settings.world()] if makes_world else []
    return _native_engine(settings, world + shared, asked.startup_timeout, first_use)


def _native_engine(
    settings: Settings, specs: Sequence[Communicator], patience: timedelta, first_use: timedelta
) -> Engine:
    from rankgroups._engines.native import NativeEngine

    return NativeEngine(settings, specs, patience, functools.partial(_call_the_roll, first_use))


def _terms(settings: Settings, engine: Engine) -> list[tuple[str, str]]:
    """What members must agree on, besides the layout."""
    overrides = sorted((str(key), o.backend) for key, o in settings.overrides.items() if o.backend)
    return [
        ("engine", engine.name),
        ("world_size", str(settings.world_size)),
        ("backend", settings.backend + "".join(f", {name} for {key}" for key, name in overrides)),
        ("bound to a device", str(settings.bound)),
        ("mixed", str(settings.single)),
        ("connect", settings.connect),
        ("lazy", str(settings.lazy if isinstance(settings.lazy, bool) else sorted(settings.lazy))),
        ("TORCH_DISTRIBUTED_DEBUG is DETAIL", str(settings.checks_collectives)),
        *engine.terms,
    ]


def _check_in_and_commit(
    asked: Request, call: attempt.Call, plan: _core.Plan, engine: Engine, check_in: attempt.CheckIn
) -> dict[str, Built]:
    world, settings = asked.world, asked.settings
    call.settings, call.steps = [*_terms(settings, engine), *asked.terms], engine.steps
    call.leases = world.review_leases()
    built = {}
    try:
        check_in.run(settings.timeout_for(settings.backend))
    except Error as error:
        if not error.retryable:
            world.skip_parting()
        raise
    finally:
        # Peers count on a commit, so it is honoured even on the way out with Ctrl-C.
        if check_in.epoch is not None:
            built = world.commit(plan, asked.series, engine, check_in.epoch, check_in.takes_lease)
        elif not asked.all_or_nothing:
            # torch counts a call that fails too, so a late member's is not taken for the next.
            world.use_up(plan, asked.series)
    return built


def _build_one_rank(
    made_in: weakref.ref[World], settings: Settings, specs: list[Communicator]
) -> list[ProcessGroup]:
    """Such a group has nobody to check in with."""
    if (world := made_in()) is None or not world.exists:
        raise Error("this group's world has been destroyed; call init_dist again")
    engine = _native_engine(settings, specs, timedelta(), timedelta())
    _connect_alone(engine, world, attempt.new_epoch())
    return [made.group for made in world.register(engine).values()]


def _connect_alone(engine: Engine, world: World, epoch: int) -> None:
    """For groups whose construction needs no peer."""
    connection, store = world.connection, world.connection.store
    try:
        engine.prepare(connection.location(engine.chooses_address).address)
        engine.connect(Venue(store, connection.where, epoch, store, lambda _: store), [])
    except BaseException:
        engine.cancel()
        raise


def _meets_at_first_use(
    asked: Request, planned: list[tuple[_core.PlannedGroup, list[Communicator]]]
) -> bool:
    """As under torch, a routed call for a lazy NCCL group waits for nobody."""
    if asked.all_or_nothing or asked.settings.checks_collectives or not planned:
        return False
    specs = (spec for _, specs in planned for spec in specs)
    return all(s.libraries == {"nccl"} and nccl.is_lazy(s, asked.settings) for s in specs)


def _call_the_roll(patience: timedelta, spec: Communicator, members: tuple[int, ...]) -> Store:
    """Before a lazy communicator's init. Its members may come as late as to any collective."""
    subject = "the world" if spec.name == WORLD_NAME else f"group {spec.title}"
    series = f"first-use-{spec.name}-{_core.group_name(members, 0)}"
    asked = request.for_roll_call(f"the first use of {subject}", members, spec.backend, series)
    asked.startup_timeout = max(spec.timeout, patience)
    if list(members) != sorted(members):
        asked.terms = [("the order of ranks", str(members))]
    return run(asked).store
