"""What rankgroups remembers for as long as torch's default group lives."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from rankgroups import _core
from rankgroups._calls.requests import CheckIn, History, Settings
from rankgroups._calls.sharing import DuplicatesByKey
from rankgroups._calls.spec import WORLD_NAME
from rankgroups._calls.store.connection import Connection
from rankgroups._calls.store.keeper import StoreKeeper
from rankgroups._layout import environment, launchers
from rankgroups._torch import features, registry
from rankgroups.errors import LayoutError


class World:
    def __init__(
        self,
        rank: int,
        size: int,
        connection: Connection,
        startup_timeout: timedelta,
        has_own_startup_timeout: bool,
        name: str = WORLD_NAME,
    ) -> None:
        self.rank, self.size, self.host, self.pid = rank, size, environment.host(), os.getpid()
        self.connection, self.session = connection, connection.session
        self.store_keeper = StoreKeeper()
        self.status_command = connection.status_command(self.host)
        #: The deadline of calls that set none; and whether the user chose it, rather than a timeout
        #: for collectives or none at all.
        self.startup_timeout = startup_timeout
        self.has_own_startup_timeout = has_own_startup_timeout
        #: A group between jobs has a name of its own, and never becomes the default one. Its
        #: members' environments need not agree.
        self.name, self.is_between_jobs = name, name != WORLD_NAME
        self.job, self.settings = None, Settings()
        if not self.is_between_jobs:
            self.job = environment.job_id()
            self.settings = Settings(lazy=environment.lazy(), share=environment.share())
        #: Known only if rankgroups made the world for one device.
        self.device: torch.device | None = None
        self.init_method: str | None = None
        #: The check-in that made it, if rankgroups did. A resume repeats that.
        self.first_call: CheckIn | None = None
        self.history = History()
        #: Whether a routed call made it, which shows that every rank is routed.
        self.is_routed = False
        #: Whether its own NCCL communicator was left to its first use.
        self.is_lazy = False
        #: Why routed calls are left to torch, if the ranks found that out on making the world.
        self.native_unavailable: str | None = None
        self.occurrences = _core.Occurrences()
        #: How many calls each series has had in this epoch.
        self.calls: dict[str, int] = {}
        #: How many routed calls this rank has made, as a member or not: to an ordinary
        #: ``new_group``, and for NCCL groups that torch would have split from the world.
        self.ordinary_calls = self.world_splits = 0
        #: The labels that calls have given, whether this rank was a member or not.
        self.labels: set[str] = set()
        self.duplicates: DuplicatesByKey = weakref.WeakValueDictionary()

        self._group: Callable[[], ProcessGroup | None] = lambda: None
        self._is_substitute = False
        self._locks: dict[Hashable, threading.RLock] = {}
        self._undecided: set[Hashable] = set()

    def group(self) -> ProcessGroup:
        """Returns the default group, which must still exist."""
        group = self._group()
        assert group is not None
        return group

    @property
    def epoch(self) -> int | None:
        """The epoch of the call that last made it, if rankgroups did."""
        return self.session.epoch

    @functools.cached_property
    def launch(self) -> launchers.Launch:
        if self.is_between_jobs:
            return launchers.Launch()
        return launchers.launch(self.rank, self.size)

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
        if features.has_been_reconfigured(self._group()):
            return "the default group has been reconfigured"
        return None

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

    @property
    def has_replaced_a_rank(self) -> bool:
        return bool(self.history.least_round or self.history.replaced)

    @property
    def checks_collectives(self) -> bool:
        """Whether its groups get the wrapper of ``TORCH_DISTRIBUTED_DEBUG=DETAIL``."""
        return features.debug_detail() and not self.is_between_jobs

    def store_for(self, name: str) -> Store:
        """Returns the store of one of its groups, whose prefix is the same in every epoch."""
        prefix = f"rankgroups/{self.history.first_epoch:016x}/{name}/"
        return dist.PrefixStore(prefix, self.connection.store)

    def turn(
        self, series: Hashable, subject: str, all_or_nothing: bool
    ) -> contextlib.AbstractContextManager[object]:
        """Has threads make the calls of one series in turn. A signal handler may make one inside
        another, unless that has yet to use up its names.
        """
        lock = self._locks.get(series) or self._locks.setdefault(series, threading.RLock())
        if not (all_or_nothing or self._undecided):
            return lock
        return self._checked_turn(series, subject, all_or_nothing)

    @contextlib.contextmanager
    def _checked_turn(self, series: Hashable, subject: str, all_or_nothing: bool) -> Iterator[None]:
        with self._locks[series]:
            if series in self._undecided:
                raise LayoutError(
                    f"{subject} was asked for inside another call with the same members, as from "
                    "a signal handler; make it after that call has returned"
                )
            try:
                if all_or_nothing:
                    self._undecided.add(series)
                yield
            finally:
                self._undecided.discard(series)

    def counts(self) -> tuple[int, int, int]:
        """The ways to count this rank's calls so far, as the check-in's ``COUNTS`` lists them."""
        return dist.get_pg_count(), self.ordinary_calls, self.world_splits

    def set_counts(self, counts: Sequence[int]) -> None:
        torchs, self.ordinary_calls, self.world_splits = counts
        registry.set_group_count(torchs)

    def begin_epoch(self, verdict: _core.Verdict) -> None:
        """Takes the verdict of a call that has made it. Later calls have new keys from now on."""
        assert verdict.epoch is not None
        self.session.begin_epoch(verdict.epoch)
        self.calls = {}
        resumption = verdict.resumption
        self.history = History(*resumption.history) if resumption else History(verdict.epoch)

    def attach(self, group: ProcessGroup) -> None:
        self._group, _worlds[group] = weakref.ref(group), self
        self._is_substitute = registry.first_default() not in (group, None)


# Keyed weakly, so that torch's own destroy_process_group releases the store too.
_worlds: weakref.WeakKeyDictionary[ProcessGroup, World] = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def current() -> World | None:
    """Returns the state of the default group, whoever made it."""
    group = dist.group.WORLD
    if group is None:
        return None
    if found := _worlds.get(group):
        return found
    with _lock:
        if group not in _worlds:
            chosen = environment.startup_timeout()
            timeout = chosen or features.timeout_of(group) or features.default_timeout("gloo")
            connection = Connection(registry.store_of(group), group.size(), timeout)
            World(group.rank(), group.size(), connection, timeout, chosen is not None).attach(group)
        return _worlds[group]
