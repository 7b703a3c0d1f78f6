"""What survivors and new processes tell each other in a recovery, outside the calls themselves."""

import contextlib
import json
import threading
from collections import defaultdict
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import Store

from rankgroups import _core
from rankgroups._core import Clock
from rankgroups._runtime.background import NoAnswer, by_deadline
from rankgroups._runtime.records import Call
from rankgroups._runtime.store import calls as store_calls
from rankgroups._runtime.suspension import release
from rankgroups._runtime.world import World
from rankgroups.errors import Error, PeerFailed, PlanMismatch, StartupTimeout

_CLASSES = {kind.__name__: kind for kind in (PlanMismatch, StartupTimeout)}
# Survivors together look for a failure about this often a second.
_LOOKS = 4000


class Itinerary(NamedTuple):
    """What the survivors expect of this rank."""

    #: The subjects of its calls that they will make too, by key; and the keys of those for all.
    calls: dict[str, str]
    for_all: set[str]
    #: For each of its rank sets: the ranks, and what ``World.counters_of`` gives on the survivors.
    rank_sets: list[tuple[list[int], list[int]]]
    #: How many calls for all ranks they have made, and how many groups torch would have counted.
    calls_for_all: int
    groups_counted: int


def _store(world: World) -> Store:
    return dist.PrefixStore(f"rankgroups/{world.epoch:016x}/recovery", world.connection.store)


def _entries(world: World, new: list[int], calls: list[Call]) -> dict[str, list[Any]]:
    """By reader. Of the survivors that know something, the lowest tells it."""
    entries: dict[str, list[Any]] = defaultdict(list)

    def tell(members: tuple[int, ...], entry: list[Any], readers: list[Any] | None = None) -> None:
        if min(set(members).difference(new)) == world.rank:
            for reader in readers or set(members).intersection(new):
                entries[str(reader)].append(entry)

    for call in calls:
        entry = ["call", call.key, call.fields["subject"], call.members is None]
        if call.members is not None:
            tell(call.members, entry)
        else:
            for spec in call.specs:
                tell(tuple(spec.ranks), entry, ["all"])
    for ranks in world.used_rank_sets:
        if not set(ranks).isdisjoint(new):
            tell(ranks, ["set", ranks, world.counters_of(ranks)])
    tell(
        tuple(range(world.size)), ["counts", world.calls["world"], world.groups_counted()], ["all"]
    )
    return entries


def exchange(world: World, new: list[int], calls: list[Call] | None, clock: Clock) -> Itinerary:
    """All ranks call it. Survivors give the ``calls`` that made their groups."""
    store, entries = _store(world), {} if calls is None else _entries(world, new, calls)

    def write() -> None:
        for reader, own in entries.items():
            lines = dict.fromkeys(f"{json.dumps(entry)}\n" for entry in own)
            store.append(reader, "".join(lines))  # type: ignore[attr-defined]

    def read() -> bytes:
        own = b""
        if calls is None:
            own = store_calls.peek(store, str(world.rank)) or b""
            store.delete_key(str(world.rank))
        return own + (store_calls.peek(store, "all") or b"")

    try:
        by_deadline(write, clock)
        release.call_the_roll(world, "recovery", None, clock)
        found = [json.loads(line) for line in by_deadline(read, clock).splitlines()]
    except (NoAnswer, dist.DistError) as error:
        if isinstance(error, Error):
            raise
        raise PeerFailed(f"rank {world.rank} lost the store at {world.connection.where}") from error
    told = [entry[1:] for entry in found if entry[0] == "call"]
    return Itinerary(
        {key: subject for key, subject, _ in told},
        {key for key, _, is_for_all in told if is_for_all},
        [(entry[1], entry[2]) for entry in found if entry[0] == "set"],
        *next(entry[1:] for entry in found if entry[0] == "counts"),
    )


class Alarm:
    """Tells all ranks of a recovery's first failure, whichever call each of them is in. An error
    that leaves its ``with`` becomes that first one.
    """

    def __init__(self, world: World) -> None:
        self._store, self._rank = _store(world), world.rank
        self._interval = max(_core.seconds("poll_interval") / 4, world.size / _LOOKS)
        self._heard: bytes | None = None
        self._stopped = threading.Event()

    def __enter__(self) -> "Alarm":
        self.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.stop()
        if error is not None and self.sound(error) and isinstance(error, Exception):
            self.check()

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

    def sound(self, error: BaseException) -> bool:
        """Returns whether another rank was first."""
        text = str(error)
        if not isinstance(error, Error):
            text = f"rank {self._rank} failed in a recovery: {error!r}"
        missing = [getattr(error, name, None) for name in ("missing_ranks", "missing_hosts")]
        own = json.dumps([self._rank, type(error).__name__, text, *missing])
        store = self._store
        with contextlib.suppress(NoAnswer, dist.DistError):
            self._heard = by_deadline(
                lambda: store_calls.another_connection(store).compare_set("failure", "", own),
                Clock(_core.seconds("grace")),
            )
        return self._heard is not None and json.loads(self._heard)[0] != self._rank

    def check(self) -> None:
        if self._heard is None:
            return
        _, name, text, ranks, hosts = json.loads(self._heard)
        error = _CLASSES.get(name, PeerFailed)(text)
        if isinstance(error, StartupTimeout):
            error.missing_ranks, error.missing_hosts = ranks, hosts
        raise error from None
