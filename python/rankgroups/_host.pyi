from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Literal, TypeAlias

import torch
from torch._C._distributed_c10d import Backend, ProcessGroup, Store

from rankgroups._core import FirstUse

#: What the Rust driver calls.
functions: object

class Served:
    def __init__(
        self, bindings: Sequence[tuple[torch.device, ProcessGroup.BackendType]], /
    ) -> None: ...

class Tally:
    operations: int
    on_nccl: int
    transfers: int
    splits: int
    was_aborted: bool
    opened: int
    closed: int

class Order:
    groups: int
    digest: int
    has_overlapped: bool

class Job:
    def wait(self, timeout: timedelta, /) -> bool: ...

class Communicator:
    is_whole: bool
    is_paused: bool
    has_failed: bool
    is_coalescing: bool
    pair_count: int
    groups: int
    device: torch.device | None
    environment: dict[bytes, bytes] | None
    memory: int | None
    def __init__(self, environment: dict[bytes, bytes] | None, /) -> None: ...
    def can_serve(self, timeout: timedelta, /) -> bool: ...
    def delete_keys(self) -> None: ...
    def set_paused(self, is_paused: bool, /) -> Job: ...

def nccl_environment() -> dict[bytes, bytes]: ...
def free_memory(device: torch.device, /) -> int | None: ...
def await_device(device: torch.device, /) -> Job: ...
def abort_foreign(group: ProcessGroup, reason: str, /) -> Job: ...
def abandon_batches() -> None: ...
def is_starting_an_operation() -> bool: ...
def is_ours(group: ProcessGroup, /) -> bool: ...

# csrc/group/group.h describes the following, as methods of a group.
def state(group: ProcessGroup, /) -> Literal["live", "paused", "ended", "released"]: ...
def tally_of(group: ProcessGroup, /) -> Tally: ...
def communicator_of(group: ProcessGroup, /) -> Communicator | None: ...
def record_order(group: ProcessGroup, order: Order, /) -> None: ...
def set_store(group: ProcessGroup, store: Store, /) -> None: ...
def connect(group: ProcessGroup, /) -> None: ...
def warm_up(group: ProcessGroup, device: torch.device, /) -> None: ...
def pause(group: ProcessGroup, reason: str, /) -> bool: ...
def wake(group: ProcessGroup, /) -> bool: ...
def release(group: ProcessGroup, reason: str, aborts: bool, /) -> bool: ...
def has_failed(group: ProcessGroup) -> bool: ...
def is_called(group: ProcessGroup, /) -> bool: ...
def has_backends(group: ProcessGroup, /) -> bool: ...
def finish_on_gloo(group: ProcessGroup, timeout: timedelta, /) -> bool: ...
def cut_gloo(group: ProcessGroup, reason: str, /) -> None: ...
def end_communicator(group: ProcessGroup, aborts: bool, /) -> None: ...
def end_backends(group: ProcessGroup, aborts: bool, after: Job | None, /) -> Job: ...
def drop_backends(group: ProcessGroup, /) -> Job: ...
def take_over(group: ProcessGroup, fresh: ProcessGroup, /) -> None: ...

NcclFields: TypeAlias = tuple[
    object,  # what makes the backend
    timedelta,  # how long to wait for its ids
    bool,  # whether it is lazy
    FirstUse | None,
    torch.device | None,  # where a lazy one is to connect now
    bool,  # whether its class must not be told its device
    Communicator,
    bool,  # whether that is an earlier group's
    bool,  # whether torch would have connected it at once
    str,  # what members must agree on
]
GroupFields: TypeAlias = tuple[
    str,  # name
    str,  # description
    Sequence[int],  # ranks
    int,  # this rank's index
    timedelta,  # timeout
    bool,  # whether gloo connects on demand
    Served,
    torch.device | None,
    NcclFields | None,
    Callable[[Backend, str, Store, timedelta], Backend] | None,  # torch's checking wrapper
]

class Builder:
    def __init__(
        self,
        groups: Sequence[GroupFields],
        interfaces: Sequence[str],
        shares_device: bool,
        is_known_gloo: bool,
        current_device: torch.device | None,
        /,
    ) -> None: ...
    def take_groups(self) -> list[ProcessGroup]: ...
    def cancel(self) -> None: ...

def build_released(
    group: GroupFields, store: Store, reason: str, before_use: Callable[[], None] | None, /
) -> ProcessGroup: ...
def build_unchecked(
    group: GroupFields, store: Store, interfaces: Sequence[str], timeout: timedelta, /
) -> tuple[ProcessGroup, bool]:
    """Also returns whether the thread must never end."""
