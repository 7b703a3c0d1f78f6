from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
from torch._C._distributed_c10d import Backend, ProcessGroup, Store

class Batch:
    def __init__(
        self,
        specs: Sequence[tuple[str, Sequence[int], int, bool, timedelta]],
        interfaces: Sequence[str],
        address: str,
        share_device: bool,
        /,
    ) -> None:
        """A spec is a name, the ranks, this one's index, whether on demand, and the timeout."""
    def bundles(self) -> tuple[bytes, bytes]: ...
    def connect(
        self, bundles: Sequence[bytes], store: Store, where: str, later_prefix: str, /
    ) -> list[Backend]: ...
    def cancel(self) -> None: ...
    def stray_keys(self) -> list[str]: ...

class Served:
    def __init__(
        self, bindings: Sequence[tuple[torch.device, ProcessGroup.BackendType, str]], /
    ) -> None: ...

def assemble(
    store: Store,
    name: str,
    description: str,
    served: Served,
    backends: dict[str, Backend],
    device: torch.device | None,
    connect: bool,
    /,
) -> ProcessGroup: ...
def bind_unconnected(group: ProcessGroup, device: torch.device, /) -> None: ...
def gloo_without_exchange(
    store: Store,
    rank: int,
    size: int,
    interfaces: Sequence[str],
    lazy: bool,
    patience: timedelta,
    timeout: timedelta,
    /,
) -> Backend: ...
def set_store(backend: Backend, store: Store, /) -> None: ...
def id_store(home: Store, index: int, patience: timedelta, ids: Store, /) -> Store: ...
def lazy_id_store(
    home: Store, index: int, patience: timedelta, meet: Callable[[int, str], Store], token: int, /
) -> Store: ...
def open_store(
    host: str,
    port: int,
    serve: bool,
    listen_fd: int | None,
    timeout: timedelta,
    use_libuv: bool,
    counted: bool,
    /,
) -> Store: ...
