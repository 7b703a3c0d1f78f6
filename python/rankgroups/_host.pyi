from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TypeAlias

import torch
from torch._C._distributed_c10d import Backend, ProcessGroup, Store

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

class Communicator:
    is_whole: bool
    pair_count: int
    groups: int
    memory: int | None
    def can_serve(self, timeout: timedelta, /) -> bool: ...
    def connect(self) -> None: ...

def is_ours(group: ProcessGroup, /) -> bool: ...
def tally_of(group: ProcessGroup, /) -> Tally: ...
def communicator_of(group: ProcessGroup, /) -> Communicator | None: ...
def record_order(group: ProcessGroup, order: Order, /) -> None: ...
def free_memory(device: torch.device, /) -> int | None: ...
def bar(group: ProcessGroup, reason: str | None, /) -> None: ...
def was_refused(group: ProcessGroup, /) -> bool: ...
def is_called(group: ProcessGroup, /) -> bool: ...
def is_idle(group: ProcessGroup, /) -> bool: ...
def finish_transfers(group: ProcessGroup, /) -> None: ...
def cut_gloo(group: ProcessGroup, reason: str, /) -> None: ...
def cut(groups: Sequence[ProcessGroup], reason: str, /) -> None: ...
def release(group: ProcessGroup, /) -> object: ...
def close_all(released: Sequence[object], aborts: bool, /) -> None: ...
def take_over(group: ProcessGroup, fresh: ProcessGroup, takes_store: bool, /) -> None: ...
def warm_up(group: ProcessGroup, device: torch.device, /) -> None: ...

NcclFields: TypeAlias = tuple[
    object,  # what makes the backend
    timedelta,  # how long to wait for its ids
    bool,  # whether it is lazy
    tuple[Callable[[int, str], Store], int] | None,  # the roll call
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

def build_unchecked(
    group: GroupFields, store: Store, interfaces: Sequence[str], timeout: timedelta, /
) -> tuple[ProcessGroup, bool]:
    """Also returns whether the thread must never end."""
