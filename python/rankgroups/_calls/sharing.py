"""Which NCCL communicator each group gets: a new one, or that of a group just like it."""

import weakref
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

import rankgroups
from rankgroups._calls.engines import nccl
from rankgroups._calls.engines.first_use import FirstUse
from rankgroups._calls.request import Request
from rankgroups._calls.spec import GroupSpec
from rankgroups._calls.world import World
from rankgroups._torch import features

if TYPE_CHECKING:
    from rankgroups import _host


class NcclComm:
    """One NCCL communicator. It goes by the name of the group that it was made for."""

    def __init__(self, name: str, native: "_host.Communicator | None" = None) -> None:
        self.name = name
        self.native = native or rankgroups._host.Communicator()
        #: If it is lazy.
        self.first_use: FirstUse | None = None
        #: Whether NCCL has suspended it.
        self.is_paused = False
        #: What may reach it without passing through a group.
        self.graphs: weakref.WeakSet[object] = weakref.WeakSet()
        self.pools: set[object] = set()
        self.has_given_pointer = False

    @property
    def is_open(self) -> bool:
        return self.is_connected and self.native.groups > 0

    @property
    def is_connected(self) -> bool:
        return self.native.is_whole or self.native.pair_count > 0


class Duplicates:
    """A rank's open NCCL groups with the same ranks, order, device, options and timeout."""

    def __init__(self, name: str, key: Hashable) -> None:
        #: That of the first.
        self.name, self.key = name, key
        self.order = rankgroups._host.Order()
        #: The communicator of those that share one.
        self.shared: NcclComm | None = None


class Assignment(NamedTuple):
    """What one NCCL group gets."""

    comm: NcclComm
    duplicates: Duplicates
    #: Whether the communicator is an earlier group's; and whether later ones may have it too.
    borrows: bool = False
    lends: bool = False

    def __str__(self) -> str:
        return f"the communicator of {self.comm.name}" if self.borrows else "a new communicator"

    def keep(self, world: World) -> None:
        """Once its call has committed."""
        world.duplicates[self.duplicates.key] = self.duplicates
        if self.lends:
            self.duplicates.shared = self.comm


def _key(spec: GroupSpec, device: torch.device | None) -> Hashable:
    # A communicator that is given new members must be one group's alone.
    if getattr(spec.options, "enable_reconfigure", False):
        return spec.name
    return tuple(spec.ranks), device, spec.timeout, features.nccl_settings(spec.options)


def _open_duplicates(world: World, spec: GroupSpec, key: Hashable) -> Duplicates:
    known = world.duplicates.get(key)
    return known if known and known.order.groups else Duplicates(spec.name, key)


def of_split(
    world: World, spec: GroupSpec, device: torch.device | None, native: "_host.Communicator"
) -> Assignment:
    """For a group that torch has split off."""
    return Assignment(
        NcclComm(spec.name, native), _open_duplicates(world, spec, _key(spec, device))
    )


def assign(
    request: Request, specs: Sequence[GroupSpec]
) -> list[tuple[GroupSpec, Assignment | None]]:
    """A new communicator is lazy only if all its groups are, so the specs may change too."""
    duplicates: dict[Hashable, Duplicates] = {}
    lent: dict[Hashable, NcclComm] = {}
    assignments: list[Assignment | None] = []
    for spec in specs:
        if "nccl" not in spec.libraries:
            assignments.append(None)
            continue
        key = _key(spec, nccl.device_for(request, spec))
        own = duplicates[key] = duplicates.get(key) or _open_duplicates(request.world, spec, key)
        shares = spec.shares
        earlier = (lent.get(key) or _usable(own.shared, spec)) if shares else None
        comm = earlier or NcclComm(spec.name)
        if shares:
            lent[key] = comm
        assignments.append(Assignment(comm, own, earlier is not None, shares))
    pairs = list(zip(specs, assignments, strict=True))
    eager = {own.comm for spec, own in pairs if own and not spec.lazy}
    return [
        (spec._replace(lazy=False) if spec.lazy and own and own.comm in eager else spec, own)
        for spec, own in pairs
    ]


def _usable(comm: NcclComm | None, spec: GroupSpec) -> NcclComm | None:
    """It may have failed, or been given another timeout, since it was made."""
    if comm is None or comm.is_paused or (comm.first_use and comm.first_use.has_failed):
        return None
    return comm if comm.native.can_serve(spec.timeout) else None
