"""What the survivors tell new processes before a recovery: which calls to make."""

import json
from collections import defaultdict
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import Store

from rankgroups._calls import pipeline
from rankgroups._calls.background import NoAnswer, by_deadline
from rankgroups._calls.store import calls as store_calls
from rankgroups._calls.world import World
from rankgroups._core import Clock
from rankgroups._groups import records
from rankgroups._groups.records import Call
from rankgroups._groups.suspension import agreement
from rankgroups._torch import registry
from rankgroups.errors import Error, PeerFailed


class Itinerary(NamedTuple):
    """What the survivors expect of this rank."""

    #: By key, its calls that they will make too: the subject of each.
    calls: dict[str, str]
    #: The keys of those for all ranks.
    for_all: set[str]
    #: The names of the groups in those calls that they have destroyed.
    destroyed: set[str]
    #: For each of its rank sets: the ranks, and what ``World.counters_of`` gives on the survivors.
    rank_sets: list[tuple[list[int], list[int]]]
    #: How many calls for all ranks they have made, and what ``World.counts`` gives.
    calls_for_all: int
    counts: list[int]


def store_of(world: World) -> Store:
    return dist.PrefixStore(f"rankgroups/{world.epoch:016x}/recovery", world.connection.store)


def _entries(world: World, new: list[int], calls: list[Call]) -> dict[str, list[Any]]:
    """By reader. Of the survivors that know something, the lowest tells it."""
    entries: dict[str, list[Any]] = defaultdict(list)

    def tell(members: tuple[int, ...], entry: list[Any], readers: list[Any] | None = None) -> None:
        if min(set(members).difference(new)) == world.rank:
            for reader in readers or set(members).intersection(new):
                entries[str(reader)].append(entry)

    kept = {own.spec.name for own in filter(None, map(records.of, registry.all_groups()))}
    for call in calls:
        for spec in call.specs:
            if spec.name not in kept:
                tell(tuple(spec.ranks), ["destroyed", spec.name])
    for call in calls[1:]:
        entry = ["call", call.key, call.fields["subject"], call.members is None]
        if call.members is not None:
            tell(call.members, entry)
        else:
            for spec in call.specs:
                tell(tuple(spec.ranks), entry, ["all"])
    for ranks in world.used_rank_sets:
        if not set(ranks).isdisjoint(new):
            tell(ranks, ["set", ranks, world.counters_of(ranks)])
    counts = world.calls["world"], world.counts()
    tell(tuple(range(world.size)), ["counts", *counts], ["all"])
    return entries


def exchange(world: World, new: list[int], calls: list[Call] | None, clock: Clock) -> Itinerary:
    """All ranks call it. Survivors give the ``calls`` that made their world and groups."""
    store, entries = store_of(world), {} if calls is None else _entries(world, new, calls)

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
        pipeline.run(agreement.roll_call(world, "recovery", None, clock))
        world.suspensions.least_round = world.suspensions.round
        found = [json.loads(line) for line in by_deadline(read, clock).splitlines()]
    except (NoAnswer, dist.DistError) as error:
        if isinstance(error, Error):
            raise
        raise PeerFailed(f"rank {world.rank} lost the store at {world.connection.where}") from error
    told = [entry[1:] for entry in found if entry[0] == "call"]
    return Itinerary(
        {key: subject for key, subject, _ in told},
        {key for key, _, is_for_all in told if is_for_all},
        {entry[1] for entry in found if entry[0] == "destroyed"},
        [(entry[1], entry[2]) for entry in found if entry[0] == "set"],
        *next(entry[1:] for entry in found if entry[0] == "counts"),
    )
