"""Makes a call's groups known to torch, and to their world."""

import weakref

from torch.distributed import ProcessGroup, Store

from rankgroups._runtime.communicator import Communicator
from rankgroups._runtime.engines import first_use
from rankgroups._runtime.engines.base import Built, Engine
from rankgroups._runtime.world import WORLD_NAME, World
from rankgroups._torch import features, meshes, patches, registry

# A store of the program's own class is no use once its Python object has gone.
_stores_between_jobs: weakref.WeakKeyDictionary[ProcessGroup, Store | None]
_stores_between_jobs = weakref.WeakKeyDictionary()


def groups(world: World, engine: Engine, epoch: int, built: dict[str, Built]) -> None:
    """Adds each to ``built``. Called again, it goes on from where it was interrupted."""
    for name, each in engine.commit().items():
        if engine.name == "native" and name not in built:
            _register(world, each.group, each.spec)
        built[name] = each
    engine.release()
    meshes.watch_pickling()
    meshes.relink_waiting()
    if WORLD_NAME in built:
        group, world.epoch = built[WORLD_NAME].group, epoch
        world.attach(group)
        if first_use.is_lazy(group) and features.splits_a_lazy_world():
            patches.never_split(first_use.is_lazy)
        if engine.exchange and engine.exchange.reads_later() and world.connection.rank_0_serves:
            world.arrange_parting()


def _register(world: World, group: ProcessGroup, spec: Communicator) -> None:
    if spec.name == WORLD_NAME:
        registry.register_world(group, spec.backend, world.init_method)
    elif world.is_between_jobs:
        registry.register_between_jobs(group, spec.backend)
        _stores_between_jobs[group] = world.connection.given
    else:
        registry.register(group, spec.backend, spec.ranks)
