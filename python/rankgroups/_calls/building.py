"""Takes a request for groups through the pipeline: load, plan, call, commit."""

from collections.abc import Callable
from datetime import timedelta

from rankgroups import _core
from rankgroups._calls import arguments, journal, pipeline, planning
from rankgroups._calls.engines import choice, nccl
from rankgroups._calls.engines.base import Built, Engine
from rankgroups._calls.engines.native import Connecting, NativeEngine
from rankgroups._calls.planning import Planned, Request
from rankgroups._calls.requests import CheckIn, NewWorld, Options, Rebuild, Routed, Settings, Terms
from rankgroups._calls.result import Result
from rankgroups._calls.spec import GroupSpec
from rankgroups._calls.world import World
from rankgroups._core import Clock, Verdict
from rankgroups._layout import environment
from rankgroups._torch import devices, features

#: Takes a call's groups by name once it has committed. As a ``Commit``, it may be called again.
Keep = Callable[[Verdict, dict[str, Built]], None]

_UNROUTED = Routed()


def build(world: World, request: Request, keep: Keep, check: pipeline.Check) -> Result:
    """Builds a request's groups on every member, or on none."""
    clock, routed = Clock(request.startup_timeout.total_seconds()), request.routed or _UNROUTED
    makes_world = isinstance(request, NewWorld)
    members = None if isinstance(request, NewWorld) else request.members
    all_or_nothing = makes_world or request.routed is None
    with world.turn(members and tuple(sorted(members)), request.subject, all_or_nothing):
        planned = planning.plan(world, request)
        if makes_world:
            key = world.name if world.is_between_jobs else "world"
        elif members is not None:
            key = planned.at_once[0].name
        else:
            key, count = pipeline.next_in_series(world, "world")
        check_in = CheckIn(
            key,
            request.subject,
            members,
            request.layout,
            compared=routed.compared,
            makes_world=makes_world,
            all_or_nothing=all_or_nothing,
            is_local=members == (world.rank,),
            unrouted_key=routed.unrouted_key,
            init_timeout=routed.init_timeout,
        )
        if not all_or_nothing:
            # torch counts a call that fails too, so a late member's is not taken for the next.
            world.occurrences.commit(planned.plan)
        with journal.recording(world, check_in, clock):
            try:
                check_in, engine, fallbacks = _prepare(world, request, planned, check_in, clock)
            except Exception as error:
                pipeline.tell_peers(world, check_in, clock, error)
                raise
            built: dict[str, Built] = {}

            def commit(verdict: Verdict) -> None:
                if makes_world:
                    world.begin_epoch(verdict)
                    world.first_call, world.settings = check_in, request.options.settings
                elif members is None:
                    count()
                world.occurrences.commit(planned.plan)
                if pipeline.has_built(verdict):
                    built.update(engine.commit())
                    keep(verdict, built)

            verdict = _run(world, check_in, engine, clock, commit, check)
    clock.lap("register")
    return Result(planned, built, engine.name, engine.placeholders, fallbacks, clock, verdict)


def build_alone(world: World, request: Request, specs: list[GroupSpec], keep: Keep) -> None:
    """Builds groups of this rank alone, under the names that their call has used up."""
    check_in = CheckIn(specs[0].name, request.subject, (world.rank,), is_local=True)
    engine = _native_engine(world, request, specs, (world.rank,))
    clock = Clock(request.startup_timeout.total_seconds())
    _run(world, check_in, engine, clock, lambda own: keep(own, engine.commit()), lambda: None)


def rebuild(world: World, request: Rebuild, keep: Keep, check: pipeline.Check) -> Verdict:
    """Builds groups again. A world meets where it was first made, as a new process does."""
    clock, members = Clock(request.startup_timeout.total_seconds()), request.members
    features.notice_changes()
    settings = arguments.with_connect_mode(world.settings, world)
    series = "resume" if members is None else f"resume-{_core.group_name(members, 0)}"
    key, count = pipeline.next_in_series(world, series)
    check_in = CheckIn(key, "resume", members, is_local=members == (world.rank,))
    if members is None:
        assert world.first_call is not None
        check_in = world.first_call._replace(subject="resume", unrouted_key=None, init_timeout=None)
        world.session.forget_further_stores()
    check_in = check_in._replace(
        holdings=request.holdings, expects_latecomers=request.follows_suspend
    )
    with journal.recording(world, check_in, clock):
        try:
            if request.failure is not None:
                raise request.failure
            first_use = _first_use_timeout(world, world.startup_timeout, world.is_routed)
            how = Connecting(settings, members, request.startup_timeout, first_use, True)
            engine = NativeEngine(world, request.specs, how)
        except Exception as error:
            pipeline.tell_peers(world, check_in, clock, error)
            raise

        def commit(verdict: Verdict) -> None:
            if members is None:
                world.begin_epoch(verdict)
            else:
                count()
            if pipeline.has_built(verdict):
                keep(verdict, engine.commit())

        return _run(world, check_in, engine, clock, commit, check)


