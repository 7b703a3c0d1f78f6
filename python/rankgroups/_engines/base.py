"""What an engine is asked to build, and the steps in which it does so."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Protocol

import torch
from torch.distributed import ProcessGroup, Store

from rankgroups import _core
from rankgroups._store.calls import OpenStore
from rankgroups._torch import features
from rankgroups.report import GroupReport

WORLD_NAME = "0"

#: For NCCL: one options object for every group, or one per label or tuple.
PgOptions = object | Mapping[str | tuple[int, ...], object]

#: Something that blocks until all its members have entered it: a name that they share, what it
#: is, and the label and members of the group that it is for, if any.
Step = tuple[str, str, tuple[str | None, int | Sequence[int]] | None]


@dataclass
class Communicator:
    """One process group to build."""

    name: str
    description: str
    ranks: Sequence[int]
    #: In torch's notation: "gloo", "nccl" or "cpu:gloo,cuda:nccl".
    backend: str
    timeout: timedelta
    #: The device that it is bound to, and connects on at once.
    device: torch.device | None = None
    options: object = None
    #: Whether its NCCL communicator is asked to wait for its first use.
    lazy: bool = False

    @property
    def libraries(self) -> frozenset[str]:
        return features.libraries(self.backend)

    @property
    def members(self) -> int | Sequence[int]:
        """The world's size, or a group's ranks."""
        return len(self.ranks) if self.name == WORLD_NAME else self.ranks

    @property
    def step(self) -> Step:
        what = "the NCCL init" if "nccl" in self.libraries else "the set-up"
        return self.name, what, (self._label, self.members)

    @property
    def title(self) -> str:
        return _core.group_title(self._label, self.ranks)

    @property
    def _label(self) -> str | None:
        return None if self.description == "undefined" else self.description


@dataclass(frozen=True)
class Override:
    """What differs for the groups of one label."""

    backend: str | None = None
    timeout: timedelta | None = None


_AS_USUAL = Override()


@dataclass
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
    #: For all NCCL communicators, or for those with these descriptions and "world".
    lazy: bool | frozenset[str] = False
    overrides: Mapping[str | None, Override] = field(default_factory=dict)
    #: Of groups without a label.
    description: str = "undefined"
    #: Of the group of all the ranks. Under any other name it does not become the default group.
    name: str = WORLD_NAME
    #: ``TORCH_DISTRIBUTED_DEBUG=DETAIL``
    checks_collectives: bool = field(default_factory=features.debug_detail)

    @property
    def backends(self) -> list[str]:
        return [self.backend, *filter(None, (o.backend for o in self.overrides.values()))]

    def timeout_for(self, backend: str) -> timedelta:
        return self.timeout or features.default_timeout(backend)

    def world(self) -> Communicator:
        ranks, timeout = range(self.world_size), self.timeout_for(self.backend)
        how = self._binding, self._options("world"), self._is_lazy("world")
        description = "default_pg" if self.name == WORLD_NAME else self.name
        return Communicator(self.name, description, ranks, self.backend, timeout, *how)

    def communicators(self, group: _core.PlannedGroup) -> list[Communicator]:
        """The device group, then its twin if it has one."""
        label, ranks = group.label, group.ranks
        description, on_host = label or self.description, self.timeout_for("gloo")
        if group.host_only:
            return [Communicator(group.name, description, ranks, "gloo", on_host)]
        override = self.overrides.get(label, _AS_USUAL)
        backend = override.backend or self.backend
        timeout = override.timeout or self.timeout_for(backend)
        how = self._binding, self._options(label, ranks), self._is_lazy(description)
        first = Communicator(group.name, description, ranks, backend, timeout, *how)
        if group.twin is None:
            return [first]
        return [first, Communicator(group.twin, f"{description}:cpu", ranks, "gloo", on_host)]

    @property
    def _binding(self) -> torch.device | None:
        return self.device if self.bound else None

    def _is_lazy(self, label: str) -> bool:
        return self.lazy if isinstance(self.lazy, bool) else label in self.lazy

    def _options(self, *keys: object) -> object:
        if self.pg_options is None or not isinstance(self.pg_options, Mapping):
            return self.pg_options
        return next(
            (self.pg_options[key] for key in reversed(keys) if key in self.pg_options), None
        )


@dataclass
class Venue:
    """Where a call's members have met."""

    #: A connection that is not otherwise in use, and its address for messages.
    store: Store
    where: str
    epoch: int
    #: The job's own store, which the groups are given.
    home: Store
    #: The store for the ids of the NCCL communicator of this name. It may block.
    ids: Callable[[str], Store]


#: Calls the roll of these members of a lazy communicator, and returns the store that they met in.
RollCall = Callable[[Communicator, tuple[int, ...]], Store]


@dataclass
class Built:
    group: ProcessGroup
    report: GroupReport
    #: Its store, if the group has yet to be entered in torch's tables.
    store: Store | None = None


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
    #: What ``connect`` goes through, and the index of the one that it is in.
    steps: Sequence[Step]
    step: int
    #: Whether groups go on reading addresses from the store after the commit.
    reads_store_later: bool

    def prepare(self, address: str) -> tuple[_core.Exchange, bytes, bytes] | None:
        """Does what needs no peer. Returns the addresses to exchange, if there are any."""

    def connect(self, venue: Venue, addresses: list[bytes]) -> None:
        """Blocks for the other members, on a worker thread."""

    def commit(self) -> dict[str, Built]:
        """The groups by planned name."""

    def cancel(self) -> None: ...
