"""One rank's use of its groups, as it is saved. docs/files.md describes the fields."""

from collections.abc import Iterable
from dataclasses import dataclass

from rankgroups._layout.selection import numbered
from rankgroups._layout.values import printable

FORMAT = "rankgroups-usage"
VERSION = 1

_SHOWN_LABELS = 24


@dataclass(frozen=True)
class SavedNccl:
    operations: int
    transfers: int
    communicator: str
    inits: int
    memory: int | None
    is_lazy_anyway: bool
    was_aborted: bool
    opened: int
    closed: int | None
    duplicates: str
    order: str | None
    raw_uses: int = 0


@dataclass(frozen=True)
class SavedGroup:
    name: str
    label: str
    number: int
    description: str
    size: int
    lowest: int
    ranks: list[int] | None
    backend: str
    operations: int
    nccl: SavedNccl | None

    @property
    def aliases(self) -> set[str]:
        return {self.label, numbered(self.label, self.number), self.description}


@dataclass(frozen=True)
class SavedUsage:
    world: str | None
    began: float
    rank: int
    world_size: int
    host: str
    named: list[str]
    share: str | None
    arguments: list[str]
    groups: list[SavedGroup]

    @property
    def on_nccl(self) -> list[tuple[str, SavedNccl]]:
        return [(group.label, group.nccl) for group in self.groups if group.nccl]

    @property
    def inits(self) -> int:
        return sum({own.communicator: own.inits for _, own in self.on_nccl}.values())

    @property
    def memory(self) -> int:
        return sum(own.memory or 0 for _, own in self.on_nccl)

    @property
    def labels(self) -> set[str]:
        return {label for group in self.groups for label in group.aliases}

    def summary(self) -> str:
        used = sum(group.operations > 0 for group in self.groups)
        lines = [f"rankgroups: rank {self.rank} used {used} of its {len(self.groups)} groups"]
        if on_nccl := self.on_nccl:
            memory = f", which took {mebibytes(self.memory)}" if self.memory else ""
            lines.append(f"NCCL groups: {len(on_nccl)}; communicators: {self.inits}{memory}")
            if unused := {label for label, own in on_nccl if not own.operations}:
                lines.append(f"NCCL groups that it did not use: {listing(unused)}")
            copies = {(own.duplicates, own.communicator) for _, own in on_nccl}
            if spare := len(copies) - len({duplicates for duplicates, _ in copies}):
                lines.append(f"NCCL groups that duplicate another and do not share: {spare}")
            if unused or spare:
                lines.append("for advice, run `rankgroups report` on a job's RANKGROUPS_REPORT_DIR")
        if absent := set(self.named) - self.labels:
            lines.append(f"labels in the settings that no group of its has: {listing(absent)}")
        return "\n  ".join(lines)


def mebibytes(count: int) -> str:
    return f"{count / 2**20:,.0f} MiB"


def listing(labels: Iterable[str]) -> str:
    ordered = sorted(labels)
    shown, more = ", ".join(map(printable, ordered[:_SHOWN_LABELS])), len(ordered) - _SHOWN_LABELS
    return f"{shown}, and {more:,} more" if more > 0 else shown
