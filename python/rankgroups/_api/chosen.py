"""The ``groups`` argument of the calls that act on groups which exist."""

from collections.abc import Iterable
from typing import cast

import torch.distributed as dist
from torch.distributed import ProcessGroup

from rankgroups._api.comm_group import CommGroup, built_handles
from rankgroups._api.usage import label_of
from rankgroups._calls import world as worlds
from rankgroups._groups import records
from rankgroups._groups.saved_usage import listing
from rankgroups._layout import selection, values
from rankgroups._torch import registry
from rankgroups.errors import LayoutError

Chosen = Iterable[ProcessGroup | CommGroup | str] | None


def resolve(groups: Chosen, call: str) -> tuple[worlds.World, list[ProcessGroup]]:
    """Returns the world, and the groups in the order made. ``None`` stands for all of them."""
    if (world := worlds.current()) is None:
        raise LayoutError(
            f"there is no default process group; call init_dist or init_process_group before {call}"
        )
    own, wanted = registry.jobs_groups(), named(world, groups, call)
    listed = set(registry.all_groups())
    outside = {g for g in wanted if g not in listed or registry.reaches_another_job(g)}
    for group in () if groups is None else outside:
        is_described = group.group_desc not in ("", "undefined")
        title = f"the group {group.group_desc!r}" if is_described else "one of the groups"
        kind = (
            "is between jobs" if group in listed else "has been destroyed, or is unknown to torch"
        )
        raise LayoutError(f"{title} {kind}; leave it out of {call}")
    wanted -= outside
    return world, [group for group in own if group in wanted]


def named(world: worlds.World | None, groups: Chosen, call: str) -> set[ProcessGroup]:
    own = registry.jobs_groups()
    if groups is None:
        return set(own)
    if not values.is_collection(groups):
        raise LayoutError(f'groups is {groups!r}; pass a list of groups or labels, such as ["tp"]')
    labels = {
        group: record.spec.aliases if (record := records.find(group)) else (label_of(group),)
        for group in own
    }
    wanted: set[ProcessGroup] = set()
    for item in cast(Iterable[object], groups):
        if isinstance(item, str):
            known = {first for first, *_ in labels.values()} | (world.labels if world else set())
            _require_known(item, known, call)
            wanted.update(group for group in own if {item, f"{item}:cpu"} & {*labels[group]})
        elif isinstance(item, CommGroup):
            wanted.update(built_handles(item))
        elif isinstance(item, ProcessGroup):
            _require_no_wrapper(item, call)
            wanted.add(item)
        elif item is not dist.GroupMember.NON_GROUP_MEMBER:
            raise LayoutError(f"groups holds {item!r}; pass process groups or their labels")
    return wanted


def _require_no_wrapper(group: ProcessGroup, call: str) -> None:
    if type(group) is not ProcessGroup and group not in registry.all_groups():
        raise LayoutError(
            f"{call} got a {type(group).__name__}, which is a subclass of ProcessGroup that torch "
            "does not list; pass the group that it wraps"
        )


def _require_known(label: str, known: set[str], call: str) -> None:
    """A rank need not be a member of a group, if it has heard of it."""
    if not selection.is_known(label, known):
        raise LayoutError(
            f"{call} names {label!r}; the labels that this rank knows are {listing(known)}"
        )
