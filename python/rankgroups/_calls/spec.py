"""What one process group is to be."""

from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

import torch

from rankgroups import _core
from rankgroups._layout import selection

WORLD_NAME = "0"

#: Something that blocks until all its members have entered it: a name that they share, what it
#: is, the label and members of the group that it is for, and whether it exchanges NCCL's ids.
Step = tuple[str, str, tuple[str | None, int | Sequence[int]] | None, bool]

#: What the members of a routed call compare: its description, and how many calls came before it.
#: The counts are ``None`` for a split or a members-only call, and empty in a new process.
Compared = tuple[str, tuple[int, ...] | None]


class GroupSpec(NamedTuple):
    #: Unique in its world.
    name: str
    description: str
    ranks: Sequence[int]
    #: In torch's notation: "gloo", "nccl" or "cpu:gloo,cuda:nccl"; and the libraries in that.
    backend: str
    libraries: frozenset[str]
    timeout: timedelta
    #: How many groups of the same ranks precede it, and whether its description is the program's.
    number: int = 0
    is_described: bool = True
    #: The device that it is bound to, and connects on at once.
    device: torch.device | None = None
    options: object = None
    #: Whether its NCCL communicator is asked to wait for its first use.
    lazy: bool = False
    #: Whether it may have one communicator with its duplicates.
    shares: bool = False
    #: The members of a lazy group compare this at its first use.
    compared: Compared | None = None
    #: NCCL's variables for its init. Without them it takes those that the process has then.
    environment: dict[bytes, bytes] | None = None
    #: In a resume, where a communicator that torch leaves lazy had connected.
    reconnects_on: torch.device | None = None
    #: The group's own name, if torch has split it off without routing.
    torchs_name: str | None = None

    @property
    def label(self) -> str | None:
        return None if self.description == "undefined" else self.description

    @property
    def handle(self) -> str:
        """What settings know it by: its label, or one that all members derive alike."""
        if self.is_described:
            return selection.WORLD if self.name == WORLD_NAME else self.description
        shape = selection.shape_label(self.ranks, self.number)
        return f"{shape}:cpu" if self.description.endswith(":cpu") else shape

    @property
    def aliases(self) -> tuple[str, ...]:
        return (handle := self.handle), selection.numbered(handle, self.number), self.description

    def is_in(self, setting: selection.Selection) -> bool:
        return setting.has(*self.aliases) if setting.labels else bool(setting)

    @property
    def members(self) -> int | Sequence[int]:
        """Its ranks as the Rust core takes them: a world by its size alone."""
        return len(self.ranks) if self.name == WORLD_NAME else self.ranks

    @property
    def title(self) -> str:
        if self.name == WORLD_NAME:
            return "the world"
        return f"group {_core.group_title(self.label, self.ranks)}"

    def place_in_order(self) -> tuple[object, ...]:
        """Sorts groups alike on all members, so that connecting them in turn forms no cycle."""
        ranks = sorted(self.ranks)
        return self.name != WORLD_NAME, ranks[1 % len(ranks)] - ranks[0], tuple(ranks), self.name

    def step(self, exchanges_ids: bool = False) -> Step:
        what = "the NCCL init" if "nccl" in self.libraries else "the set-up"
        return self.name, what, (self.label, self.members), exchanges_ids
