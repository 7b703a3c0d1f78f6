"""``confirm``: wait for the device, look for errors, and agree with the other members."""

from datetime import timedelta

import torch
from torch.distributed import ProcessGroup

from rankgroups import _core
from rankgroups._build.loader import host
from rankgroups._core import Clock
from rankgroups._groups import ending, records
from rankgroups._recovery import links
from rankgroups._recovery.links import Links
from rankgroups._torch import devices, features, registry

#: How many confirmations this process has seen succeed.
count = 0


def confirm(own: Links, groups: list[ProcessGroup], clock: Clock) -> None:
    global count
    native = own.open("confirm", clock)
    native.begin()
    waits = [host.await_device(device) for device in _devices(groups)]
    poll = timedelta(seconds=_core.seconds("signal_poll"))

    def is_ready() -> bool:
        if not all(wait.wait(poll) for wait in waits):
            return False
        for group in filter(ending.has_failed, groups):
            links.report_failed(native, group)
        return True

    try:
        links.agree(native, clock, is_ready)
    except BaseException as error:
        own.report(error)
        # Under a watch they stay as they are until a resume.
        if not own.watchers:
            own.close()
        raise
    count += 1


def await_devices(groups: list[ProcessGroup], clock: Clock) -> bool:
    """Returns whether their GPUs have finished all work by the deadline."""
    return all(ending.await_job(host.await_device(own), clock) for own in _devices(groups))


def _devices(groups: list[ProcessGroup]) -> set[torch.device]:
    found = set()
    for group in groups:
        if comm := records.comm_of(group):
            found.add(comm.native.device)
        elif not records.is_ours(group) and features.uses_nccl(registry.backend_of(group)):
            found.add(group.bound_device_id or devices.chosen_accelerator())
    return set(filter(None, found))
