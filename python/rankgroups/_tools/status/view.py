"""A job's calls at one moment, wherever they were read."""

from dataclasses import dataclass, field
from typing import Protocol

#: Ascending ranks by their host. An unknown host has an empty name, and unknown ranks are left out.
ByHost = dict[str, list[int]]


@dataclass(frozen=True)
class SeenCall:
    subject: str
    #: "gathering", "connecting", "failed" or "done"
    state: str
    size: int
    started: float
    deadline: float
    error: str | None
    arrived: ByHost
    awaited: ByHost

    @property
    def is_stuck(self) -> bool:
        return self.state in ("gathering", "connecting")


@dataclass(frozen=True)
class View:
    #: The store or the folder that was read.
    where: str
    calls: list[SeenCall] = field(default_factory=list)
    #: The hosts of torchrun's agents, while they wait for further ones.
    waiting_agents: list[str] = field(default_factory=list)
    #: What to bear in mind about this source.
    note: str = ""

    @property
    def is_over(self) -> bool:
        return bool(self.calls) and all(call.state == "done" for call in self.calls)

    def causes(self) -> ByHost:
        """A rank that is awaited in one call because it waits in another is not among them."""
        stuck = [call for call in self.calls if call.is_stuck]
        waiting = {r for call in stuck if call.state == "gathering" for r in ranks_in(call.arrived)}
        awaited: dict[str, set[int]] = {}
        for call in stuck or self.calls:
            for host, ranks in call.awaited.items():
                awaited.setdefault(host, set()).update(ranks)
        return {h: sorted(own - waiting) for h, own in awaited.items() if own - waiting or not own}


class Source(Protocol):
    def look(self) -> View: ...


def ranks_in(by_host: ByHost) -> list[int]:
    return sorted(rank for ranks in by_host.values() for rank in ranks)
