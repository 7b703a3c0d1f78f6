"""Load, plan, call, register: the one path from a request to its groups."""

import atexit
import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from torch.distributed import ProcessGroup, Store

from rankgroups import _core
from rankgroups._build import loader
from rankgroups._calls import arguments, call, exit, journal, terms
from rankgroups._calls import spec as communicator
from rankgroups._calls.engines import choice, nccl
from rankgroups._calls.engines.base import Built, Engine
from rankgroups._calls.engines.native import NativeEngine
from rankgroups._calls.request import Request
from rankgroups._calls.result import Made, Result
from rankgroups._calls.spec import GroupSpec
from rankgroups._calls.world import WORLD_NAME, World
from rankgroups._core import Clock
from rankgroups._groups import register
from rankgroups._layout import environment
from rankgroups._torch import devices, features
from rankgroups.errors import Error, LayoutError

# At import, so that it runs after the exit handlers that the program registers later.
atexit.register(exit.let_workers_settle)
os.register_at_fork(after_in_child=exit.keep_inherited_groups)


def run(request: Request) -> Result:
    """Builds a request's groups on every member, or on none."""
    features.notice_new_backends()
    arguments.check(request)
    world = request.world
    request.connect = arguments.connect_mode(request.connect, world)
    if not request.makes_world:
        return _run_under_lock(request)
    try:
        return _run(request)
    finally:
        if not world.exists:
            world.session.close()


def _run_under_lock(request: Request) -> Result:
    world, members = request.world, request.series or tuple(sorted(request.members or ()))
    with world.lock_for(members):
        if members in world.undecided:
            raise LayoutError(
                f"{request.subject} was asked for inside another call with the same members, as "
                "from a signal handler; make it after that call has returned"
            )
        try:
            if request.all_or_nothing:
                world.undecided.add(members)
            return _run(request)
        finally:
            world.undecided.discard(members)


def _run(request: Request) -> Result:
    world, series = request.world, request.series
    clock = Clock(request.startup_timeout.total_seconds())
    if world.joining and series is None:
        world.joining.skip_destroyed(request)
    plan = _core.Plan(request.layout, world.rank, request.mixed, world.occurrences)
    groups = plan.groups()
    world.labels.update(request.layout.labels())
    request.number = world.calls.get(series, 0)
    if request.makes_world:
        request.key = request.name if world.is_between_jobs else "world"
    else:
        request.key = groups[0].name if series is None else f"{series}-{request.number}"
    if (own := world.joining) and request.engine != "none":
        with own.taking_part(request):
            result = _counted(request, plan, groups, clock)
        own.made(request.key, [each.group for each in result.built.values()])
        return result
    result = _counted(request, plan, groups, clock)
    if resumption := result.verdict.resumption:
        from rankgroups._recovery import joining

        joining.begin(world, resumption, [each.group for each in result.built.values()], clock)
    return result


def _counted(
    request: Request, plan: _core.Plan, groups: list[_core.PlannedGroup], clock: Clock
) -> Result:
    request.world.used_rank_sets.update([tuple(sorted(group.ranks)) for group in groups])
    if not request.all_or_nothing:
        # torch counts a call that fails too, so a late member's is not taken for the next.
        request.world.use_up(plan, request.series, request.number)
    return journal.recording(request, clock, lambda: _build(request, plan, groups, clock))


def run_named(
    request: Request, specs: Sequence[GroupSpec], commit: Callable[[int, dict[str, Built]], None]
) -> _core.Verdict:
    """For groups that have their names, and a request that has its key. It registers nothing."""
    clock = Clock(request.startup_timeout.total_seconds())
    engine = _native_engine(request, specs)
    request.terms = terms.of(request, engine)
    try:
        return journal.recording(
            request,
            clock,
            lambda: call.run(request, engine, clock, lambda epoch: commit(epoch, engine.commit())),
        )
    finally:
        engine.release()


def _build(
    request: Request, plan: _core.Plan, groups: list[_core.PlannedGroup], clock: Clock
) -> Result:
    world = request.world
    request.is_local = request.members is not None and len(request.members) == 1
    try:
        if request.failure is not None:
            raise request.failure
        name, fallbacks = choice.choose(request)
        if request.selects_device:
            devices.select(request.device)
        clock.lap("load")
        clock.restart()
        planned = [communicator.of_group(request, group) for group in groups]
        engine = _engine(name, request, [spec for specs in planned for spec in specs])
        if request.makes_world and name == "native" and not world.is_between_jobs:
            request.ranks_per_store = (
                environment.ranks_per_store() * world.connection.can_be_matched
            )
        request.terms = terms.of(request, engine)
        request.is_local = request.is_local or _meets_at_first_use(request, planned)
        clock.lap("plan")
    except Exception as error:
        if not request.is_local:
            _tell_peers(request, error)
        raise
    if request.makes_world:
        world.connect, world.share_device = request.connect, request.share_device
        world.lazy, world.share = request.lazy, request.share
    built: dict[str, Built] = {}

    def commit(epoch: int) -> None:
        if request.all_or_nothing:
            world.use_up(plan, request.series, request.number)
        if engine is not None:
            register.groups(request, engine, epoch, built)

    try:
        verdict = call.run(request, engine, clock, commit)
    except Error as error:
        if not error.retryable:
            world.skip_parting()
        raise
    clock.lap("register")
    fields = request.without_world() if request.members is None else {}
    made = [
        Made(group, [built[spec.name].group for spec in specs])
        if specs[0].name in built
        else Made(group, functools.partial(_build_one_rank, weakref.ref(world), fields, specs))
        for group, specs in zip(groups, planned, strict=True)
    ]
    return Result(made, request, engine, built, fallbacks, clock, verdict)


