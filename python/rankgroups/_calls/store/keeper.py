"""Keeps rank 0's store up a little longer, for peers with on-demand groups to finish."""

import contextlib
import os
import time
import weakref

import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from rankgroups import _core
from rankgroups._calls.store.calls import peek
from rankgroups._torch import registry

_KEY = "rankgroups/left"


class StoreKeeper:
    def __init__(self) -> None:
        self._at_end: weakref.finalize[..., ProcessGroup] | None = None

    @property
    def is_wanted(self) -> bool:
        return self._at_end is not None

    def arrange(self, world: ProcessGroup) -> None:
        """Has it act in the default group's present store when that goes, or else at exit."""
        self.cancel()
        place = registry.store_of(world), world.rank(), world.size(), os.getpid()
        self._at_end = weakref.finalize(world, _leave, *place)

    def cancel(self) -> None:
        if self._at_end is not None:
            self._at_end.detach()


def _leave(store: Store, rank: int, world_size: int, pid: int) -> None:
    if os.getpid() != pid:
        return
    with contextlib.suppress(dist.DistError):
        if rank != 0:
            # Unlike `add`, this waits for no answer.
            store.append(_KEY, ".")  # type: ignore[attr-defined]
            return
        limit = time.monotonic() + _core.seconds("keep_store")
        while len(peek(store, _KEY) or b"") < world_size - 1 and time.monotonic() < limit:
            time.sleep(_core.seconds("shortest_poll"))
