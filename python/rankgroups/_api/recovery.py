"""``watch`` and ``confirm``."""

import os
from datetime import timedelta
from types import TracebackType

import torch.distributed as dist
from torch.distributed import ProcessGroup

from rankgroups import _core
from rankgroups._api import chosen
from rankgroups._calls import world as worlds
from rankgroups._calls.requests import Members
from rankgroups._calls.world import World
from rankgroups._core import Clock
from rankgroups._groups import records
from rankgroups._layout import values
from rankgroups._recovery import confirming, links, startup
from rankgroups._torch import registry
from rankgroups.errors import LayoutError, PeerFailed


class Watch:
    """A running watch. As a context manager it stops on leaving the block."""

    def __init__(self) -> None:
        self._parts: list[tuple[links.Links, links.Watcher]] = []

    @property
    def failure(self) -> PeerFailed | None:
        """The latest failure for which it has aborted its groups."""
        return next((own.failure for _, own in self._parts if own.failure), None)

    def stop(self) -> None:
        """From now on this rank aborts nothing, and is not taken for dead."""
        self.__exit__(None, None, None)

    def __enter__(self) -> "Watch":
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        for own, watcher in self._parts:
            own.unwatch(watcher, error and watcher.in_flight())


def silence(given: values.Seconds, name: str) -> timedelta:
    least = _core.seconds("shortest_watch")
    timeout = values.duration(given, name)
    if timeout is None or timeout.total_seconds() < least:
        raise LayoutError(f"{name} is {given!r}; pass at least {least:g} seconds")
    return timeout


def watch(groups: chosen.Chosen = None, *, timeout: values.Seconds = 60) -> Watch:
    """Aborts the groups on every survivor as soon as a member dies. All members call it.

    Args:
        groups: As for ``suspend``, or groups from ``connect_group``.
        timeout: For how long a member's process or host may be silent before it counts as dead.
    """
    limit, handle = silence(timeout, "timeout"), Watch()
    try:
        for world, members, own in _parts(groups, "watch"):
            among = links.among(world, members)
            watcher = links.Watcher(None if groups is None else own, limit)
            among.watchers.append(watcher)
            handle._parts.append((among, watcher))  # noqa: SLF001
            # A new process's watch begins with its resume, as the survivors' carries on.
            if not startup.is_joining(world):
                among.watch(Clock(world.startup_timeout.total_seconds()))
    except BaseException:
        handle.stop()
        raise
    return handle


def confirm(groups: chosen.Chosen = None, *, timeout: values.Seconds | None = None) -> None:
    """Returns only if every operation that any member has waited for on these groups has finished
    without error. Otherwise it raises ``PeerFailed``. All members call it.

    Args:
        groups: As for ``watch``.
        timeout: How long to wait for the GPU and the members; by default the start-up timeout.
    """
    limit = values.duration(timeout, "timeout")
    for world, members, own in _parts(groups, "confirm"):
        startup.join(world, "called confirm")
        clock = Clock((limit or world.startup_timeout).total_seconds())
        confirming.confirm(links.among(world, members), own, clock)


def _parts(groups: chosen.Chosen, call: str) -> list[tuple[World, Members, list[ProcessGroup]]]:
    """Splits the groups by their members, in an order that all ranks share."""
    parts: dict[tuple[World, Members], list[ProcessGroup]] = {}
    if groups is None:
        world, found = chosen.resolve(None, call)
        parts[world, None] = found
    else:
        wanted = chosen.named(worlds.current(), groups, call)
        for group in wanted:
            own = records.world_of(group)
            if own is None or not registry.is_registered(group):
                raise LayoutError(
                    f"the group {group.group_desc!r} has been destroyed; leave it out"
                )
            if registry.is_between_jobs(group) and not (own.is_between_jobs and own.epoch):
                raise LayoutError(f"{call} cannot take {group.group_name!r}; pass it check_in=True")
            is_whole = own.is_between_jobs or dist.group.WORLD in wanted
            members = None if is_whole else tuple(sorted(registry.ranks_of(group)))
            parts.setdefault((own, members), []).append(group)
    if any(each.pid != os.getpid() for each, _ in parts):
        raise LayoutError(f"a forked child cannot {call} its parent's groups; call it in the rank")
    ordered = sorted(parts, key=lambda part: (part[0].name, part[1] or ()))
    return [(*part, parts[part]) for part in ordered]
