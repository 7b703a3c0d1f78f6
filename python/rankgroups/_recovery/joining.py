"""A new process's start-up, while the survivors of its world wait for it to make their groups."""

import contextlib
import multiprocessing.util
from collections.abc import Iterable, Iterator
from typing import NoReturn

from torch.distributed import ProcessGroup

import rankgroups
from rankgroups import _core
from rankgroups._calls.request import Request
from rankgroups._calls.world import World
from rankgroups._core import Clock
from rankgroups._groups import records
from rankgroups._groups.suspension import itinerary
from rankgroups._groups.suspension.alarm import Alarm
from rankgroups._groups.suspension.choice import title
from rankgroups.errors import PlanMismatch


class Joining(Alarm):
    def __init__(self, world: World, new: list[int], expected: itinerary.Itinerary) -> None:
        super().__init__(world)
        self._world, self._new, self._expected = world, set(new), expected
        self._awaited = dict(expected.calls)
        self._barred: list[ProcessGroup] = []
        # Unlike atexit, this also runs in a process that multiprocessing has forked.
        self._at_exit = multiprocessing.util.Finalize(None, self._exit, exitpriority=10)

    def is_awaited(self, key: str) -> bool:
        return key in self._awaited

    def skip_destroyed(self, request: Request) -> None:
        """Gives one group the name that it has on the survivors, who may have destroyed earlier
        groups of the same ranks.
        """
        ranks = tuple(sorted(request.members or ()))
        prefix = _core.group_name(ranks, 0).removesuffix("0")
        numbers = {key.removeprefix(prefix): subject for key, subject in self._awaited.items()}
        awaited = {int(key): subject for key, subject in numbers.items() if key.isdecimal()}
        if awaited and awaited[first := min(awaited)] == request.subject:
            self._world.skip_to(ranks, first)

    @contextlib.contextmanager
    def taking_part(self, request: Request) -> Iterator[None]:
        """Around each call. One among new processes alone needs no survivor."""
        self.check()
        if request.key in self._awaited:
            request.watch = self.check
        elif not self._new.issuperset(request.members or range(self._world.size)):
            self.refuse(f"asked for {request.subject}")
        try:
            yield
        except BaseException as error:
            self.sound(error)
            raise

    def made(self, key: str, groups: Iterable[ProcessGroup]) -> None:
        self._awaited.pop(key, None)
        for group in groups:
            own = records.of(group)
            if own and own.spec.name in self._expected.destroyed:
                own.state = "gone"
                rankgroups._host.bar(group, f"the other members have destroyed {title(group)}")
            else:
                self._barred.append(group)
        reason = self._complaint("ran an operation") if self._awaited else None
        for group in self._barred:
            rankgroups._host.bar(group, reason)
        if not self._awaited:
            self._finish()

    def _finish(self) -> None:
        """The survivors may have made and destroyed groups that this start-up does not make."""
        world, expected = self._world, self._expected
        for ranks, counters in expected.rank_sets:
            world.set_counters(tuple(ranks), counters)
        world.calls["world"] = expected.calls_for_all
        world.counts_to_reach = expected.counts, frozenset(self._new)
        self._at_exit.cancel()
        self._ask(self.answer)
        self.stop()
        world.joining = None

    def _complaint(self, deed: str) -> str:
        subject = next(iter(self._awaited.values()), "its groups")
        return (
            f"the new process of rank {self._world.rank} {deed} while the other ranks still wait "
            f"for it to make {subject}. A replacement "
            "must first make the groups that they have, and no others."
        )

    def refuse(self, deed: str) -> NoReturn:
        self.sound(error := PlanMismatch(self._complaint(deed)))
        raise error

    def look_around(self) -> None:
        if any(map(rankgroups._host.was_refused, self._barred)):
            self.sound(PlanMismatch(self._complaint("ran an operation")))

    def _exit(self) -> None:
        self.look_around()
        self.sound(PlanMismatch(self._complaint("exited")))


def begin(
    world: World, resumption: _core.Resumption, groups: Iterable[ProcessGroup], clock: Clock
) -> None:
    """Once it has made the world, and learnt that the others had it before."""
    state, new = world.suspensions, resumption.new
    state.has_resumed = state.has_replaced = True
    state.round, state.joined_with = resumption.round, sorted({*resumption.untold, *new})
    world.joining = joining = Joining(world, new, itinerary.exchange(world, new, None, clock))
    joining.start()
    joining.made("world", groups)
