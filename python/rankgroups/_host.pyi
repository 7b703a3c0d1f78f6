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

#: The fields of the C++'s ``NcclSpec``, in order.
NcclFields: TypeAlias = tuple[
    object, timedelta, bool, tuple[Callable[[int, str], Store], int] | None, bool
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
