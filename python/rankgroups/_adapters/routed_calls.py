"""What ``routing_report`` returns."""

import reprlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Routing:
    """One call to a function of torch's."""

    ranks: tuple[int, ...] | None
    backend: str
    #: The group's name, if the call was routed.
    name: str | None = None
    #: Why the call was left to torch, if it was.
    reason: str | None = None

    @property
    def routed(self) -> bool:
        return self.reason is None

    def __str__(self) -> str:
        ranks = "all ranks" if self.ranks is None else reprlib.repr(self.ranks)
        return f"{ranks} {self.backend}: {self.name or f'by torch; {self.reason}'}"


@dataclass(frozen=True)
class RoutingReport:
    installed: bool
    #: The latest calls to ``new_group`` that concern this rank: for its own groups, and all that
    #: were left to torch.
    calls: tuple[Routing, ...]
    #: How many calls were for other ranks' groups, and so cost nothing.
    skipped: int
    #: The latest call to ``init_process_group``.
    world: Routing | None = None
    #: The latest calls to ``split_group``.
    splits: tuple[Routing, ...] = ()

    def __str__(self) -> str:
        return self._text(lambda calls: list(map(str, calls)))

    def summary(self) -> str:
        """Counts, and each reason for leaving a call to torch once."""

        def reasons(calls: tuple[Routing, ...]) -> list[str]:
            counts = Counter(call.reason for call in calls if not call.routed)
            return [f"{count} by torch; {reason}" for reason, count in counts.items()]

        return self._text(reasons)

    def _text(self, details: Callable[[tuple[Routing, ...]], list[str]]) -> str:
        routed = sum(call.routed for call in self.calls)
        lines = [
            f"new_group: {routed} built by rankgroups, {self.skipped} skipped as a non-member, "
            f"{len(self.calls) - routed} left to torch",
            *(f"  {line}" for line in details(self.calls)),
        ]
        if self.splits:
            routed = sum(call.routed for call in self.splits)
            lines.append(f"split_group: {routed} routed, {len(self.splits) - routed} left to torch")
            lines += [f"  {line}" for line in details(self.splits)]
        if world := self.world:
            how = "built by rankgroups" if world.routed else f"left to torch; {world.reason}"
            lines.append(f"init_process_group: {world.backend} world {how}")
        return "\n".join(lines)
