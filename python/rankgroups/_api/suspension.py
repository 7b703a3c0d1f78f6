"""``suspend``, ``resume`` and ``abort``."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from rankgroups._api import chosen
from rankgroups._build.loader import host
from rankgroups._calls import aborts
from rankgroups._calls import world as worlds
from rankgroups._calls.world import World
from rankgroups._core import Clock
from rankgroups._groups import ending, parts, records, resuming, suspending  # noqa: F401
from rankgroups._layout import environment, values

# A start-up imports neither `links` nor `resuming`, and a first resume should not wait for them.
from rankgroups._recovery import links, startup  # noqa: F401
from rankgroups._torch import registry
from rankgroups.errors import LayoutError


@dataclass(frozen=True)
class Freed:
    """What a ``suspend`` has freed. The last three are measured on the whole process or GPU."""

    #: The names of the groups that it suspended.
    groups: tuple[str, ...]
    #: NCCL's.
    communicators: int
    #: Bytes of device memory, where they could be read.
    memory: int | None
    descriptors: int
    threads: int


def suspend(groups: chosen.Chosen = None, *, close: bool = True) -> Freed:
    """Finishes the groups' pending work, and frees their communicators, sockets and threads.

    All their members call it. The handles stay, and raise if they are used before ``resume``.

    Args:
        groups: Process groups, ``CommGroup``s or labels. By default the world and all its groups.
        close: ``False`` for NCCL's own lighter suspend, which frees only device memory.
    """
    return _suspend(groups, close, None)


def _resolve(groups: chosen.Chosen, call: str) -> tuple[World, list[ProcessGroup]]:
    world, found = chosen.resolve(groups, call)
    if world.pid != os.getpid():
        raise LayoutError(f"a forked child cannot {call} its parent's groups; call it in the rank")
    return world, found


def _suspend(groups: chosen.Chosen, close: bool, limit: timedelta | None) -> Freed:
    world, found = _resolve(groups, "suspend")
    clock = Clock((limit or world.startup_timeout).total_seconds())
    with parts.one_at_a_time:
        startup.join(world, "called suspend")
        comms = {comm for comm in map(records.comm_of, found) if comm and comm.takes_memory}
        gpus = [device for comm in comms if (device := comm.native.device)]
        free, before = _free_memory(gpus), _footprint()
        done = suspending.suspend(world, found, bool(close), clock)
        now_free = _free_memory(gpus)
        descriptors, threads = (len(a - b) for a, b in zip(before, _footprint(), strict=True))
    return Freed(
        tuple(group.group_name for group in done),
        sum(not comm.takes_memory for comm in comms),
        None if free is None or now_free is None else max(now_free - free, 0),
        descriptors,
        threads,
    )


def _free_memory(gpus: list[torch.device]) -> int | None:
    return host.free_memory(gpus[0]) if gpus else None


def _footprint() -> list[set[str]]:
    return [set(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]


def resume(
    groups: chosen.Chosen = None, *, startup_timeout: values.Seconds | None = None
) -> list[int]:
    """Builds suspended groups' communicators again, and returns the ranks that are new processes.

    All their members call it. After a failure they are still suspended, and it may be called again.

    Args:
        groups: As for ``suspend``. A new process can join if they include the world.
        startup_timeout: One deadline for the whole call; by default the world's.
    """
    limit = values.duration(startup_timeout, "startup_timeout")
    return startup.take_new_ranks(_resume(groups, limit))


def _resume(groups: chosen.Chosen, limit: timedelta | None) -> World:
    world, found = _resolve(groups, "resume")
    limit = limit or environment.startup_timeout() or world.startup_timeout
    startup.resume(world, found, Clock(limit.total_seconds()))
    return world


def abort(groups: chosen.Chosen = None) -> None:
    """Ends the groups' operations with an error, here and on their peers, and leaves the groups
    suspended. With the world among them it also ends every call that waits for other ranks. It
    needs no peer, any thread may call it, and it raises only if something stays blocked.

    Args:
        groups: As for ``suspend``. Those that share a communicator with them are aborted too.
    """
    world = worlds.current()
    # A forked child inherits signal handlers, but none of the communicators.
    if world is not None and world.pid != os.getpid():
        return
    # Counted first, so that a call which is just finishing finds out that it has been missed.
    if groups is None:
        aborts.count(takes_world=True)
    found = chosen.named(world, groups, "abort")
    if groups is not None:
        aborts.count(takes_world=dist.group.WORLD in found)
    ending.abort(world, [group for group in registry.all_groups() if group in found])


@contextlib.contextmanager
def suspended(
    groups: chosen.Chosen = None,
    *,
    close: bool = True,
    startup_timeout: values.Seconds | None = None,
) -> Iterator[Freed]:
    """``suspend`` and then ``resume``. Only an exit or Ctrl-C leaves the groups suspended, and
    those that already were stay so.
    """
    limit = values.duration(startup_timeout, "startup_timeout")
    world, found = _resolve(groups, "suspend")
    startup.join(world, "called suspend")
    held = {g for g in found if records.is_ours(g) and host.state(g) in ("paused", "released")}
    freed, is_leaving = _suspend(None if groups is None else found, close, limit), False
    try:
        yield freed
    except BaseException as error:
        is_leaving = not isinstance(error, Exception)
        raise
    finally:
        if not is_leaving and world.exists:
            left = chosen.resolve(None, "resume")[1] if groups is None else registry.jobs_groups()
            wanted = set(left if groups is None else found) - held
            _resume([group for group in left if group in wanted], limit)
