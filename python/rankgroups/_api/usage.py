"""``usage``: what this rank's groups have cost, and how much it has used them."""

from dataclasses import dataclass

import torch.distributed as dist
from torch.distributed import ProcessGroup

from rankgroups._build.loader import host
from rankgroups._calls.sharing import Communicator
from rankgroups._groups import records
from rankgroups._layout import selection
from rankgroups._torch import features, registry
from rankgroups.errors import LayoutError


@dataclass(frozen=True)
class GroupUsage:
    """One process group."""

    name: str
    #: What ``lazy``, ``share`` and ``warm_up`` know it by.
    label: str
    ranks: tuple[int, ...]
    backend: str
    #: ``False`` while a lazy NCCL communicator awaits its first use, and while it is suspended.
    connected: bool
    #: Collectives, sends and receives.
    operations: int
    #: The bytes of device memory that its NCCL init took, where they could be read.
    memory: int | None = None
    #: The name of the group whose NCCL communicator it has, if that is another's.
    shares: str | None = None
    suspended: bool = False

    @property
    def between_jobs(self) -> bool:
        """Whether ``connect_group`` or SGLang's way of doing the same has made it."""
        return registry.reaches_another_job(self.group)

    @property
    def group(self) -> ProcessGroup:
        """The group itself, which this record does not keep alive."""
        for group in registry.all_groups():
            if group.group_name == self.name:
                return group
        raise LayoutError(f"the group {self.label!r} has been destroyed; call usage() again")


def usage() -> tuple[GroupUsage, ...]:
    """This rank's groups, in the order made."""
    holders: dict[Communicator, str] = {}
    return tuple(_usage_of(group, holders) for group in registry.all_groups())


def label_of(group: ProcessGroup) -> str:
    if record := records.find(group):
        return record.spec.handle
    if group is dist.group.WORLD:
        return selection.WORLD
    return group.group_name if group.group_desc == "undefined" else group.group_desc


def _usage_of(group: ProcessGroup, holders: dict[Communicator, str]) -> GroupUsage:
    """``holders`` gathers the first group of each communicator."""
    name, backend = group.group_name, str(dist.get_backend(group))
    heading = name, label_of(group), tuple(dist.get_process_group_ranks(group)), backend
    if records.is_ours(group):
        operations = host.tally_of(group).operations
    else:
        operations = sum(map(features.sequence_number, features.distinct_backends(group)))
    if records.is_suspended(group):
        return GroupUsage(*heading, False, operations, suspended=True)
    if (comm := records.comm_of(group)) and comm.is_lazy:
        connected = comm.is_connected
    else:
        connected = all(map(features.has_connected, features.distinct_backends(group)))
    if comm and holders.setdefault(comm, name) != name:
        return GroupUsage(*heading, connected, operations, shares=holders[comm])
    return GroupUsage(*heading, connected, operations, comm.native.memory if comm else None)
