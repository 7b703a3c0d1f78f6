"""``close=False``: NCCL frees most of a communicator's memory, and keeps its connections."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ProcessGroup

import rankgroups
from rankgroups._calls.background import NoAnswer, by_deadline
from rankgroups._calls.sharing import NcclComm
from rankgroups._core import Clock
from rankgroups._groups import records
from rankgroups._groups.suspension.choice import record, title
from rankgroups._torch import devices, features, registry
from rankgroups.errors import Error, LayoutError

_GPU = torch.device("cuda")


def refusal(groups: list[ProcessGroup]) -> LayoutError | None:
    on_nccl = [group for group in groups if records.comm_of(group)]
    if not on_nccl:
        reason = "none of these groups has NCCL"
    elif not features.nccl_can_suspend():
        reason = "it needs NCCL 2.29.7 or later, under a torch whose NCCL class has suspend()"
    elif sharing := [g for g in on_nccl if features.shares_resources(record(g).spec.options)]:
        reason = f"NCCL refuses it for {title(sharing[0])}, which shares resources with its splits"
    else:
        return None
    return LayoutError(f"close=False asks for NCCL's own suspend, but {reason}; leave it out")


def _comms(groups: list[ProcessGroup]) -> dict[NcclComm, ProcessGroup]:
    """In an order that all ranks share, since NCCL's suspend and resume contain barriers."""
    return {comm: group for group in groups if (comm := records.comm_of(group))}


def suspend(groups: list[ProcessGroup], clock: Clock) -> None:
    for group in groups:
        record(group).state = "paused"
    live = [g for g in registry.all_groups() if (own := records.of(g)) and own.state == "live"]
    in_use = _comms(live)

    def pause(backend: Any) -> None:
        # It ends after the work that came before.
        backend.barrier().wait()
        backend.suspend()

    for comm, group in _comms(groups).items():
        if comm.native.is_whole and comm not in in_use and not comm.is_paused:
            _run(pause, group, clock)
            comm.is_paused = True


def resume(groups: list[ProcessGroup], clock: Clock) -> None:
    for comm, group in _comms(groups).items():
        if comm.is_paused:
            _run(lambda backend: backend.resume(), group, clock)
            comm.is_paused = False
    for group in groups:
        record(group).state = "live"
        rankgroups._host.bar(group, None)


def _run(action: Callable[[Any], None], group: ProcessGroup, clock: Clock) -> None:
    device = group.bound_device_id or devices.chosen_accelerator() or devices.CPU

    def work() -> None:
        devices.select(device)
        action(features.backend_of(group, _GPU))

    try:
        by_deadline(work, clock)
    except NoAnswer:
        raise Error(
            f"NCCL did not suspend or resume {title(group)} within {clock.timeout:g} s, although "
            "all its members had come; call abort, and then resume"
        ) from None
