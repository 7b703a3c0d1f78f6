"""What an engine is asked to build, and the steps in which it does so."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple, Protocol

import torch
from torch.distributed import ProcessGroup, Store

from rankgroups import _core
from rankgroups._runtime.store.calls import OpenStore
from rankgroups._runtime.store.further import FurtherStores
from rankgroups._torch import features

WORLD_NAME = "0"

#: For NCCL: one options object for every group, or one per label or tuple.
PgOptions = object | Mapping[str | tuple[int, ...], object]

#: Something that blocks until all its members have entered it: a name that they share, what it
#: is, and the label and members of the group that it is for, if any.
Step = tuple[str, str, tuple[str | None, int | Sequence[int]] | None]


#: Whose addresses this rank needs, then its own: for eager groups, and for on-demand ones.
Addresses = tuple[_core.Exchange, bytes, bytes]


class Communicator(NamedTuple):
    """One process group to build."""

    name: str
    description: str
    ranks: Sequence[int]
    #: In torch's notation: "gloo", "nccl" or "cpu:gloo,cuda:nccl"; and the libraries in that.
    backend: str
    libraries: frozenset[str]
    timeout: timedelta
    #: The device that it is bound to, and connects on at once.
    device: torch.device | None = None
    options: object = None
    #: Whether its NCCL communicator is asked to wait for its first use.
    lazy: bool = False

    @property
    def label(self) -> str | None:
        return None if self.description == "undefined" else self.description

    @property
    def members(self) -> int | Sequence[int]:
        """As the Rust core takes them: a world by its size alone."""
        return len(self.ranks) if self.name == WORLD_NAME else self.ranks

    @property
    def step(self) -> Step:
        what = "the NCCL init" if "nccl" in self.libraries else "the set-up"
        return self.name, what, (self.label, self.members)

    @property
    def title(self) -> str:
        return _core.group_title(self.label, self.ranks)


@dataclass(frozen=True)
class Override:
    """What differs for the groups of one label."""

    backend: str | None = None
    timeout: timedelta | None = None


_AS_USUAL = Override()
_GLOO = frozenset({"gloo"})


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
    #: Whether the call is torch's, so that torch's rules fill in what it leaves out.
    is_routed: bool = False
    #: ``TORCH_DISTRIBUTED_DEBUG=DETAIL``
    checks_collectives: bool = field(default_factory=features.debug_detail)

    @property
    def backends(self) -> tuple[str, ...]:
        if not self.overrides:
            return (self.backend,)
        return self.backend, *(o.backend for o in self.overrides.values() if o.backend)

    def timeout_for(self, backend: str) -> timedelta:
        return self.timeout or features.default_timeout(backend)

    def world(self) -> Communicator:
        description = "default_pg" if self.name == WORLD_NAME else self.name
        ranks = range(self.world_size)
        return self._device_group(self.name, description, ranks, _AS_USUAL, "world", "world")

    def communicators(self, group: _core.PlannedGroup) -> list[Communicator]:
        """The device group, then its twin if it has one."""
        label, ranks = group.label, group.ranks
        description = label or self.description
        if group.host_only:
            return [self._host_group(group.name, description, ranks)]
        override = self.overrides.get(label, _AS_USUAL)
        first = self._device_group(
            group.name, description, ranks, override, description, label, ranks
        )
        if group.twin is None:
            return [first]
        return [first, self._host_group(group.twin, f"{description}:cpu", ranks)]

    def _host_group(self, name: str, description: str, ranks: Sequence[int]) -> Communicator:
        return Communicator(name, description, ranks, "gloo", _GLOO, self.timeout_for("gloo"))

    def _device_group(
        self,
        name: str,
        description: str,
        ranks: Sequence[int],
        override: Override,
        lazy_label: str,
        *option_keys: object,
    ) -> Communicator:
        backend, lazy = override.backend or self.backend, self.lazy
        return Communicator(
            name,
            description,
            ranks,
            backend,
            features.libraries(backend),
            override.timeout or self.timeout_for(backend),
            self.device if self.bound else None,
            None if self.pg_options is None else self._options(option_keys),
            lazy if isinstance(lazy, bool) else lazy_label in lazy,
        )

    def _options(self, keys: Sequence[object]) -> object:
        if not isinstance(self.pg_options, Mapping):
            return self.pg_options
        return next(
            (self.pg_options[key] for key in reversed(keys) if key in self.pg_options), None
        )


class Venue(NamedTuple):
    """Where a call's members have met."""

    #: A connection that is not otherwise in use, and its address for messages.
    store: Store
    where: str
    epoch: int
    #: The job's own store, which the groups are given.
    home: Store
    #: The stores that NCCL's ids are spread over, if any.
    further: FurtherStores | None

    def ids(self, name: str) -> Store:
        """The store for the ids of the NCCL communicator of this name. It may block."""
        return self.store if self.further is None else self.further.require_for(name)


#: Calls the roll of these members of a lazy communicator, and returns the store that they met in.
RollCall = Callable[[Communicator, tuple[int, ...]], Store]


class Built(NamedTuple):
    group: ProcessGroup
    spec: Communicator
    #: Whether it connects at first use, and whether the extension constructed all its backends.
    on_demand: bool
    by_extension: bool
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
    terms: tuple[tuple[str, str], ...]
    #: What ``connect`` goes through, and the index of the one that it is in.
    steps: Sequence[Step]
    step: int
    #: Whether groups go on reading addresses from the store after the commit.
    reads_store_later: bool
    #: Whether ``connect`` starts lasting threads. They inherit the cores and memory policy of the
    #: thread that it runs on, so that has to be a new one, with the caller's present ones. It
    #: is also given the caller's current device.
    starts_threads: bool

    def prepare(self, address: str) -> Addresses | None:
        """Does what needs no peer. Returns the addresses to exchange, if there are any."""

    def connect(self, venue: Venue, addresses: list[bytes]) -> None:
        """Blocks for the other members, on a worker thread."""

    def commit(self) -> dict[str, Built]:
        """The groups by planned name."""

    def cancel(self) -> None: ...
