"""What a call has built."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.distributed import ProcessGroup

from rankgroups import _core
from rankgroups._calls.engines.base import Built
from rankgroups._calls.planning import Planned
from rankgroups._calls.report import GroupReport, Report, Slowest
from rankgroups._calls.world import World


class Result(NamedTuple):
    planned: Planned
    #: By planned name, in the order built.
    built: dict[str, Built]
    engine: str
    #: Groups that only keep torch's counters level, and must live as long as the others.
    placeholders: Sequence[ProcessGroup]
    fallbacks: Sequence[str]
    clock: _core.Clock
    #: ``None`` for a new process's calls after its first, which wait for nobody.
    verdict: _core.Verdict | None

    @property
    def first(self) -> ProcessGroup:
        """The world if the call has made one, or the one group of a call for members."""
        return next(iter(self.built.values())).group

    def report(self, world: World, device: torch.device) -> Report:
        last = self.verdict.slowest if self.verdict else None
        return Report(
            self.engine,
            world.rank,
            world.size,
            str(device),
            tuple(map(_group_report, self.built.values())),
            self.clock.phases,
            tuple(self.fallbacks),
            Slowest(*last) if last else None,
        )


def _group_report(built: Built) -> GroupReport:
    spec = built.spec
    how = "on_demand" if built.on_demand else "eager", "c++" if built.by_extension else "torch"
    return GroupReport(built.group.group_name, spec.description, spec.ranks, spec.backend, *how)