def _run(
    world: World,
    check_in: CheckIn,
    engine: Engine,
    clock: Clock,
    commit: pipeline.Commit,
    check: pipeline.Check,
) -> Verdict:
    try:
        return pipeline.run(world, check_in, engine, clock, commit, check)
    finally:
        engine.release()


def _prepare(
    world: World, request: Request, planned: Planned, check_in: CheckIn, clock: Clock
) -> tuple[CheckIn, Engine, list[str]]:
    """Loads the engine. Returns the whole check-in, the engine, and why it is any fallback."""
    options, per_store = request.options, 0
    name, fallbacks = choice.choose(world, options)
    if options.selects_device:
        devices.select(options.device)
    clock.lap("load")
    clock.restart()
    engine: Engine
    if name == "torch":
        from rankgroups._calls.engines.stock import StockEngine

        engine = StockEngine(world, request, _connect_timeout(request))
    else:
        engine = _native_engine(world, request, planned.at_once, check_in.members)
        if check_in.makes_world and not world.is_between_jobs and world.connection.can_be_matched:
            per_store = environment.ranks_per_store()
    is_local = check_in.is_local or _meets_at_first_use(world, request, planned)
    terms = _terms(world.size, _backends(options), options.bound, options.mixed, options.settings)
    clock.lap("plan")
    return (
        check_in._replace(terms=terms, is_local=is_local, ranks_per_store=per_store),
        engine,
        fallbacks,
    )


def _native_engine(
    world: World, request: Request, specs: list[GroupSpec], members: tuple[int, ...] | None
) -> NativeEngine:
    first_use = _first_use_timeout(world, request.startup_timeout, request.routed is not None)
    how = Connecting(request.options.settings, members, _connect_timeout(request), first_use)
    if features.uses_nccl(*request.options.backends):
        specs = [nccl.placed(world, request, spec) for spec in specs]
    return NativeEngine(world, specs, how)


def _connect_timeout(request: Request) -> timedelta:
    """Nothing that connects may give up on a peer sooner."""
    return max(request.startup_timeout, (request.routed or _UNROUTED).init_timeout or timedelta())


def _first_use_timeout(world: World, usual: timedelta, is_routed: bool) -> timedelta:
    if is_routed and not world.has_own_startup_timeout:
        # Under torch the first member waits in NCCL's init for as long as it takes.
        return max(usual, features.default_timeout("gloo"))
    return usual


def _meets_at_first_use(world: World, request: Request, planned: Planned) -> bool:
    """Whether the call waits for nobody. As under torch a routed one for a lazy NCCL group does
    not, unless the members have to compare which communicator they share.
    """
    options = request.options
    if request.routed is None or not features.uses_nccl(options.backend):
        return False
    if world.epoch is None or options.settings.share:
        return False
    is_lazy = all(spec.libraries == {"nccl"} and nccl.is_lazy(spec) for spec in planned.at_once)
    return is_lazy and not world.checks_collectives


@features.cached
def _terms(size: int, backends: str, bound: bool, mixed: bool, settings: Settings) -> Terms:
    return (
        ("world_size", f"{size}"),
        ("backend", backends),
        ("bound to a device", f"{bound}"),
        ("mixed", f"{mixed}"),
        ("connect", settings.connect),
        ("lazy", f"{settings.lazy}"),
        ("share", f"{settings.share}"),
    )


def _backends(options: Options) -> str:
    text = _spelt(options.backend)
    if options.overrides:
        named = sorted((str(key), o.backend) for key, o in options.overrides.items() if o.backend)
        text += "".join(f", {_spelt(name)} for {key}" for key, name in named)
    return text


@features.cached
def _spelt(backend: str) -> str:
    """Gives one text for "gloo", "cpu:gloo" and no backend at all, which may be the same."""
    return "+".join(sorted(features.libraries(backend)))
