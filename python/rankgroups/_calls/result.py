"""What a call has built."""

from collections.abc import Sequence
from typing import NamedTuple

from torch.distributed import ProcessGroup

from rankgroups import _core
from rankgroups._calls.engines.base import Built
from rankgroups._calls.planning import Planned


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
