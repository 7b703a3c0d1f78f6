"""What a call built, how, and how long it took."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass

from rankgroups._layout.values import printable


@dataclass(frozen=True)
class GroupReport:
    """One process group."""

    name: str
    description: str
    ranks: Sequence[int]
    backend: str
    #: "eager", or "on_demand" if it connects at first use.
    connection: str
    #: "c++" if rankgroups' extension constructed every backend, else "torch".
    constructor: str


@dataclass(frozen=True)
class Slowest:
    """The member that made the call last."""

    rank: int
    host: str
    #: After half of the others, by the hosts' own clocks.
    seconds: float


@dataclass(frozen=True)
class Report:
    engine: str
    rank: int
    world_size: int
    device: str
    #: In the order built, starting with the world if this call made it.
    groups: tuple[GroupReport, ...]
    #: Seconds by phase, in order.
    phases: dict[str, float]
    #: Why anything was not built natively.
    fallbacks: tuple[str, ...]
    #: ``None`` if the call had no other member to wait for.
    slowest: Slowest | None = None

    def __str__(self) -> str:
        lines = [f"rank {self.rank} of {self.world_size} on {self.device}, {self.engine} engine"]
        for group in self.groups:
            how = f"{group.backend}, {group.connection}, by {group.constructor}"
            title = f"{printable(group.description)} {reprlib.repr(group.ranks)}"
            lines.append(f"  {title}: {group.name} ({how})")
        times = (f"{phase} {seconds * 1e3:.1f} ms" for phase, seconds in self.phases.items())
        lines.append("  " + ", ".join(times))
        if last := self.slowest:
            who = f"rank {last.rank} on {printable(last.host)}"
            lines.append(f"  last to come: {who}, by {last.seconds:.3f} s")
        lines += [f"  fallback: {reason}" for reason in self.fallbacks]
        return "\n".join(lines)
