"""What rankgroups remembers for as long as torch's default group lives."""

import contextlib
import functools
import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from rankgroups import _core
from rankgroups._layout import environment
from rankgroups._runtime.checkin.attempt import Leases, new_epoch
from rankgroups._runtime.engines import first_use
from rankgroups._runtime.engines.base import WORLD_NAME, Built, Engine
from rankgroups._runtime.order import RankSet
from rankgroups._runtime.store.calls import peek
from rankgroups._runtime.store.connection import Connection
from rankgroups._runtime.store.further import FurtherStores
from rankgroups._torch import features, meshes, patches, registry
from rankgroups.errors import LayoutError

_LINGER_SECONDS = 3.0


@dataclass(eq=False)
class World:
    rank: int
    size: int
    connection: Connection
    further: FurtherStores
    #: For calls that set none.
    startup_timeout: timedelta
    #: Whether the user chose that, rather than a timeout for collectives or none at all.
    has_own_startup_timeout: bool = False
    #: Known only if rankgroups made the world for one device.
    device: torch.device | None = None
    #: What later calls take over from the one that made the world.
    connect: str = "auto"
    share_device: bool = True
    lazy: bool | frozenset[str] = field(default_factory=environment.lazy)
    init_method: str | None = None
    job: str | None = field(default_factory=environment.job_id)
    #: That of the call that made the world, if rankgroups did.
    epoch: int | None = None
    #: Whether a routed call made it, which shows that every rank is routed.
    is_routed: bool = False
    #: Whether it is a group between jobs, which never becomes the default one.
    is_apart: bool = False
    #: Why routed calls are left to torch, if the ranks found that out on making the world.
    native_unavailable: str | None = None
    occurrences: _core.Occurrences = field(default_factory=_core.Occurrences)
    #: How many calls of each series have used up their names.
    calls: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    #: How many routed calls torch would have counted, as a member or not.
    routed_calls: int = 0
    #: By their members, ascending.
    rank_sets: defaultdict[tuple[int, ...], RankSet] = field(
        default_factory=lambda: defaultdict(RankSet)
    )
    #: The members of the calls under way that use up their names only if they commit.
    undecided: set[Hashable] = field(default_factory=set)
    _group: Callable[[], ProcessGroup | None] = lambda: None
    _is_substitute: bool = False
    _parting: "weakref.finalize[..., ProcessGroup] | None" = None
    _holder: int = field(default_factory=new_epoch)
    _turns: dict[Hashable, "threading.RLock"] = field(default_factory=dict)
    _leases: dict[int, weakref.WeakSet[ProcessGroup]] = field(default_factory=dict)

    def group(self) -> ProcessGroup:
        """Only while it exists."""
        group = self._group()
        assert group is not None
        return group

    @functools.cached_property
    def backend(self) -> str:
        return str(dist.get_backend(self.group()))

    @functools.cached_property
    def can_be_renumbered(self) -> bool:
        return self.epoch is None and features.can_be_renumbered(self.group())

    def change(self) -> str | None:
        """Why a rank's number may no longer mean the process that it did in our groups' names."""
        if self._is_substitute:
            return "the program has put another group in place of the default one"
        if features.has_been_reconfigured(self.group()):
            return "the default group has been reconfigured"
        return None

    def uncounted_calls(self) -> int:
        """How far torch's count is behind what it would be without routing."""
        first = registry.first_default() if self._is_substitute else None
        return (_worlds.get(first, self) if first else self).routed_calls

    def require_unchanged(self) -> None:
        if change := self.change():
            raise LayoutError(f"{change}; use torch.distributed.new_group for further groups")

    @property
    def bound_device(self) -> torch.device | None:
        return self.group().bound_device_id

    @property
    def exists(self) -> bool:
        """Whether it has been made, and is still torch's default group."""
        return self._group() is dist.group.WORLD is not None

    def turn(self, members: Hashable) -> "threading.RLock":
        """What threads hold in turn to make calls with the same members. A signal handler may make
        one on the thread that holds it.
        """
        return self._turns.setdefault(members, threading.RLock())

    def review_leases(self) -> Leases:
        """Reports each expired lease once."""
        expired = []
        for epoch, groups in list(self._leases.items()):
            if not any(map(registry.is_registered, groups)):
                expired.append(epoch)
                self._leases.pop(epoch, None)
        return self._holder, list(self._leases), expired

    def commit(self, engine: Engine, epoch: int, takes_lease: bool = False) -> dict[str, Built]:
        """Makes a call's groups known to torch."""
        built = self.register(engine)
        if WORLD_NAME in built:
            self.epoch = epoch
            self.attach(built[WORLD_NAME].group)
            if first_use.is_lazy(built[WORLD_NAME].group) and features.splits_a_lazy_world():
                patches.never_split(first_use.is_lazy)
            if engine.reads_store_later and self.connection.rank_0_serves:
                self._arrange_parting(built[WORLD_NAME].group)
        elif takes_lease:
            # Peers may read this rank's address for as long as these groups live.
            self._leases[epoch] = weakref.WeakSet(made.group for made in built.values())
        return built

    def use_up(self, plan: _core.Plan, series: str | None) -> None:
        self.occurrences.commit(plan)
        if series is not None:
            self.calls[series] += 1

    def register(self, engine: Engine) -> dict[str, Built]:
        built = engine.commit()
        for name, (group, spec, _, _, store) in built.items():
            if store is not None and name == WORLD_NAME:
                registry.register_world(group, store, spec.backend, self.init_method)
            elif store is not None and self.is_apart:
                registry.register_apart(group, store, spec.backend)
            elif store is not None:
                registry.register(group, store, spec.backend, spec.ranks)
        meshes.watch_pickling()
        meshes.relink_waiting()
        return built

    def attach(self, group: ProcessGroup) -> None:
        self._group, _worlds[group] = weakref.ref(group), self
        self._is_substitute = registry.first_default() not in (group, None)

    def skip_parting(self) -> None:
        """A stranded thread may hold the store's connection, and the exit must not wait for it."""
        if self._parting is not None:
            self._parting.detach()

    def _arrange_parting(self, group: ProcessGroup) -> None:
        """For when the default group goes, or else for the exit."""
        place = registry.store_of(group), group.rank(), group.size(), os.getpid()
        self._parting = weakref.finalize(group, _part, *place)


# Keyed weakly, so that torch's own destroy_process_group releases the store too.
_worlds: weakref.WeakKeyDictionary[ProcessGroup, World] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def current() -> World | None:
    """The state of the default group, whoever made it."""
    group = dist.group.WORLD
    if group is None:
        return None
    if known := _worlds.get(group):
        return known
    with _lock:
        if group not in _worlds:
            place = group.rank(), group.size()
            connection = Connection(registry.store_of(group), *place)
            chosen = environment.startup_timeout()
            timeout = chosen or features.timeout_of(group) or features.default_timeout("gloo")
            further = FurtherStores(*place)
            World(*place, connection, further, timeout, chosen is not None).attach(group)
        return _worlds[group]


def _part(store: Store, rank: int, world_size: int, pid: int) -> None:
    """Keeps rank 0's store up a little longer, for peers with on-demand groups to finish."""
    key = "rankgroups/parted"
    if os.getpid() != pid:
        return
    with contextlib.suppress(dist.DistError):
        if rank != 0:
            # Unlike `add`, this waits for no answer.
            store.append(key, ".")  # type: ignore[attr-defined]
            return
        limit = time.monotonic() + _LINGER_SECONDS
        while len(peek(store, key) or b"") < world_size - 1 and time.monotonic() < limit:
            time.sleep(0.01)
