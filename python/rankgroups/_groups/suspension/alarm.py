"""Tells all ranks of a recovery's first failure, whichever call each of them is in."""

import contextlib
import json
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist
from torch.distributed import Store

from rankgroups import _core
from rankgroups._calls.background import NoAnswer, by_deadline
from rankgroups._calls.store import calls as store_calls
from rankgroups._calls.world import World
from rankgroups._core import Clock
from rankgroups._groups.suspension.itinerary import store_of
from rankgroups.errors import Error, PeerFailed, PlanMismatch, StartupTimeout

_Answer = TypeVar("_Answer")

_CLASSES = {kind.__name__: kind for kind in (PlanMismatch, StartupTimeout)}
# All ranks together look for a failure at most this often a second.
_LOOKS = 4000


class Alarm:
    """An error that leaves its ``with`` is told to all, and gives way to any that came first."""

    def __init__(self, world: World) -> None:
        self._store, self._rank, self._size = store_of(world), world.rank, world.size
        self._interval = max(_core.seconds("poll_interval") / 4, world.size / _LOOKS)
        self._heard: bytes | None = None
        self._stopped = threading.Event()

    def __enter__(self) -> "Alarm":
        self.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.stop()
        if error is None:
            return
        self.sound(error)
        if isinstance(error, Exception) and (first := self._first_failure()):
            if isinstance(first, StartupTimeout):
                self._name_the_silent(first)
            elif self._heard and json.loads(self._heard)[0] == self._rank:
                return
            raise first from None

    def _name_the_silent(self, error: StartupTimeout) -> None:
        """A rank that a call missed may have been waiting in an earlier one. If so it answers."""
        time.sleep(self._interval + 2 * _core.seconds("grace"))
        listed = self._ask(lambda store: store_calls.peek(store, "answered"))
        silent = set(range(self._size)).difference(map(int, (listed or b"").split()))
        if listed and silent and sorted(silent) != error.missing_ranks:
            by_host = {host: sorted(silent & {*own}) for host, own in error.missing_hosts.items()}
            error.missing_ranks = sorted(silent)
            error.missing_hosts = {host: own for host, own in by_host.items() if own}
            who = _core.rank_phrase(error.missing_ranks)
            error.args = (f"resume waited in vain for {who}.\n  {error}",)

    def answer(self, store: Store) -> None:
        store.append("answered", f"{self._rank} ")  # type: ignore[attr-defined]

    def _ask(self, question: Callable[[Store], _Answer]) -> _Answer | None:
        """A failed call may have left a thread blocked in the usual connection."""
        with contextlib.suppress(NoAnswer, dist.DistError):
            return by_deadline(
                lambda: question(store_calls.another_connection(self._store)),
                Clock(_core.seconds("grace")),
            )
        return None

    def start(self) -> None:
        threading.Thread(target=self._listen, name="rankgroups-alarm", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def look_around(self) -> None:
        """Runs on the listening thread."""

    def _listen(self) -> None:
        with contextlib.suppress(dist.DistError):
            store = None
            while not self._stopped.wait(self._interval) and self._heard is None:
                self.look_around()
                store = store or store_calls.another_connection(self._store)
                self._heard = self._heard or store_calls.peek(store, "failure")

    def sound(self, error: BaseException) -> None:
        text = str(error)
        if not isinstance(error, Error):
            text = f"rank {self._rank} failed in a recovery: {error!r}"
        missing = [getattr(error, name, None) for name in ("missing_ranks", "missing_hosts")]
        own = json.dumps([self._rank, type(error).__name__, text, *missing])

        def tell(store: Store) -> bytes:
            self.answer(store)
            return store.compare_set("failure", "", own)

        self._heard = self._ask(tell) or self._heard

    def _first_failure(self) -> Error | None:
        if self._heard is None:
            return None
        _, name, text, ranks, hosts = json.loads(self._heard)
        error = _CLASSES.get(name, PeerFailed)(text)
        if isinstance(error, StartupTimeout):
            error.missing_ranks, error.missing_hosts = ranks, hosts
        return error

    def check(self) -> None:
        if error := self._first_failure():
            raise error
