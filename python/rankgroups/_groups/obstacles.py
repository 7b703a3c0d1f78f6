"""Why a group cannot be suspended, paused or resumed."""

from collections.abc import Callable, Iterable

from torch.distributed import ProcessGroup

from rankgroups._build.loader import host
from rankgroups._groups import ending, records
from rankgroups._torch import features, nccl_features, registry
from rankgroups.errors import LayoutError

_LEAVE_OUT = "pass the groups without it"


def require_none(
    call: str, groups: Iterable[ProcessGroup], obstacle: Callable[[ProcessGroup], str | None]
) -> None:
    for group in groups:
        # A fake group holds nothing.
        if registry.backend_of(group) != "fake" and (reason := obstacle(group)):
            raise LayoutError(f"{call} cannot take {records.title(group)}: {reason}")


def to_pausing(group: ProcessGroup) -> str | None:
    if not records.is_ours(group):
        return (
            f"torch has built it by itself, under the name {group.group_name!r}; route the job and "
            "use the native engine (in a routed job, routing_report() says why it was left to "
            f"torch), or {_LEAVE_OUT}"
        )
    return None


def to_closing(group: ProcessGroup) -> str | None:
    if not records.is_ours(group) or host.state(group) == "released":
        return to_pausing(group)
    if features.has_been_reconfigured(group) or features.can_be_renumbered(group):
        return f"its members can be changed in place; {_LEAVE_OUT}"
    if features.has_completion_hooks(group):
        return f"it has a hook on the completion of its operations; {_LEAVE_OUT}"
    return _raw_use(group, "pass close=False")


def to_resuming(group: ProcessGroup) -> str | None:
    if group in ending.aborted_foreign:
        return (
            f"torch has built it by itself, under the name {group.group_name!r}, and it has been "
            f"aborted; destroy it and make it again after the resume, or {_LEAVE_OUT}"
        )
    if not records.is_ours(group) or host.state(group) in ("live", "paused"):
        return None
    if host.has_backends(group):
        return "a thread is still blocked in it; end this process if that thread is stuck"
    if getattr(records.of(group).spec.options, "enable_reconfigure", False):
        return f"its members can be changed in place; destroy it, or {_LEAVE_OUT}"
    return _raw_use(group, "destroy the group and make it again after the resume")


def _raw_use(group: ProcessGroup, cure_for_a_pointer: str) -> str | None:
    """Says what could still reach its NCCL communicator once that has been freed."""
    if (comm := records.comm_of(group)) is None:
        return None
    if comm.graphs:
        return (
            f"a CUDA graph has captured its operations; delete or reset the graph, or {_LEAVE_OUT}"
        )
    if comm.pools:
        cure = f"call deregister_mem_pool on the backend that took it, or {_LEAVE_OUT}"
        return f"memory is registered with it; {cure}"
    if comm.symmetric_memory:
        return f"symmetric memory uses its communicator; delete those tensors, or {_LEAVE_OUT}"
    if comm.has_given_pointer:
        cure = f"{cure_for_a_pointer}, or {_LEAVE_OUT}"
        return f"the program has taken its communicator's address; {cure}"
    return None


def require_nccl_can_pause(groups: list[ProcessGroup]) -> None:
    on_nccl = [record for record in map(records.of, groups) if record.comm]
    variables = [own.comm.native.environment or {} for own in on_nccl if own.comm]
    if not on_nccl:
        reason = "none of these groups has NCCL"
    elif not nccl_features.nccl_can_suspend():
        reason = "it needs NCCL 2.29.7 or later, under a torch whose NCCL class has suspend()"
    elif sharing := [
        own.spec for own in on_nccl if nccl_features.shares_resources(own.spec.options)
    ]:
        reason = f"NCCL refuses it for {sharing[0].title}, which shares resources with its splits"
    elif any(own.get(b"NCCL_CUMEM_ENABLE") == b"0" for own in variables):
        reason = "that frees nothing under NCCL_CUMEM_ENABLE=0"
    else:
        return
    raise LayoutError(f"close=False asks for NCCL's own suspend, but {reason}; leave it out")