def _tell_peers(request: Request, error: Exception) -> None:
    """For a rank that fails before it has an engine."""
    request.failure, request.ranks_per_store = error, 0
    try:
        with contextlib.suppress(Error):
            call.run(request, None, Clock(request.startup_timeout.total_seconds()))
    finally:
        request.failure = None


def _engine(name: str, request: Request, specs: list[GroupSpec]) -> Engine | None:
    world = request.world
    if name == "torch":
        from rankgroups._calls.engines.stock import StockEngine

        everyones = _core.Plan(request.layout, None, request.mixed, world.occurrences)
        return StockEngine(request, everyones.groups())
    if loader.is_linked():
        world.session.go_native()
    if name == "none":
        return None
    if not request.is_local:
        specs = [spec for spec in specs if len(spec.ranks) > 1]
    if request.makes_world:
        specs.insert(0, communicator.of_world(request))
    return _native_engine(request, specs)


def _native_engine(request: Request, specs: Sequence[GroupSpec]) -> NativeEngine:
    world, first_use = request.world, request.startup_timeout
    if request.is_routed and not world.has_own_startup_timeout:
        # Under torch the first member waits in NCCL's init for as long as it takes.
        first_use = max(first_use, features.default_timeout("gloo"))
    resume = request.key if request.is_resume else ""
    roll_call = functools.partial(_call_the_roll, weakref.ref(world), first_use, resume)
    return NativeEngine(request, specs, roll_call)


def _meets_at_first_use(request: Request, planned: list[list[GroupSpec]]) -> bool:
    """As under torch, a routed call for a lazy NCCL group waits for nobody, unless the members have
    to compare which communicator they share.
    """
    if request.all_or_nothing or request.checks_collectives or request.world.epoch is None:
        return False
    if request.share:
        return False
    return (
        bool(planned)
        and features.uses_nccl(request.backend)
        and all(
            spec.libraries == {"nccl"} and nccl.is_lazy(spec) for specs in planned for spec in specs
        )
    )


def _build_one_rank(
    made_in: weakref.ref[World], fields: dict[str, Any], specs: list[GroupSpec]
) -> list[ProcessGroup]:
    """At its first use, under the names that its call has used up."""
    if (world := made_in()) is None or not world.exists:
        raise Error("this group's world has been destroyed; call init_dist again")
    request = Request(world=world, **fields)
    request.members, request.is_local = (world.rank,), True
    request.makes_world, request.ranks_per_store = False, 0
    engine = _engine("native", request, specs)
    built: dict[str, Built] = {}
    assert engine is not None
    clock = Clock(request.startup_timeout.total_seconds())
    call.run(request, engine, clock, lambda epoch: register.groups(request, engine, epoch, built))
    return [each.group for each in built.values()]


def _call_the_roll(
    made_in: weakref.ref[World],
    least_timeout: timedelta,
    resume: str,
    spec: GroupSpec,
    members: tuple[int, ...],
    number: int,
    watch: Callable[[], None],
) -> Store:
    """Before a lazy communicator's init. Its members may come as late as to any collective.

    ``resume`` is the key of the call that built it, if that is a resume within the world's epoch.
    ``number`` is how many roll calls these members have had for the communicator.
    """
    if (world := made_in()) is None:
        raise Error("this group's world has been destroyed, so it cannot be used")
    subject = "the world" if spec.name == WORLD_NAME else f"group {spec.title}"
    series = f"first-use-{spec.name}-{_core.group_name(members, 0)}{resume}-{number}"
    request = arguments.for_roll_call(
        world, f"the first use of {subject}", members, spec.backend, series
    )
    request.startup_timeout = max(spec.timeout, least_timeout)
    request.routed, request.watch = spec.routed, watch
    # A call that commits deletes its keys, which would otherwise pile up with each resume.
    request.all_or_nothing = world.suspensions.has_resumed or bool(resume)
    if list(members) != sorted(members):
        request.terms = [("the order of ranks", str(members))]
    try:
        further = run(request).verdict.further_store
    finally:
        world.forget_series(series)
    return world.connection.store if further is None else further
