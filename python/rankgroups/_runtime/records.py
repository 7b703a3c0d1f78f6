"""What is known of each group that rankgroups has built, or has had torch split off."""

import weakref
from typing import NamedTuple

from torch.distributed import ProcessGroup

import rankgroups
from rankgroups._runtime.communicator import Communicator
from rankgroups._runtime.sharing import Assignment, NcclComm
from rankgroups._runtime.world import World


class Record(NamedTuple):
    spec: Communicator
    #: ``None`` without NCCL, and under the torch engine.
    assignment: Assignment | None = None


_records: weakref.WeakKeyDictionary[ProcessGroup, Record] = weakref.WeakKeyDictionary()


def add(world: World, group: ProcessGroup, record: Record) -> None:
    _records[group] = record
    if own := record.assignment:
        rankgroups._host.record_order(group, own.duplicates.order)
        own.keep(world)
        if own.comm.first_use:
            own.comm.first_use.attach(group)


def of(group: ProcessGroup) -> Record | None:
    return _records.get(group)


def comm_of(group: ProcessGroup) -> NcclComm | None:
    record = _records.get(group)
    return record.assignment.comm if record and record.assignment else None


def is_lazy(group: ProcessGroup) -> bool:
    """Whether its NCCL communicator was left to its first use, which may have come since."""
    comm = comm_of(group)
    return comm is not None and comm.first_use is not None
