"""Notices uses of an NCCL communicator that do not pass through its groups.

A lazy one must connect for them, and one that they may still reach must not be freed.
"""

import weakref
from typing import Any

import torch

import rankgroups
from rankgroups._calls.sharing import NcclComm
from rankgroups._groups import records
from rankgroups._torch import features, patches, registry

# For each graph that is being captured, how many operations each group had run before.
_capturing: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()


def watch() -> None:
    patches.before_methods(features.nccl_class(), _on_backend, patches.RAW_USES)
    patches.before_methods(torch.cuda.CUDAGraph, _on_graph, patches.CAPTURES)


def connect_before_split(parent: Any) -> None:
    if (comm := records.comm_of(parent)) and comm.first_use:
        comm.native.connect()


def _comms() -> dict[Any, NcclComm]:
    return {group: comm for group in registry.all_groups() if (comm := records.comm_of(group))}


def _on_backend(method: str, backend: Any, *arguments: Any) -> None:
    pools = {each.id for each in arguments if isinstance(each, torch.cuda.MemPool)}
    for comm in {c for group, c in _comms().items() if backend in features.backends_of(group)}:
        comm.native.connect()
        if method == "register_mem_pool":
            comm.pools |= pools
        elif method == "deregister_mem_pool":
            comm.pools -= pools
        else:
            comm.has_given_pointer = True


def _on_graph(method: str, graph: Any, *_: Any) -> None:
    comms = _comms()
    counts = {group.group_name: rankgroups._host.tally_of(group).on_nccl for group in comms}
    if method == "capture_begin":
        _capturing[graph] = counts
    elif method == "capture_end":
        before = _capturing.pop(graph, counts)
        for group, comm in comms.items():
            if counts[group.group_name] != before.get(group.group_name, 0):
                comm.graphs.add(graph)
    else:
        for comm in comms.values():
            comm.graphs.discard(graph)
