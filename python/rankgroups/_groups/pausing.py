"""``close=False``: NCCL frees most of a communicator's memory, and keeps its connections."""

from torch.distributed import ProcessGroup

from rankgroups._build.loader import host
from rankgroups._calls.aborts import AbortCheck
from rankgroups._calls.world import World
from rankgroups._core import Clock
from rankgroups._groups import ending, records
from rankgroups._torch import registry
from rankgroups.errors import Error


def refuse_operations(groups: list[ProcessGroup]) -> None:
    for group in groups:
        host.pause(group, ending.refusal(group, "suspended"))


def pause(world: World, groups: list[ProcessGroup], clock: Clock, check: AbortCheck) -> None:
    live = [group for group in registry.all_groups() if not records.is_suspended(group)]
    in_use = set(map(records.comm_of, live))
    _set_paused(world, [g for g in groups if records.comm_of(g) not in in_use], True, clock, check)


def wake(world: World, groups: list[ProcessGroup], clock: Clock, check: AbortCheck) -> None:
    _set_paused(world, groups, False, clock, check)
    for group in groups:
        registry.forget_batch(group)
        host.wake(group)


def _set_paused(
    world: World, groups: list[ProcessGroup], is_paused: bool, clock: Clock, check: AbortCheck
) -> None:
    """Takes the groups in the order that all ranks share, since each step waits for the members."""
    try:
        for group in groups:
            if (comm := records.comm_of(group)) is None or host.state(group) != "paused":
                continue
            if not ending.await_job(comm.native.set_paused(is_paused), clock, check):
                raise Error(
                    f"NCCL did not suspend or resume {records.title(group)} within "
                    f"{clock.timeout:g} s, although all its members had come. The groups have "
                    "been aborted; call resume on all members"
                )
    except BaseException:
        # Nothing shows how far NCCL has come.
        ending.abort(world, groups)
        raise
