"""Which groups a suspension takes, in which order, and which it must refuse."""

import copy
from collections.abc import Iterable, Sequence

import torch.distributed as dist
from torch.distributed import ProcessGroup

import rankgroups
from rankgroups import _core
from rankgroups._calls import arguments
from rankgroups._calls.sharing import of_split
from rankgroups._calls.spec import GroupSpec
from rankgroups._calls.world import World
from rankgroups._groups import records
from rankgroups._groups.records import Call, Record
from rankgroups._torch import features
from rankgroups.errors import LayoutError

#: The ranks that make a call, or ``None`` for all; and this rank's groups in it.
Part = tuple[tuple[int, ...] | None, list[ProcessGroup]]


def record(group: ProcessGroup) -> Record:
    found = records.of(group)
    assert found is not None
    return found


def title(group: ProcessGroup) -> str:
    if group is dist.group.WORLD:
        return "the world"
    label = None if group.group_desc == "undefined" else group.group_desc
    return f"group {_core.group_title(label, dist.get_process_group_ranks(group))}"


def ours_among(world: World, groups: Iterable[ProcessGroup]) -> list[ProcessGroup]:
    """In the order in which all ranks connect them."""
    own = list(filter(records.is_ours, groups))
    for group in own:
        if records.of(group) is None:
            records.add(world, group, _of_unrouted_split(world, group))
    own = [group for group in own if record(group).state != "gone"]
    return sorted(own, key=lambda group: record(group).spec.place_in_order())


def _of_unrouted_split(world: World, group: ProcessGroup) -> Record:
    ranks, backend = tuple(dist.get_process_group_ranks(group)), str(dist.get_backend(group))
    native, device = rankgroups._host.communicator_of(group), group.bound_device_id
    spec = GroupSpec(
        f"{_core.group_name(ranks, 0)}_split_{group.group_name}",
        group.group_desc,
        ranks,
        backend,
        features.libraries(backend),
        features.timeout_of(group) or features.default_timeout(backend),
        device=device,
        options=native and copy.copy(features.backend_of(group, device).options),
    )
    request = arguments.for_members(world, ranks, None, backend, None, device, None)
    request.key = spec.name
    assignment = of_split(world, spec, device, native) if native else None
    return Record(spec, assignment, Call(request, [spec]))


def refusal(groups: Iterable[ProcessGroup], call: str, closes: bool) -> LayoutError | None:
    """For the first group that could not be built again as it is. A fake one holds nothing."""
    for group in groups:
        if dist.get_backend(group) != "fake" and (reason := _obstacle(group, closes)):
            return LayoutError(f"{call} cannot take {title(group)}: {reason}")
    return None


def _obstacle(group: ProcessGroup, closes: bool) -> str | None:
    leave_out = "or pass the groups without it"
    if not records.is_ours(group):
        return (
            "torch has built it by itself; route the job and use the native engine (in a routed "
            f"job, routing_report() says why it was left to torch), {leave_out}"
        )
    if record(group).state in ("closed", "gone") or not closes:
        return None
    if features.can_be_renumbered(group) or features.has_been_reconfigured(group):
        return "its members can be changed in place; pass the groups without it"
    if features.has_completion_hooks(group):
        return "it has a hook on the completion of its operations; pass the groups without it"
    if (comm := records.comm_of(group)) is None:
        return None
    if comm.graphs:
        return f"a CUDA graph has captured its operations; delete or reset the graph, {leave_out}"
    if comm.pools:
        return f"memory is registered with it; call deregister_mem_pool, {leave_out}"
    if comm.has_given_pointer:
        return f"the program has taken its communicator's address; pass close=False, {leave_out}"
    return None


def parts(groups: Sequence[ProcessGroup]) -> list[Part]:
    """With the world among them all ranks make one call, and otherwise one for each rank set."""
    if dist.group.WORLD in groups:
        return [(None, list(groups))]
    by_members: dict[tuple[int, ...], list[ProcessGroup]] = {}
    for group in groups:
        by_members.setdefault(tuple(sorted(record(group).spec.ranks)), []).append(group)
    return list(by_members.items())


def series(call: str, members: tuple[int, ...] | None) -> str:
    return f"{call}-{'world' if members is None else _core.group_name(members, 0)}"
