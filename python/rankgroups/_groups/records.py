"""What is known of each group that rankgroups has built, or has had torch split off."""

import itertools
import weakref
from dataclasses import dataclass

from torch.distributed import ProcessGroup, Store

import rankgroups
from rankgroups._build import loader
from rankgroups._calls.request import Request
from rankgroups._calls.sharing import Assignment, NcclComm
from rankgroups._calls.spec import GroupSpec
from rankgroups._calls.world import World

_places = itertools.count()


class Call:
    """What it takes to make a call again."""

    def __init__(self, request: Request, specs: list[GroupSpec]) -> None:
        self.fields, self.specs = request.without_world(), specs
        self.key, self.members = request.key, request.members
        #: In the order of this process's calls.
        self.place = next(_places)


@dataclass(eq=False, repr=False)
class Record:
    #: Its name is unique in the world, which that of a group that torch has split off is not.
    spec: GroupSpec
    #: ``None`` without NCCL, and under the torch engine.
    assignment: Assignment | None = None
    call: Call | None = None
    #: "live", or suspended: "paused" by NCCL, or "closed". In a new process, a group that the
    #: survivors have destroyed is "gone".
    state: str = "live"
    #: How many of its splits could have been built afresh.
    routed_splits: int = 0


class KeptAddress:
    """A key from which the peers of these on-demand groups may still read this rank's address."""

    def __init__(self, store: Store, key: str, groups: list[ProcessGroup]) -> None:
        self.store, self.key, self._groups = store, key, weakref.WeakSet(groups)

    def is_spent(self) -> bool:
        return all(_records[group].state == "closed" for group in self._groups)


_records: weakref.WeakKeyDictionary[ProcessGroup, Record] = weakref.WeakKeyDictionary()


def add(world: World, group: ProcessGroup, record: Record) -> None:
    _records[group] = record
    if own := record.assignment:
        rankgroups._host.record_order(group, own.duplicates.order)
        own.keep(world)
        if own.comm.first_use:
            own.comm.first_use.attach(group)


def is_ours(group: ProcessGroup) -> bool:
    """Whether it is of the C++ module's class, as torch's splits of such a group are too."""
    return loader.is_linked() and rankgroups._host.is_ours(group)


def of(group: ProcessGroup) -> Record | None:
    return _records.get(group)


def comm_of(group: ProcessGroup) -> NcclComm | None:
    record = _records.get(group)
    return record.assignment.comm if record and record.assignment else None


def is_lazy(group: ProcessGroup) -> bool:
    """Whether its NCCL communicator was left to its first use, which may have come since."""
    comm = comm_of(group)
    return comm is not None and comm.first_use is not None
