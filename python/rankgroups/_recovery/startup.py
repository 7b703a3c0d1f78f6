"""Every call for new groups passes through here, in case this process replaces a dead rank.

Such a process learns from its first call which groups the survivors have. Its further calls wait
for nobody: each returns a released group. When its start-up is over it resumes those groups, as
the survivors are waiting to do.
"""

import contextlib
import json
import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

from torch.distributed import ProcessGroup

from rankgroups import _core
from rankgroups._build.loader import host
from rankgroups._calls import arguments, building, planning
from rankgroups._calls import world as worlds
from rankgroups._calls.engines import native, nccl
from rankgroups._calls.engines.base import Built
from rankgroups._calls.planning import Planned, Request
from rankgroups._calls.requests import NewWorld, Rebuild
from rankgroups._calls.result import Result
from rankgroups._calls.spec import GroupSpec
from rankgroups._calls.world import World
from rankgroups._core import Clock
from rankgroups._groups import making, parts
from rankgroups._groups.records import Recipe, Record
from rankgroups._torch import features, meshes, patches, registry
from rankgroups.errors import PlanMismatch


class _Joining:
    def __init__(self, world: World, resumption: _core.Resumption) -> None:
        self.world, self.resumption, self.new = world, resumption, set(resumption.new_ranks)
        #: By name, the survivors' groups that hold this rank. Those of one tuple are in order.
        self._awaited = {
            name: (tuple(ranks), Recipe(*json.loads(text)))
            for name, ranks, text in resumption.handed
        }
        # Unlike atexit, this also runs in a process that multiprocessing has forked.
        self.at_exit = multiprocessing.util.Finalize(None, self._exit, exitpriority=10)

    def missing(self) -> dict[str, tuple[tuple[int, ...], Recipe]]:
        made = {group.group_name for group in registry.all_groups()}
        missing = [each for each in self._awaited.items() if each[0] not in made]
        return dict(sorted(missing, key=lambda each: each[1][1].number))

    def record_for(self, request: Request, spec: GroupSpec) -> Record:
        """Gives a group the name that it has on the survivors, who may have destroyed others."""
        # torch lets members differ in their descriptions.
        alike = [
            name
            for name, (ranks, recipe) in self._awaited.items()
            if ranks == tuple(spec.ranks)
            and set(recipe.libraries) == spec.libraries
            and (name == spec.name or not isinstance(request, NewWorld))
            and (recipe.description == spec.description or (request.routed and name == spec.name))
        ]
        missing = self.missing()
        # Groups that are alike are told apart only by their order.
        taken = [self._awaited[name][1].number for name in alike if name not in missing]
        for name, (_, own) in missing.items():
            if name in alike and own.number > max(taken, default=-1):
                spec = spec._replace(name=name, number=own.number, lazy=own.lazy, shares=own.shares)
                return Record(spec, had_connected=own.has_connected, is_handle=True)
        if spec.name in alike:
            self._fail(
                f"made a group that the others have destroyed, and it cannot be told from the "
                f"later {spec.title}. Leave it out, or give the two different descriptions."
            )
        if self.new.issuperset(spec.ranks):
            return Record(spec, is_handle=True)
        return Record(spec._replace(name=f"{spec.name}_destroyed"), is_gone=True)

    def refuse(self, action: str) -> NoReturn:
        awaited = "call resume"
        for ranks, recipe in self.missing().values():
            label = None if recipe.description == "undefined" else recipe.description
            awaited = f"make group {_core.group_title(label, ranks)}"
            break
        self._fail(
            f"{action} while the other ranks still wait for it to {awaited}. It must make the "
            "groups that they have, and then resume. For a start-up that runs operations between "
            "its groups, use rankgroups.restartable."
        )

    def _fail(self, text: str) -> NoReturn:
        """Raises on this rank and on the survivors."""
        error = PlanMismatch(f"the new process of rank {self.world.rank} {text}")
        request = Rebuild(timedelta(seconds=_core.seconds("notice")), None, [], None, error)
        building.rebuild(self.world, request, lambda *_: None, lambda: None)
        raise error

    def _exit(self) -> None:
        with contextlib.suppress(PlanMismatch):
            self.refuse("exited")


_joining: _Joining | None = None
#: While a restartable function runs, this makes its world with the function that it is given.
around_new_world: list[Callable[[World, Callable[[], Result]], Result]] = []
os.register_at_fork(after_in_child=around_new_world.clear)
_unreported: weakref.WeakKeyDictionary[World, set[int]] = weakref.WeakKeyDictionary()


