"""What an engine is asked to build, and the steps in which it does so."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Protocol

import torch
from torch.distributed import ProcessGroup, Store

from rankgroups import _core
from rankgroups._store.calls import OpenStore
from rankgroups._torch import registry
from rankgroups.report import GroupReport

WORLD_NAME = "0"

#: For NCCL: one options object for every group, or one per label or tuple.
PgOptions = object | Mapping[str | tuple[int, ...], object]


@dataclass(frozen=True)
class Communicator:
    """One process group to build."""

    name: str
    description: str
    ranks: Sequence[int]
    #: In torch's notation: "gloo", "nccl" or "cpu:gloo,cuda:nccl".
    backend: str
    #: The device that it is bound to, and connects on at once.
    device: torch.device | None = None
    options: object = None

    @property
    def libraries(self) -> set[str]:
        return set(registry.backend_map(self.backend).values())


@dataclass(frozen=True)
class Settings:
    """How one call's groups are to be built."""

    rank: int
    world_size: int
    device: torch.device
    #: Whether device groups are bound to ``device``.
    bound: bool
    backend: str
    #: Whether a tuple is one group, rather than a device group and its gloo twin.
    single: bool
    timeout: timedelta | None
    connect: str = "auto"
    share_device: bool = True
    pg_options: PgOptions = None
    backend_by_label: Mapping[str | None, str] = field(default_factory=dict)

    @property
    def backends(self) -> list[str]:
        return [self.backend, *self.backend_by_label.values()]

    def timeout_for(self, backend: str) -> timedelta:
        return self.timeout or registry.default_timeout(backend)

    def world(self) -> Communicator:
        options = self._options("world")
        ranks = range(self.world_size)
        return Communicator(WORLD_NAME, "default_pg", ranks, self.backend, self._binding, options)

    def communicators(self, group: _core.PlannedGroup) -> list[Communicator]:
        """The device group, then its twin if it has one."""
        label, ranks = group.label, group.ranks
        description = label or "undefined"
        if group.host_only:
            return [Communicator(group.name, description, ranks, "gloo")]
        backend, options = (
            self.backend_by_label.get(label, self.backend),
            self._options(label, ranks),
        )
        first = Communicator(group.name, description, ranks, backend, self._binding, options)
        if group.twin is None:
            return [first]
        return [first, Communicator(group.twin, f"{description}:cpu", ranks, "gloo")]

    @property
    def _binding(self) -> torch.device | None:
        return self.device if self.bound else None

    def _options(self, *keys: object) -> object:
        if not isinstance(self.pg_options, Mapping):
            return self.pg_options
        return next(
            (self.pg_options[key] for key in reversed(keys) if key in self.pg_options), None
        )


@dataclass(frozen=True)
class Built:
    group: ProcessGroup
    report: GroupReport


class Engine(Protocol):
    """Builds one call's groups. After ``prepare`` comes ``cancel``, or ``connect`` and then either
    ``commit`` or ``cancel``.
    """

    name: str
    open_store: OpenStore
    #: Whether gloo listens at the address given to ``prepare``.
    chooses_address: bool
    #: What else the members must agree on.
    terms: list[tuple[str, str]]
    #: Whether an address of this rank stays in the store after the commit.
    keeps_address: bool
    #: Whether groups go on reading addresses from the store after the commit.
    reads_store_later: bool

    def prepare(self, address: str) -> tuple[_core.Exchange, bytes, bytes] | None:
        """Does what needs no peer. Returns the addresses to exchange, if there are any."""

    def connect(self, store: Store, where: str, epoch: int, addresses: list[bytes]) -> None:
        """Blocks for the other members, on a worker thread."""

    def commit(self) -> dict[str, Built]:
        """The groups by planned name, now known to torch."""

    def cancel(self) -> None: ...
