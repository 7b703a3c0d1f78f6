"""What a call has built."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch.distributed import ProcessGroup, Store

from rankgroups import _core
from rankgroups._runtime.engines.base import Built, Engine, Settings
from rankgroups._runtime.engines.stock import StockEngine
from rankgroups._runtime.report import GroupReport, Report, Slowest


class Made(NamedTuple):
    """One of this rank's planned groups."""

    planned: _core.PlannedGroup
    #: The device group and any twin. For a group of one rank, what builds them when needed.
    handles: list[ProcessGroup] | Callable[[], list[ProcessGroup]]

    def first(self) -> ProcessGroup:
        return (self.handles() if callable(self.handles) else self.handles)[0]


class Result(NamedTuple):
    groups: list[Made]
    #: The group of all the ranks, if this call made it.
    world: ProcessGroup | None
    #: The store that the members met in.
    store: Store
    settings: Settings
    engine: Engine
    #: By planned name, in the order built.
    built: dict[str, Built]
    fallbacks: Sequence[str]
    clock: _core.Clock
    #: The check-in that committed, if there was anybody to check in with.
    check_in: _core.CheckIn | None

    @property
    def stand_ins(self) -> list[ProcessGroup]:
        """Groups that only keep torch's counters level, and must live as long as the others."""
        return self.engine.stand_ins if isinstance(self.engine, StockEngine) else []

    def report(self) -> Report:
        settings, last = self.settings, self.check_in and self.check_in.slowest()
        return Report(
            self.engine.name,
            settings.rank,
            settings.world_size,
            str(settings.device),
            tuple(map(_group_report, self.built.values())),
            self.clock.phases,
            tuple(self.fallbacks),
            Slowest(*last) if last else None,
        )


def _group_report(built: Built) -> GroupReport:
    group, spec, on_demand, by_extension, _ = built
    how = "on_demand" if on_demand else "eager", "c++" if by_extension else "torch"
    return GroupReport(group.group_name, spec.description, spec.ranks, spec.backend, *how)
