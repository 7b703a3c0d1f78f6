"""``warm_up``: lazy communicators connected now."""

import torch

import rankgroups
from rankgroups._api import chosen
from rankgroups._groups import records
from rankgroups._torch import devices


def warm_up(groups: chosen.Chosen = None) -> None:
    """Connects lazy NCCL communicators, and runs one small collective on each.

    All their members call it. A member that does not is named, as at a first use.

    Args:
        groups: Process groups, ``CommGroup``s or labels. By default the world and all its groups.
    """
    world, found = chosen.resolve(groups, "warm_up")
    waiting = {}
    for group in found:
        comm = records.comm_of(group)
        if comm and comm.first_use and not (comm.native.is_whole and comm.native.groups):
            waiting[comm.first_use.spec.place_in_order()] = group
    for _, group in sorted(waiting.items()):
        device = group.bound_device_id or devices.choose(torch.device("cuda"), world.rank)
        rankgroups._host.warm_up(group, device)
