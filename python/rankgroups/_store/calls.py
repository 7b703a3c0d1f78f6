"""Small helpers over torch's stores."""

from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import Store

#: ``(numeric host, port, serve, listening descriptor, timeout)``
OpenStore = Callable[[str, int, bool, int | None, timedelta], Store]


def open_stock_store(host: str, port: int, serve: bool, fd: int | None, limit: timedelta) -> Store:
    return dist.TCPStore(
        host,
        port,
        None,
        serve,
        limit,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=fd,
    )


def root_store(store: Store) -> Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def peek(store: Store, key: str) -> bytes | None:
    """Reads a key that may be absent, in one round trip: it swaps a marker for itself."""
    value = store.compare_set(key, "absent", "absent")
    return None if value == b"absent" else value
