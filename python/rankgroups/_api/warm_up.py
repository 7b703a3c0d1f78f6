"""``warm_up``: lazy communicators connected now."""

import torch
from torch.distributed import ProcessGroup

from rankgroups._api import chosen
from rankgroups._build.loader import host
from rankgroups._calls.sharing import Communicator
from rankgroups._groups import records
from rankgroups._recovery import startup
from rankgroups._torch import devices


def warm_up(groups: chosen.Chosen = None) -> None:
    """Connects lazy NCCL communicators, and runs one small collective on each.

    All their members call it. A member that does not is named, as at a first use.

    Args:
        groups: Process groups, ``CommGroup``s or labels. By default the world and all its groups.
    """
    world, found = chosen.resolve(groups, "warm_up")
    startup.join(world, "called warm_up")
    waiting: dict[Communicator, ProcessGroup] = {}
    for group in records.ours_among(world, found):
        comm = records.comm_of(group)
        if comm and comm.is_lazy and not (comm.native.is_whole and comm.native.groups):
            waiting.setdefault(comm, group)
    for group in waiting.values():
        device = group.bound_device_id or devices.choose(torch.device("cuda"), world.rank)
        host.warm_up(group, device)
