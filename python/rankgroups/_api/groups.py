"""What ``init_dist`` returns."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator

import torch.distributed as dist
from torch.distributed import ProcessGroup

from rankgroups import _core
from rankgroups._api.comm_group import CommGroup, attach, detach, title
from rankgroups._calls.planning import Request
from rankgroups._calls.report import GroupReport, Report, Slowest
from rankgroups._calls.requests import NewWorld
from rankgroups._calls.result import Result
from rankgroups._calls.world import World
from rankgroups._groups import making, records
from rankgroups._layout import values
from rankgroups._layout.layout import Ranks
from rankgroups._torch import registry
from rankgroups.errors import LayoutError


class Groups:
    """This rank's groups, in connection order. Index it by axis, label or tuple.

    Dropping it destroys nothing; ``destroy()``, or leaving a ``with``, does.
    """

    def __init__(
        self,
        members: list[CommGroup],
        make_report: Callable[[], Report],
        placeholders: list[ProcessGroup],
        world: ProcessGroup | None,
    ) -> None:
        self._make_report = make_report
        self._members, self._placeholders = members, placeholders
        self._world = None if world is None else weakref.ref(world)

    @functools.cached_property
    def report(self) -> Report:
        return self._make_report()

    @property
    def engine(self) -> str:
        return self.report.engine

    def __getitem__(self, key: str | Ranks) -> CommGroup:
        found = self._matching(key)
        if len(found) > 1:
            cure = "tuple" if isinstance(key, str) else "label"
            raise LayoutError(f"{key!r} is ambiguous among {_listing(found)}; index by {cure}")
        if not found:
            rank = self.report.rank
            raise KeyError(f"rank {rank} is in no group {key!r}; it has {_listing(self._members)}")
        return found[0]

    def __contains__(self, key: str | Ranks) -> bool:
        return bool(self._matching(key))

    def __iter__(self) -> Iterator[CommGroup]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def _matching(self, key: str | Ranks) -> list[CommGroup]:
        if isinstance(key, str):
            return [member for member in self._members if member.label == key]
        ranks = list(values.rank_tuple(key))
        return [member for member in self._members if member.group_members == ranks]

    def destroy(self) -> None:
        """Removes what this call made. If that includes the world, every other group goes too."""
        _close_side_by_side(self._unregister(dist.destroy_process_group))

    def _unregister(self, remove: Callable[[ProcessGroup], None]) -> list[ProcessGroup]:
        """Returns what are usually the last references to the gloo groups."""
        handles = [handle for member in self._members for handle in detach(member)]
        handles += self._placeholders
        self._placeholders = []
        world = None if self._world is None else self._world()
        owns_world = world is not None and world is dist.group.WORLD
        if world is not None and owns_world:
            handles.append(world)
        live = list(filter(registry.is_registered, handles))
        gloo = [handle for handle in live if dist.get_backend(handle) == "gloo"]
        if world is not None and owns_world:
            remove(world)
        # Backwards through the order that all ranks share, since NCCL's teardown is collective.
        for handle in reversed(live):
            if registry.is_registered(handle):
                remove(handle)
        return list(dict.fromkeys(gloo))

    def __enter__(self) -> "Groups":
        return self

    def __exit__(self, *_: object) -> None:
        error = next((item for item in _ if isinstance(item, BaseException)), None)
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.destroy()
            return
        # Peers are not coming to a teardown, so nothing may wait for them. Nor may they see these
        # sockets close yet: the launcher would end this process before it has printed its error.
        everything = registry.all_groups()
        closing = threading.Timer(
            _core.seconds("traceback"), [*everything, *self._unregister(_abort)].clear
        )
        closing.daemon = True
        with contextlib.suppress(RuntimeError):
            closing.start()

    def __repr__(self) -> str:
        return f"<Groups of rank {self.report.rank}: {_listing(self._members)}>"


def from_result(world: World, request: Request, result: Result) -> Groups:
    device, members = request.options.device, []
    for planned, specs in result.planned.groups:
        ranks = list(planned.ranks)
        member = CommGroup(world.rank, ranks.index(world.rank), ranks)
        member.label = planned.label
        attach(
            member, making.handles(world, request, result, specs), planned.host_only, device.type
        )
        members.append(member)
    own_world = world.group() if isinstance(request, NewWorld) else None
    make_report = _reporter(result, world.rank, world.size, str(device))
    return Groups(members, make_report, list(result.placeholders), own_world)


def _reporter(result: Result, rank: int, size: int, device: str) -> Callable[[], Report]:
    """Returns what makes the call's report, and keeps none of its groups alive."""
    groups = [
        (
            each.group.group_name,
            each.spec.description,
            each.spec.ranks,
            each.spec.backend,
            "on_demand" if each.on_demand else "eager",
            "c++" if each.by_extension else "torch",
        )
        for each in result.built.values()
    ]
    engine, phases, fallbacks = result.engine, result.clock.phases, tuple(result.fallbacks)
    last = result.verdict.slowest if result.verdict else None

    def make() -> Report:
        own, slowest = tuple(GroupReport(*each) for each in groups), last and Slowest(*last)
        return Report(engine, rank, size, device, own, phases, fallbacks, slowest)

    return make


def _abort(group: ProcessGroup) -> None:
    """Other groups may go on using its communicator, and then it has no peer to wait for."""
    comm = records.comm_of(group)
    if comm and comm.native.groups > 1 and group is not dist.group.WORLD:
        dist.destroy_process_group(group)
    else:
        registry.abort(group)


def _close_side_by_side(groups: list[ProcessGroup]) -> None:
    """gloo closes a group's sockets when its last reference goes, and waits up to 10 ms for each.
    torch releases the GIL for that, so on threads the waits overlap.
    """
    threads = []
    while len(groups) > 1:
        thread = threading.Thread(target=[groups.pop()].clear, name="rankgroups-close")
        # No thread can start once the interpreter is exiting; the group then closes here.
        with contextlib.suppress(RuntimeError):
            thread.start()
            threads.append(thread)
    groups.clear()
    for thread in threads:
        thread.join()


def _listing(members: list[CommGroup]) -> str:
    return ", ".join(title(member) for member in members) or "none"
