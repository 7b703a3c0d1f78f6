"""Which NCCL communicator each group gets: a new one, or that of a group just like it."""

import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

from rankgroups._build.loader import host
from rankgroups._calls.spec import GroupSpec
from rankgroups._torch import nccl_features


class Communicator:
    """One NCCL communicator. ``native`` owns it, and holds its state."""

    def __init__(self, name: str, native: "host.Communicator") -> None:
        #: It goes by the name of the group that it was made for.
        self.name, self.native = name, native
        #: Whether it was left to its first use, which may have come since.
        self.is_lazy = False
        #: What may reach it without passing through a group.
        self.graphs: weakref.WeakSet[object] = weakref.WeakSet()
        self.symmetric_memory: weakref.WeakSet[object] = weakref.WeakSet()
        self.pools: set[object] = set()
        self.has_given_pointer = False
        #: The backend with which those pools are registered.
        self.pools_backend: object = None

    @property
    def is_connected(self) -> bool:
        return self.native.is_whole or self.native.pair_count > 0

    @property
    def takes_memory(self) -> bool:
        return self.is_connected and self.native.groups > 0 and not self.native.is_paused


class Duplicates:
    """A rank's open NCCL groups with the same ranks, order, device, options and timeout."""

    def __init__(self, name: str, key: Hashable) -> None:
        #: It goes by the name of the first.
        self.name, self.key = name, key
        self.order = host.Order()
        #: The communicator of those that share one.
        self.shared: Communicator | None = None


DuplicatesByKey: TypeAlias = "weakref.WeakValueDictionary[Hashable, Duplicates]"


class Assignment(NamedTuple):
    """What one NCCL group gets."""

    comm: Communicator
    duplicates: Duplicates
    #: Whether the communicator is an earlier group's; and whether later ones may have it too.
    borrows: bool = False
    lends: bool = False

    def __str__(self) -> str:
        return f"the communicator of {self.comm.name}" if self.borrows else "a new communicator"

    def keep(self, known: DuplicatesByKey) -> None:
        """Lets later groups find it, once its call has committed."""
        known[self.duplicates.key] = self.duplicates
        if self.lends:
            self.duplicates.shared = self.comm


def _key(spec: GroupSpec) -> Hashable:
    # A communicator that is given new members must be one group's alone.
    if getattr(spec.options, "enable_reconfigure", False):
        return spec.name
    variables = tuple(
        (host.nccl_environment() if spec.environment is None else spec.environment).items()
    )
    settings = nccl_features.nccl_settings(spec.options)
    return tuple(spec.ranks), spec.device, spec.timeout, settings, variables


def _open_duplicates(known: DuplicatesByKey, spec: GroupSpec, key: Hashable) -> Duplicates:
    found = known.get(key)
    return found if found and found.order.groups else Duplicates(spec.name, key)


def of_split(known: DuplicatesByKey, spec: GroupSpec, native: "host.Communicator") -> Assignment:
    """Describes the communicator of a group that torch has split off."""
    return Assignment(Communicator(spec.name, native), _open_duplicates(known, spec, _key(spec)))


def assign(
    known: DuplicatesByKey, specs: Sequence[GroupSpec]
) -> list[tuple[GroupSpec, Assignment | None]]:
    """Gives each NCCL group its communicator. A new one is lazy only if all its groups are, so the
    specs may change too.
    """
    duplicates: dict[Hashable, Duplicates] = {}
    lent: dict[Hashable, Communicator] = {}
    pairs: list[tuple[GroupSpec, Assignment | None]] = []
    for spec in specs:
        if "nccl" not in spec.libraries:
            pairs.append((spec, None))
            continue
        key = _key(spec)
        own = duplicates[key] = duplicates.get(key) or _open_duplicates(known, spec, key)
        earlier = (lent.get(key) or _usable(own.shared, spec)) if spec.shares else None
        comm = earlier or Communicator(spec.name, host.Communicator(spec.environment))
        if spec.shares:
            lent[key] = comm
        pairs.append((spec, Assignment(comm, own, earlier is not None, spec.shares)))
    if not duplicates:
        return pairs
    eager = {given.comm for spec, given in pairs if given and not spec.lazy}
    return [
        (spec._replace(lazy=False) if spec.lazy and given and given.comm in eager else spec, given)
        for spec, given in pairs
    ]


def _usable(comm: Communicator | None, spec: GroupSpec) -> Communicator | None:
    """Returns it, unless it has failed, been paused or been given another timeout."""
    return comm if comm is not None and comm.native.can_serve(spec.timeout) else None
