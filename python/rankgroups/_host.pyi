from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
from torch._C._distributed_c10d import Backend, ProcessGroup, Store

class GlooSpec:
    def __init__(
        self, name: str, ranks: Sequence[int], index: int, on_demand: bool, timeout: timedelta, /
    ) -> None: ...

class Listen:
    def __init__(self, interfaces: Sequence[str], address: str, /) -> None: ...

class Remote:
    def __init__(self, store: Store, where: str, later_prefix: str, /) -> None: ...

class Batch:
    def __init__(
        self, specs: Sequence[GlooSpec], listen: Listen, share_device: bool, /
    ) -> None: ...
    def bundle(self, later: bool, /) -> bytes: ...
    def connect(self, bundles: Sequence[bytes], remote: Remote, /) -> list[Backend]: ...
    def cancel(self) -> None: ...
    def stray_keys(self) -> list[str]: ...

def assemble(
    store: Store,
    name: str,
    description: str,
    bindings: Sequence[tuple[torch.device, ProcessGroup.BackendType, Backend]],
    device: torch.device | None,
    connect: bool,
    /,
) -> ProcessGroup: ...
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
