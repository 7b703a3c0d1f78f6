"""Builds new groups, and makes them known to torch and to their world."""

import functools
import weakref
from collections.abc import Callable

from torch.distributed import ProcessGroup, Store

from rankgroups import _core
from rankgroups._build.loader import host
from rankgroups._calls import arguments, building, journal
from rankgroups._calls.aborts import AbortCheck
from rankgroups._calls.engines.base import Built
from rankgroups._calls.planning import Request
from rankgroups._calls.requests import NewWorld, Settings
from rankgroups._calls.result import Result
from rankgroups._calls.spec import WORLD_NAME, GroupSpec
from rankgroups._calls.world import World
from rankgroups._groups import ending, raw_uses, records
from rankgroups._groups.records import Record
from rankgroups._layout import environment
from rankgroups._torch import meshes, nccl_features, patches, registry, stock_names
from rankgroups.errors import Error

#: A tuple's device group and any twin, or else what builds them.
Handles = list[ProcessGroup] | Callable[[], list[ProcessGroup]]


def make(world: World, request: Request) -> Result:
    request, aborted = arguments.checked(world, request), AbortCheck(request.subject)
    world.labels.update(request.layout.labels())
    keep = functools.partial(_keep, world, request)
    is_new_world, has_committed = isinstance(request, NewWorld), False
    try:
        result = building.build(
            world, request, keep, (lambda: None) if world.is_between_jobs else aborted
        )
        has_committed = True
    finally:
        if is_new_world and not (world.exists or has_committed):
            world.session.close()
    if aborted.has_come and not world.is_between_jobs:
        # It came too late to end the call, and too early to find the groups.
        ending.discard(records.ours_among(world, [each.group for each in result.built.values()]))
    return result


def handles(world: World, request: Request, result: Result, specs: list[GroupSpec]) -> Handles:
    """Returns one tuple's groups. Those of one rank are built when the program asks for them."""
    if specs[0].name in result.built:
        return [result.built[spec.name].group for spec in specs]
    # The program's handles must not keep the stores of a world that it has destroyed.
    return functools.partial(_build_alone, weakref.ref(world), request, specs)


def _build_alone(
    made_in: weakref.ref[World], request: Request, specs: list[GroupSpec]
) -> list[ProcessGroup]:
    if (world := made_in()) is None or not world.exists:
        raise Error("this group's world has been destroyed; call init_dist again")
    built: dict[str, Built] = {}

    def keep(verdict: _core.Verdict, made: dict[str, Built]) -> None:
        built.update(made)
        _keep(world, request, verdict, made)

    building.build_alone(world, arguments.checked(world, request), specs, keep)
    return [each.group for each in built.values()]


def _keep(world: World, request: Request, verdict: _core.Verdict, built: dict[str, Built]) -> None:
    address = address_of(world, verdict, built)
    for each in built.values():
        record = Record(each.spec, each.assignment, address)
        register(world, request, each.group, record, is_native=each.exchange is not None)
    exchange = first.exchange if (first := built.get(WORLD_NAME)) else None
    if first and exchange and world.connection.rank_0_serves and exchange.reads_later():
        world.store_keeper.arrange(first.group)
    meshes.relink_waiting()


def address_of(
    world: World, verdict: _core.Verdict, built: dict[str, Built]
) -> tuple[Store, str] | None:
    """Returns where a call may have left this rank's address for its on-demand groups."""
    for each in built.values():
        if each.on_demand and "gloo" in each.spec.libraries:
            store = verdict.further_store or world.connection.store
            return store, f"rankgroups/{verdict.epoch:016x}/later/{world.rank}"
    return None


def register(
    world: World, request: Request, group: ProcessGroup, record: Record, *, is_native: bool
) -> None:
    """Enters a group in torch's tables unless torch has built it. It may be called again."""
    spec = record.spec
    records.add(world, group, record)
    if is_native and world.is_between_jobs:
        record.own_world = world
        registry.register_between_jobs(group, spec.backend)
    elif is_native:
        if world.first_call is not None:
            host.set_store(group, world.store_for(spec.name))
        if spec.name == WORLD_NAME:
            registry.register_world(group, spec.backend, world.init_method)
        else:
            registry.register(group, spec.backend, spec.ranks, request.routed is not None)
    if spec.name == WORLD_NAME:
        world.attach(group)
        stock_names.forget()
    if record.assignment:
        watch_communicator(world, group)
    meshes.watch_pickling()
    if is_native:
        log_usage(world, request.options.settings, group)


def log_usage(world: World, settings: Settings, group: ProcessGroup) -> None:
    is_summarised = world.rank == 0 and environment.reports()
    if (is_summarised or journal.is_kept()) and not world.is_between_jobs:
        from rankgroups._groups import usage_log

        usage_log.add(world, settings, group, is_summarised)


def watch_communicator(world: World, group: ProcessGroup) -> None:
    """Patches what must not reach a group's new NCCL communicator unseen, or before it connects."""
    record = records.of(group)
    if record.comm is None:
        return
    raw_uses.watch()
    if record.spec.lazy:
        patches.before_splitting(raw_uses.connect_before_split)
    if record.spec.name == WORLD_NAME:
        world.is_lazy = record.comm.is_lazy
        if world.is_lazy and nccl_features.splits_a_lazy_world():
            patches.never_split(records.is_lazy)
