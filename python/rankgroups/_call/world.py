"""What rankgroups remembers for as long as torch's default group lives."""

import contextlib
import os
import time
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from rankgroups import _core
from rankgroups._checkin.attempt import Leases, new_epoch
from rankgroups._store.calls import peek
from rankgroups._store.connection import Meeting
from rankgroups._torch import registry

_LINGER_SECONDS = 3.0


@dataclass
class World:
    meeting: Meeting
    #: The deadline of calls that set none.
    startup_timeout: timedelta
    #: Known only if rankgroups made the world.
    device: torch.device | None = None
    #: What `new_group` takes over from the call that made the world.
    connect: str = "auto"
    share_device: bool = True
    occurrences: _core.Occurrences = field(default_factory=_core.Occurrences)
    #: How many world-wide calls have committed.
    calls: int = 0
    #: Runs `_part` when the default group goes, or at exit.
    parting: "weakref.finalize[..., ProcessGroup] | None" = None
    #: That of the call that made the world, if rankgroups did.
    epoch: int | None = None
    _holder: int = field(default_factory=new_epoch)
    _leases: dict[int, weakref.WeakSet[ProcessGroup]] = field(default_factory=dict)

    def key(self, name: str) -> str:
        """Where a later call meets, apart from the same call of any other world on the store."""
        return name if self.epoch is None else f"{self.epoch:016x}/{name}"

    def lease(self, epoch: int, groups: Iterable[ProcessGroup]) -> None:
        """Notes that peers may read this rank's address for as long as these groups live."""
        self._leases[epoch] = weakref.WeakSet(groups)

    def review_leases(self) -> Leases:
        """Reports each expired lease once."""
        known = list(self._leases.items())
        expired = [epoch for epoch, groups in known if not any(map(registry.is_registered, groups))]
        for epoch in expired:
            self._leases.pop(epoch, None)
        return self._holder, list(self._leases), expired


# Keyed weakly, so that torch's own destroy_process_group releases the store too.
_worlds: weakref.WeakKeyDictionary[ProcessGroup, World] = weakref.WeakKeyDictionary()


def current() -> World | None:
    """The state of the default group, whoever made it."""
    group = dist.group.WORLD
    if group is None:
        return None
    if group not in _worlds:
        meeting = Meeting(registry.default_store(), group.rank(), group.size())
        timeout = registry.timeout_of(group) or registry.default_timeout("gloo")
        _worlds[group] = World(meeting, timeout)
    return _worlds[group]


Identity = weakref.ref[ProcessGroup]


def identity() -> Identity:
    """Tells later whether the default group is still this one, without keeping it alive."""
    assert dist.group.WORLD is not None
    return weakref.ref(dist.group.WORLD)


def remember(world: World, epoch: int, reads_store_later: bool) -> None:
    """Attaches ``world`` to the default group that has just been made."""
    group = dist.group.WORLD
    assert group is not None
    world.epoch = epoch
    _worlds[group] = world
    if reads_store_later and world.meeting.rank_0_serves:
        world.parting = weakref.finalize(
            group, _part, registry.default_store(), group.rank(), group.size(), os.getpid()
        )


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
