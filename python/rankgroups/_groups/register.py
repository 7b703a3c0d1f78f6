"""Makes a call's groups known to torch, and to their world."""

import weakref

from torch.distributed import ProcessGroup, Store

from rankgroups._calls.engines.base import Built, Engine
from rankgroups._calls.request import Request
from rankgroups._calls.spec import GroupSpec
from rankgroups._calls.world import WORLD_NAME, World
from rankgroups._groups import raw_uses, records, usage_log
from rankgroups._groups.records import Call, Record
from rankgroups._torch import features, meshes, patches, registry, stock_names

_SPENT_CALLS = 16

# A store of the program's own class is no use once its Python object has gone.
_stores_between_jobs: weakref.WeakKeyDictionary[ProcessGroup, Store | None]
_stores_between_jobs = weakref.WeakKeyDictionary()


def groups(request: Request, engine: Engine, epoch: int, built: dict[str, Built]) -> None:
    """Adds each to ``built``. Called again, it goes on from where it was interrupted."""
    world, is_native = request.world, engine.name == "native"
    made = engine.commit()
    call = Call(request, [each.spec for each in made.values()])
    for name, each in made.items():
        if name not in built:
            add(world, each, call, is_native)
        built[name] = each
    if request.members is None and not request.makes_world:
        _forget_spent_calls(world)
        world.calls_for_all.setdefault(request.key, call)
    engine.release()
    meshes.watch_pickling()
    meshes.relink_waiting()
    if WORLD_NAME in built:
        group, world.epoch = built[WORLD_NAME].group, epoch
        world.attach(group)
        stock_names.forget()
        if records.is_lazy(group) and features.splits_a_lazy_world():
            patches.never_split(records.is_lazy)
        if engine.exchange and engine.exchange.reads_later() and world.connection.rank_0_serves:
            world.arrange_parting()
    if is_native and usage_log.is_kept(world):
        for each in built.values():
            usage_log.add(request, each.group)


def add(world: World, built: Built, call: Call, is_native: bool = True) -> None:
    group, spec = built.group, built.spec
    records.add(world, group, Record(spec, built.assignment, call))
    if is_native:
        _register(world, group, spec, call.fields["is_routed"])
    if built.assignment:
        raw_uses.watch()
        if spec.lazy:
            patches.before_splitting(raw_uses.connect_before_split)


def _forget_spent_calls(world: World) -> None:
    """A recovery repeats a call for all ranks if any rank still has a group from it. This rank
    keeps only the latest of the calls whose groups it has destroyed.
    """
    if len(world.calls_for_all) > _SPENT_CALLS:
        live = {record.call for record in map(records.of, registry.all_groups()) if record}
        spent = [key for key, own in world.calls_for_all.items() if own.specs and own not in live]
        for key in spent[:-_SPENT_CALLS]:
            del world.calls_for_all[key]


def _register(world: World, group: ProcessGroup, spec: GroupSpec, is_routed: bool) -> None:
    if spec.name == WORLD_NAME:
        registry.register_world(group, spec.backend, world.init_method)
    elif world.is_between_jobs:
        registry.register_between_jobs(group, spec.backend)
        _stores_between_jobs[group] = world.connection.given
    else:
        registry.register(group, spec.backend, spec.ranks, is_routed)