def is_joining(world: World) -> bool:
    return _joining is not None and _joining.world is world


def make(world: World, request: Request) -> Result:
    if around_new_world and isinstance(request, NewWorld):
        return around_new_world[0](world, lambda: making.make(world, request))
    if not is_joining(world):
        result = making.make(world, request)
        if result.verdict is None or (resumption := result.verdict.resumption) is None:
            return result
        result = _released(_begin(world, resumption), request, result.planned, result.clock)
        world.occurrences.level(resumption)
        return result
    join_before(world, request)
    if _joining is None:
        return making.make(world, request)
    request = arguments.checked(world, request)
    world.labels.update(request.layout.labels())
    planned = planning.plan(world, request)
    world.occurrences.commit(planned.plan)
    return _released(_joining, request, planned, Clock(0))


def _begin(world: World, resumption: _core.Resumption) -> _Joining:
    global _joining
    if _joining is not None:
        _joining.at_exit.cancel()
    _joining = _Joining(world, resumption)
    # Its own connection to the store is a new one already.
    world.history = world.history._replace(was_aborted=False)
    patches.before_methods(ProcessGroup, _before_get_backend, ("_get_backend",))
    return _joining


def _released(joining: _Joining, request: Request, planned: Planned, clock: Clock) -> Result:
    world, built = joining.world, {}
    for spec in planned.at_once:
        record = joining.record_for(request, nccl.placed(world, request, spec))
        own, before_use = record.spec, features.untraced(_before_use)
        reason = f"{own.title} has not been resumed; call rankgroups.resume() on its members first"
        if record.is_gone:
            reason = f"the other members have destroyed {own.title}, or have never made it"
        fields, store = native.fields(world, own, False, None), world.store_for(own.name)
        group = host.build_released(fields, store, reason, None if record.is_gone else before_use)
        making.register(world, request, group, record, is_native=True)
        registry.detach_from_backends(group)
        built[spec.name] = Built(group, own, True, True)
    meshes.relink_waiting()
    return Result(planned, built, "native", (), (), clock, None)


def join_before(world: World, request: Request) -> None:
    """Joins if the start-up is over: this process has asked for all the groups of these ranks that
    the survivors have ever made, and the call is for one more.
    """
    if _joining is not None and is_joining(world) and not _joining.missing():
        (survivors := _core.Occurrences()).catch_up(_joining.resumption)
        own, theirs = (
            _core.Plan(request.layout, world.rank, True, counts).groups()
            for counts in (world.occurrences, survivors)
        )
        for group, their_next in zip(own, theirs, strict=True):
            if group.name == their_next.name and not _joining.new.issuperset(group.ranks):
                join(world, f"asked for {request.subject}")


def _before_use() -> None:
    if world := worlds.current():
        join(world, "ran an operation")


def _before_get_backend(_method: str, *_: Any) -> None:
    """torch and rankgroups take backends as they make groups. The program takes one to use it."""
    if _joining is not None and not _joining.missing():
        caller = sys._getframe(2).f_globals.get("__name__", "")  # noqa: SLF001
        if not caller.startswith(("torch.distributed.", "rankgroups.")):
            _before_use()


def join(world: World, action: str) -> None:
    """Ends a new process's start-up, and does nothing in any other process."""
    if is_joining(world):
        with parts.one_at_a_time:
            if is_joining(world):
                clock = Clock(world.startup_timeout.total_seconds())
                resume(world, [], clock, action)


def resume(
    world: World, chosen: Sequence[ProcessGroup], clock: Clock, action: str = "called resume"
) -> None:
    # A start-up needs neither of these.
    from rankgroups._groups import resuming
    from rankgroups._recovery import links

    global _joining
    with parts.one_at_a_time:
        if _joining is not None and is_joining(world):
            if _joining.missing():
                _joining.refuse(action)
            world.occurrences.catch_up(_joining.resumption)
            _joining.at_exit.cancel()
            _joining, chosen = None, registry.jobs_groups()
        failed = links.detach_failed(world, chosen)
        new = resuming.resume(world, list(chosen), clock)
        _unreported.setdefault(world, set()).update(new)
        for own in links.close_all(world) if new else failed:
            own.carry_on(clock)


def take_new_ranks(world: World) -> list[int]:
    """Returns the ranks that new processes have taken since it was last called."""
    return sorted(_unreported.pop(world, ()))
