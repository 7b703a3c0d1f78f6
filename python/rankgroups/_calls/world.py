"""What rankgroups remembers for as long as torch's default group lives."""

import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from rankgroups import _core
from rankgroups._calls.store.calls import peek
from rankgroups._calls.store.connection import Connection
from rankgroups._groups.suspension.state import Suspensions
from rankgroups._layout import environment, selection
from rankgroups._torch import features, registry
from rankgroups.errors import LayoutError

if TYPE_CHECKING:
    from rankgroups._calls.sharing import Duplicates
    from rankgroups._groups.records import Call
    from rankgroups._groups.usage_log import UsageLog
    from rankgroups._recovery.joining import Joining

WORLD_NAME = "0"


class World:
    def __init__(
        self,
        rank: int,
        size: int,
        connection: Connection,
        startup_timeout: timedelta,
        has_own_startup_timeout: bool,
        is_between_jobs: bool = False,
    ) -> None:
        self.rank, self.size, self.host = rank, size, environment.host()
        self.connection, self.session = connection, connection.session
        self.status_command = connection.status_command(self.host)
        #: For calls that set none; and whether the user chose it, rather than a timeout for
        #: collectives or none at all.
        self.startup_timeout = startup_timeout
        self.has_own_startup_timeout = has_own_startup_timeout
        #: Such a group never becomes the default one. Its members' environments need not agree.
        self.is_between_jobs = is_between_jobs
        self.job = None if is_between_jobs else environment.job_id()
        #: What later calls take over from the one that made the world.
        self.connect, self.share_device = "auto", True
        self.lazy = selection.NONE if is_between_jobs else environment.lazy()
        self.share = selection.NONE if is_between_jobs else environment.share()
        #: Known only if rankgroups made the world for one device.
        self.device: torch.device | None = None
        self.init_method: str | None = None
        #: That of the call that made the world, if rankgroups did.
        self.epoch: int | None = None
        #: Whether a routed call made it, which shows that every rank is routed.
        self.is_routed = False
        #: Why routed calls are left to torch, if the ranks found that out on making the world.
        self.native_unavailable: str | None = None
        self.occurrences = _core.Occurrences()
        #: How many calls of each series have used up their names.
        self.calls: dict[str | None, int] = {}
        #: How many routed calls this rank has made, as a member or not: to an ordinary
        #: ``new_group``, and for NCCL groups that torch would have split from the world.
        self.ordinary_calls = self.world_splits = 0
        #: By their members, ascending, how many groups torch has split off.
        self.splits: dict[tuple[int, ...], int] = {}
        #: Those that calls have given, whether this rank was a member or not.
        self.labels: set[str] = set()
        self.duplicates: weakref.WeakValueDictionary[Hashable, Duplicates]
        self.duplicates = weakref.WeakValueDictionary()
        self.usage_log: UsageLog | None = None
        self.used_rank_sets: set[tuple[int, ...]] = set()
        #: By key, the later calls that all ranks have made, until their groups are destroyed.
        self.calls_for_all: dict[str, Call] = {}

        self.pid, self.suspensions = os.getpid(), Suspensions()
        #: In a new process: its state while survivors wait for it; and afterwards the survivors'
        #: ``counts``, with the ranks that joined with it.
        self.joining: Joining | None = None
        self.counts_to_reach: tuple[list[int], frozenset[int]] | None = None

        #: The members of the calls under way that use up their names only if they commit.
        self.undecided: set[Hashable] = set()
        self._group: Callable[[], ProcessGroup | None] = type(None)
        self._is_substitute = False
        self._parting: weakref.finalize[..., ProcessGroup] | None = None
        self._locks: dict[Hashable, threading.RLock] = {}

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

    def lock_for(self, members: Hashable) -> "threading.RLock":
        """What threads hold in turn to make calls with the same members. A signal handler may make
        one on the thread that holds it.
        """
        return self._locks.setdefault(members, threading.RLock())

    def groups_before(self, group: _core.PlannedGroup) -> int:
        """How many of the same ranks precede it, whether splits are torch's or built afresh."""
        splits = self.splits and self.splits.get(tuple(sorted(group.ranks)))
        return group.occurrence + (splits or 0)

    def use_up(self, plan: _core.Plan, series: str | None, number: int) -> None:
        self.occurrences.commit(plan)
        self.calls[series] = number + 1

    def _next_group(self, ranks: tuple[int, ...]) -> _core.Plan:
        layout = _core.Layout([], [(None, ranks, False)])
        return _core.Plan(layout, self.rank, True, self.occurrences)

    def counters_of(self, ranks: tuple[int, ...]) -> list[int]:
        """All that the names of later groups over these ascending ranks go by."""
        return [self._next_group(ranks).groups()[0].occurrence, self.splits.get(ranks, 0)]

    def set_counters(self, ranks: tuple[int, ...], counters: list[int]) -> None:
        self.used_rank_sets.add(ranks)
        occurrence, self.splits[ranks] = counters
        self.skip_to(ranks, occurrence)

    def skip_to(self, ranks: tuple[int, ...], occurrence: int) -> None:
        """Uses up the names before that one."""
        while (plan := self._next_group(ranks)).groups()[0].occurrence < occurrence:
            self.occurrences.commit(plan)

    def counts(self) -> tuple[int, int, int]:
        """The ways to count this rank's calls so far, as the check-in's ``COUNTS`` lists them."""
        return dist.get_pg_count(), self.ordinary_calls, self.world_splits

    def catch_up(self) -> None:
        """Once a new process's start-up is over, counts the calls that only the survivors made."""
        if self.counts_to_reach is not None:
            counts = map(max, self.counts(), self.counts_to_reach[0])
            torchs, self.ordinary_calls, self.world_splits = counts
            registry.set_group_count(torchs)
            self.counts_to_reach = None

    def forget_series(self, series: str) -> None:
        """Drops what is kept for a series in which no further call will be made."""
        self.calls.pop(series, None)
        self._locks.pop(series, None)

    def begin_epoch(self, epoch: int) -> None:
        """For a world that has been made again. Its calls have new keys, and count afresh."""
        self.epoch, self.suspensions.has_resumed = epoch, True
        self.calls = {"world": self.calls["world"]}
        if self.usage_log is not None:
            self.usage_log.epoch = epoch

    def attach(self, group: ProcessGroup) -> None:
        self._group, _worlds[group] = weakref.ref(group), self
        self._is_substitute = registry.first_default() not in (group, None)

    def skip_parting(self) -> None:
        """A stranded thread may hold the store's connection, and the exit must not wait for it."""
        if self._parting is not None:
            self._parting.detach()

    def arrange_parting_again(self) -> None:
        """In the default group's new store."""
        if self._parting is not None:
            self.skip_parting()
            self.arrange_parting()

    def arrange_parting(self) -> None:
        """For when the default group goes, or else for the exit."""
        group = self.group()
        place = registry.store_of(group), group.rank(), group.size(), os.getpid()
        self._parting = weakref.finalize(group, _part, *place)


# Keyed weakly, so that torch's own destroy_process_group releases the store too.
_worlds: weakref.WeakKeyDictionary[ProcessGroup, World] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def known() -> World | None:
    """The state of the default group, if it has any yet."""
    return None if dist.group.WORLD is None else _worlds.get(dist.group.WORLD)


def current() -> World | None:
    """The state of the default group, whoever made it."""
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
        limit = time.monotonic() + _core.seconds("keep_store")
        while len(peek(store, key) or b"") < world_size - 1 and time.monotonic() < limit:
            time.sleep(_core.seconds("shortest_poll"))
