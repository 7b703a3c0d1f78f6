"""What a call has built."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch.distributed import ProcessGroup

from rankgroups import _core
from rankgroups._calls.engines.base import Built, Engine
from rankgroups._calls.report import GroupReport, Report, Slowest
from rankgroups._calls.request import Request


class Made(NamedTuple):
    """One of this rank's planned groups."""

    planned: _core.PlannedGroup
    #: The device group and any twin. For a group of one rank, what builds them when needed.
    handles: list[ProcessGroup] | Callable[[], list[ProcessGroup]]

    def first(self) -> ProcessGroup:
        return (self.handles() if callable(self.handles) else self.handles)[0]


class Result(NamedTuple):
    groups: list[Made]
    request: Request
    #: None for a roll call.
    engine: Engine | None
    #: By planned name, in the order built.
    built: dict[str, Built]
    fallbacks: Sequence[str]
    clock: _core.Clock
    verdict: _core.Verdict

    @property
    def world(self) -> ProcessGroup | None:
        """The group of all the ranks, if this call made it."""
        return self.built[self.request.name].group if self.request.makes_world else None

    def report(self) -> Report:
        request, last = self.request, self.verdict.slowest
        return Report(
            self.engine.name if self.engine else "none",
            request.world.rank,
            request.world.size,
            str(request.device),
            tuple(map(_group_report, self.built.values())),
            self.clock.phases,
            tuple(self.fallbacks),
            Slowest(*last) if last else None,
        )


def _group_report(built: Built) -> GroupReport:
    group, spec, on_demand, by_extension, _ = built
    how = "on_demand" if on_demand else "eager", "c++" if by_extension else "torch"
    return GroupReport(group.group_name, spec.description, spec.ranks, spec.backend, *how)
