"""Which NCCL groups a recorded job could make lazy or share, and what that would save."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Set
from dataclasses import dataclass

from rankgroups._groups.saved_usage import SavedGroup, SavedNccl, SavedUsage
from rankgroups._layout import selection

TRANSFERS = "they send or receive"
ORDER = "their members did not use them and their duplicates in one order"
ABORTED = "they were aborted, which would end the others too"
RAW = "the program uses their communicators directly"
UNRECORDED = "not every rank has saved its use"


@dataclass(frozen=True)
class Label:
    """All the NCCL groups of one label; in a job without NCCL, its other groups."""

    label: str
    groups: int
    sizes: list[int]
    #: How many of them no member used.
    unused: int
    #: The most that one rank ran on them.
    operations: int
    #: The other labels that have a group just like one of these.
    duplicates: list[str]


@dataclass(frozen=True)
class Count:
    """Of communicators: on the rank that has most, and on all ranks together."""

    most: int
    total: int


@dataclass(frozen=True)
class Setting:
    #: The variables for the next run, and the communicators that it will have.
    variables: dict[str, str]
    communicators: Count


@dataclass(frozen=True)
class Advice:
    ranks: int
    world_size: int
    labels: list[Label]
    communicators: Count
    #: The most bytes that one rank's inits took.
    memory: int
    #: ``None`` if it would save nothing. Sharing comes on top of laziness.
    lazy: Setting | None
    share: Setting | None
    #: By reason, the labels that duplicate a used one but are not to share.
    not_shared: dict[str, list[str]]
    #: Those in the job's settings that no rank's group has.
    absent_labels: list[str]
    #: The settings that the program gives as arguments, which come before the variables.
    arguments: list[str]
    has_nccl: bool


def advise(job: list[SavedUsage]) -> Advice:
    lazy = _unused(job)
    shared, not_shared = _sharing(job)
    now, when_lazy = _count([usage.inits for usage in job]), _predict(job, lazy, None)
    when_shared = _predict(job, lazy, shared)
    variables = {"RANKGROUPS_LAZY": selection.to_text(lazy)} if lazy else {}
    if job[0].share:
        variables["RANKGROUPS_SHARE"] = job[0].share
    with_sharing = variables | {"RANKGROUPS_SHARE": selection.to_text(shared)}
    absent = {label for usage in job for label in usage.named}.difference(*(u.labels for u in job))
    return Advice(
        len(job),
        job[0].world_size,
        _labels(job) or _labels_without_nccl(job),
        now,
        max(usage.memory for usage in job),
        Setting(variables, when_lazy) if when_lazy.total < now.total else None,
        Setting(with_sharing, when_shared) if when_shared.total < when_lazy.total else None,
        not_shared,
        sorted(absent),
        sorted({name for usage in job for name in usage.arguments}),
        any(_each(job)),
    )


def _each(job: list[SavedUsage]) -> Iterator[tuple[int, SavedGroup, SavedNccl]]:
    for usage in job:
        yield from ((usage.rank, group, group.nccl) for group in usage.groups if group.nccl)


def _identity(group: SavedGroup) -> Hashable:
    """Some versions of torch give all the parts of a split one name."""
    return group.name, group.lowest


def _used(job: list[SavedUsage]) -> set[Hashable]:
    return {_identity(group) for _, group, own in _each(job) if own.operations}


def _unused(job: list[SavedUsage]) -> set[str]:
    """Labels where none of their groups was used, and otherwise those of single ones."""
    used = _used(job)
    needed = set().union(*(g.aliases for _, g, _ in _each(job) if _identity(g) in used))
    # A setting would change nothing for groups that torch leaves lazy.
    return {
        group.label if group.label not in needed else selection.numbered(group.label, group.number)
        for _, group, own in _each(job)
        if not own.is_lazy_anyway
    } - needed


def _labels(job: list[SavedUsage]) -> list[Label]:
    used = _used(job)
    groups: dict[str, dict[Hashable, int]] = defaultdict(dict)
    operations: dict[str, dict[int, int]] = defaultdict(lambda: defaultdict(int))
    alike: dict[Hashable, list[str]] = defaultdict(list)
    for rank, group, own in _each(job):
        groups[group.label][_identity(group)] = group.size
        operations[group.label][rank] += own.operations
        alike[rank, own.duplicates].append(group.label)
    others: dict[str, set[str]] = defaultdict(set)
    for together in set(map(tuple, alike.values())):
        for label in together:
            others[label].update(o for o in together if o != label or together.count(o) > 1)
    return [
        Label(
            label,
            len(own),
            sorted(set(own.values())),
            len(own.keys() - used),
            max(operations[label].values()),
            sorted(others[label]),
        )
        for label, own in groups.items()
    ]


def _labels_without_nccl(job: list[SavedUsage]) -> list[Label]:
    groups: dict[str, dict[Hashable, int]] = defaultdict(dict)
    operations: dict[str, Counter[int]] = defaultdict(Counter)
    used = {_identity(group) for usage in job for group in usage.groups if group.operations}
    for usage in job:
        for group in usage.groups:
            groups[group.label][_identity(group)] = group.size
            operations[group.label][usage.rank] += group.operations
    most = {label: max(own.values()) for label, own in operations.items()}
    return [
        Label(label, len(own), sorted(set(own.values())), len(own.keys() - used), most[label], [])
        for label, own in groups.items()
    ]


def _sharing(job: list[SavedUsage]) -> tuple[set[str], dict[str, list[str]]]:
    """The labels that may share, and why the others that have a used duplicate may not."""
    used = _used(job)
    views: dict[Hashable, set[tuple[str, str | None]]] = defaultdict(set)
    alike: dict[Hashable, list[SavedGroup]] = defaultdict(list)
    for rank, group, own in _each(job):
        views[_identity(group)].add((own.duplicates, own.order))
        if _identity(group) in used:
            alike[rank, own.duplicates].append(group)
    sets = [together for together in alike.values() if len(together) > 1]
    candidates = {group.label for together in sets for group in together}
    if len(job) < job[0].world_size:
        return set(), {UNRECORDED: sorted(candidates)} if candidates else {}

    def disagree(group: SavedGroup) -> bool:
        (_, order), *more = views[_identity(group)]
        return bool(more) or order is None

    # Only a send's two ends see it, so their counts cannot show one order for all members.
    transfers = candidates & {group.label for _, group, own in _each(job) if own.transfers}
    disordered = {g.label for together in sets for g in together if disagree(g)} - transfers
    aborted = candidates & {group.label for _, group, own in _each(job) if own.was_aborted}
    raw = candidates & {group.label for _, group, own in _each(job) if own.raw_uses}
    allowed, shared = candidates - transfers - disordered - aborted - raw, set()
    for together in sets:
        if len(labels := [group.label for group in together if group.label in allowed]) > 1:
            shared.update(labels)
    reasons = {TRANSFERS: transfers, ORDER: disordered, ABORTED: aborted, RAW: raw}
    return shared, {reason: sorted(labels) for reason, labels in reasons.items() if labels}


def _predict(job: list[SavedUsage], lazy: Set[str], shared: Set[str] | None) -> Count:
    """Without ``shared``, groups share as they did."""
    counts = []
    for usage in job:
        inits: dict[Hashable, int] = {}
        # For each set of duplicates, the communicator that it shares and when that ends.
        latest: dict[str, tuple[int, float]] = {}
        for _, group, own in _each([usage]):
            if not lazy.isdisjoint(group.aliases):
                continue
            key: Hashable = own.communicator
            if shared is not None:
                key = len(inits)
            if shared and group.label in shared:
                earlier, end = latest.get(own.duplicates, (0, 0))
                key = number = earlier if own.opened < end else len(inits)
                latest[own.duplicates] = number, max(end, own.closed or math.inf)
            inits[key] = max(inits.get(key, 0), own.inits if own.is_lazy_anyway else 1)
        counts.append(sum(inits.values()))
    return _count(counts)


def _count(by_rank: list[int]) -> Count:
    return Count(max(by_rank), sum(by_rank))
