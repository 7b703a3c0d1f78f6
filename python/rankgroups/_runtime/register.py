"""Makes a call's groups known to torch, and to their world."""

import weakref

from torch.distributed import ProcessGroup, Store

from rankgroups._runtime import records, usage_log
from rankgroups._runtime.communicator import Communicator
from rankgroups._runtime.engines.base import Built, Engine
from rankgroups._runtime.records import Record
from rankgroups._runtime.request import Request
from rankgroups._runtime.world import WORLD_NAME, World
from rankgroups._torch import features, meshes, patches, registry

# A store of the program's own class is no use once its Python object has gone.
_stores_between_jobs: weakref.WeakKeyDictionary[ProcessGroup, Store | None]
_stores_between_jobs = weakref.WeakKeyDictionary()


def groups(request: Request, engine: Engine, epoch: int, built: dict[str, Built]) -> None:
    """Adds each to ``built``. Called again, it goes on from where it was interrupted."""
    world, is_native = request.world, engine.name == "native"
    for name, each in engine.commit().items():
        if name not in built:
            records.add(world, each.group, Record(each.spec, each.assignment))
            if is_native:
                _register(world, each.group, each.spec)
            if each.spec.lazy and each.assignment:
                patches.before_raw_use(features.nccl_class(), _connect_deferred)
        built[name] = each
    engine.release()
    meshes.watch_pickling()
    meshes.relink_waiting()
    if WORLD_NAME in built:
        group, world.epoch = built[WORLD_NAME].group, epoch
        world.attach(group)
        if records.is_lazy(group) and features.splits_a_lazy_world():
            patches.never_split(records.is_lazy)
        if engine.exchange and engine.exchange.reads_later() and world.connection.rank_0_serves:
            world.arrange_parting()
    if is_native and usage_log.is_kept(world):
        named = request.lazy.labels | request.share.labels
        for each in built.values():
            usage_log.add(world, each.group, Record(each.spec, each.assignment), named)


def _connect_deferred(backend: object) -> None:
    """For a program that takes the communicator itself, which without ``lazy`` would be there."""
    for group in registry.all_groups():
        comm = records.comm_of(group)
        if comm and comm.first_use and backend in features.backends_of(group):
            comm.native.connect()


def _register(world: World, group: ProcessGroup, spec: Communicator) -> None:
    if spec.name == WORLD_NAME:
        registry.register_world(group, spec.backend, world.init_method)
    elif world.is_between_jobs:
        registry.register_between_jobs(group, spec.backend)
        _stores_between_jobs[group] = world.connection.given
    else:
        registry.register(group, spec.backend, spec.ranks)
