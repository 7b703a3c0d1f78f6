"""Notices uses of an NCCL communicator that do not pass through its groups.

A lazy one must connect for them, and one that they may still reach must not be freed.
"""

import weakref
from typing import Any

import torch
from torch.distributed import ProcessGroup

from rankgroups._build.loader import host
from rankgroups._calls.sharing import Communicator
from rankgroups._groups import ending, records
from rankgroups._torch import features, nccl_features, patches, registry

# For each graph that is being captured, how many operations each group had run before.
_capturing: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()


def watch() -> None:
    nccl = nccl_features.nccl_class()
    patches.before_methods(nccl, _on_pointer, ("_comm_ptr", "comm_ptr"))
    patches.before_methods(nccl, _on_pool, ("register_mem_pool", "deregister_mem_pool"))
    patches.before_methods(nccl, _on_end, ("abort", "shutdown", "_shutdown"))
    captures = "capture_begin", "capture_end", "capture_end_pre", "reset"
    patches.before_methods(torch.cuda.CUDAGraph, _on_graph, captures)
    patches.before_methods(nccl_features.symmetric_memory(), _on_symmetric_memory, ("rendezvous",))


def connect_before_split(parent: Any) -> None:
    if records.is_lazy(parent):
        host.connect(parent)


def _comms() -> dict[ProcessGroup, Communicator]:
    return {group: comm for group in registry.all_groups() if (comm := records.comm_of(group))}


def _holders(backend: object) -> dict[ProcessGroup, Communicator]:
    return {g: comm for g, comm in _comms().items() if backend in features.backends_of(g)}


def _use(group: ProcessGroup) -> None:
    records.of(group).raw_uses += 1
    if host.state(group) == "live":
        host.connect(group)


def _on_pointer(_method: str, backend: object) -> None:
    for group, comm in _holders(backend).items():
        _use(group)
        comm.has_given_pointer = True


def _on_pool(method: str, backend: object, *arguments: Any) -> bool:
    """Returns true in place of torch's error for a pool that an abort has deregistered already."""
    pools = {each.id for each in arguments if isinstance(each, torch.cuda.MemPool)}
    if method == "register_mem_pool":
        for group, comm in _holders(backend).items():
            _use(group)
            comm.pools, comm.pools_backend = comm.pools | pools, backend
        return False
    for comm in _comms().values():
        if comm.pools_backend is backend:
            comm.pools -= pools
            comm.pools_backend = backend if comm.pools else None
            return not comm.native.groups
    return False


def _on_end(method: str, backend: object) -> bool:
    """Ends a backend through its communicator, which does so once and with its pairs."""
    for group in _holders(backend):
        if method == "abort":
            ending.announce_abort([group])
        host.end_communicator(group, method == "abort")
        return True
    return False


def _on_symmetric_memory(_method: str, *arguments: Any) -> None:
    tensor = next(each for each in arguments if isinstance(each, torch.Tensor))
    if nccl_features.symmetric_memory().get_backend(tensor.device) != "NCCL":
        return
    names = {each for each in arguments if isinstance(each, str)}
    for group in filter(records.is_ours, registry.all_groups()):
        if group.group_name in names:
            # This raises if the group is suspended.
            host.connect(group)
            if comm := records.comm_of(group):
                _use(group)
                comm.symmetric_memory.add(tensor.untyped_storage())


def _on_graph(method: str, graph: Any, *_: Any) -> None:
    comms = _comms()
    counts = {str(group.group_name): host.tally_of(group).on_nccl for group in comms}
    if method == "capture_begin":
        _capturing[graph] = counts
    elif method == "reset":
        for comm in comms.values():
            comm.graphs.discard(graph)
    else:
        before = _capturing.pop(graph, counts)
        for group, comm in comms.items():
            if counts[group.group_name] != before.get(group.group_name, 0):
                comm.graphs.add(graph)
