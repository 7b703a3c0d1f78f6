"""The one record of each group that rankgroups has built, or that torch has split from such a one.

A group's state is not here: the C++ group holds it.
"""

import contextlib
import copy
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from rankgroups import _core
from rankgroups._build import loader
from rankgroups._build.loader import host
from rankgroups._calls import sharing
from rankgroups._calls import world as worlds
from rankgroups._calls.sharing import Assignment, Communicator
from rankgroups._calls.spec import GroupSpec
from rankgroups._calls.world import World
from rankgroups._torch import features, registry


@dataclass(eq=False, repr=False)
class Record:
    #: As it was first made.
    spec: GroupSpec
    #: ``None`` without NCCL, under the torch engine, and in a new process that has yet to join.
    assignment: Assignment | None = None
    #: The store and the key from which peers may read this rank's address for on-demand groups.
    address: tuple[Store, str] | None = None
    #: Only for a group between jobs. A store of the program's own class must outlive the group.
    own_world: World | None = None
    #: How many of its splits could have been built afresh.
    routed_splits: int = 0
    #: How often the program has used its NCCL communicator without passing through the group.
    raw_uses: int = 0
    #: The abort of its backends, while that is under way.
    abort: "host.Job | None" = None
    #: In a new process: whether it has never had backends, whether the survivors' group had
    #: connected, and whether they lack it.
    is_handle: bool = False
    had_connected: bool = False
    is_gone: bool = False

    @property
    def comm(self) -> Communicator | None:
        return self.assignment.comm if self.assignment else None

    @property
    def has_connected(self) -> bool:
        """Whether its latest NCCL communicator has connected all its members."""
        return self.comm.native.is_whole if self.comm else self.had_connected


class Recipe(NamedTuple):
    """What survivors tell a new process of a group, besides its name and ranks. The new process's
    own call gives the rest.
    """

    description: str
    libraries: list[str]
    number: int
    lazy: bool
    shares: bool
    has_connected: bool


_records: weakref.WeakKeyDictionary[ProcessGroup, Record] = weakref.WeakKeyDictionary()


def add(world: World, group: ProcessGroup, record: Record) -> None:
    _records[group] = record
    if own := record.assignment:
        host.record_order(group, own.duplicates.order)
        own.keep(world.duplicates)


def is_ours(group: ProcessGroup) -> bool:
    """Whether it is of the C++ module's class, as torch's splits of such a group are too."""
    return loader.is_linked() and host.is_ours(group)


def find(group: ProcessGroup) -> Record | None:
    return _records.get(group)


def of(group: ProcessGroup) -> Record:
    return _records[group]


def world_of(group: ProcessGroup) -> World | None:
    record = _records.get(group)
    return (record and record.own_world) or worlds.current()


def comm_of(group: ProcessGroup) -> Communicator | None:
    record = _records.get(group)
    return record.comm if record else None


def is_lazy(group: ProcessGroup) -> bool:
    """Whether its NCCL communicator was left to its first use, which may have come since."""
    comm = comm_of(group)
    return comm is not None and comm.is_lazy


def is_suspended(group: ProcessGroup) -> bool:
    return is_ours(group) and host.state(group) != "live"


def title(group: ProcessGroup) -> str:
    if record := _records.get(group):
        return record.spec.title
    if group is dist.group.WORLD:
        return "the world"
    label = None if group.group_desc == "undefined" else group.group_desc
    return f"group {_core.group_title(label, registry.ranks_of(group))}"


def ours_among(world: World, groups: Iterable[ProcessGroup]) -> list[ProcessGroup]:
    """Returns those that can be suspended, in the order in which all ranks connect them."""
    own = []
    for group in filter(is_ours, groups):
        # Another thread may be destroying it.
        with contextlib.suppress(KeyError, ValueError):
            if group not in _records:
                add(world, group, _of_unrouted_split(world, group))
            if not _records[group].is_gone:
                own.append(group)
    return sorted(own, key=lambda group: _records[group].spec.place_in_order())


def _of_unrouted_split(world: World, group: ProcessGroup) -> Record:
    ranks, backend = tuple(dist.get_process_group_ranks(group)), str(dist.get_backend(group))
    native, device = host.communicator_of(group), group.bound_device_id
    spec = GroupSpec(
        # Some versions of torch give all the parts of a split one name.
        f"{_core.group_name(ranks, 0)}_split_{group.group_name}",
        group.group_desc,
        ranks,
        backend,
        features.libraries(backend),
        features.timeout_of(group) or features.default_timeout(backend),
        device=device,
        options=native and copy.copy(features.backend_of(group, device).options),
        torchs_name=group.group_name,
    )
    return Record(spec, sharing.of_split(world.duplicates, spec, native) if native else None)
