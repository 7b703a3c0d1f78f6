"""Small helpers over torch's stores."""

from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import Store


def open_tcp_store(
    address: str,
    port: int,
    serve: bool,
    listener: int | None,
    timeout: timedelta,
    use_libuv: bool = True,
    counted: bool = False,
) -> Store:
    """A server takes over ``listener``. A ``counted`` client tells its server that it came."""
    return dist.TCPStore(
        address,
        port,
        1 if counted else None,
        serve,
        timeout,
        wait_for_workers=counted,
        multi_tenant=True,
        master_listen_fd=listener,
        use_libuv=use_libuv,
    )


def open_file_store(path: str, world_size: int) -> Store:
    return dist.FileStore(path, world_size)


def under(prefix: str | None, store: Store) -> Store:
    return store if prefix is None else dist.PrefixStore(prefix, store)


def root_store(store: Store) -> Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def another_connection(store: Store) -> Store:
    """A blocked TCPStore call holds its connection's lock. Other stores need no second."""
    return store.clone() if isinstance(root_store(store), dist.TCPStore) else store


def kind_of(root: Store) -> str:
    """As the driver's ``StoreKind``."""
    if isinstance(root, dist.TCPStore):
        return "tcp"
    return "local" if isinstance(root, (dist.FileStore, dist.HashStore)) else "custom"


def peek(store: Store, key: str) -> bytes | None:
    """Reads a key that may be absent, in one round trip: it swaps a marker for itself."""
    value = store.compare_set(key, "absent", "absent")
    return None if value == b"absent" else value


def missing_method(store: Store) -> str | None:
    """Something that the check-in needs, and that a store written in Python need not have."""
    if type(root_store(store)) in (dist.TCPStore, dist.FileStore, dist.HashStore):
        return None
    # Through C++, as the check-in calls it.
    inner, key = dist.PrefixStore("rankgroups", store), "probe"
    trials: dict[str, Callable[[], object]] = {
        "compare_set": lambda: peek(inner, key),
        "check": lambda: inner.check([key]),
        "delete_key": lambda: inner.delete_key(key),
    }
    for name, trial in trials.items():
        try:
            trial()
        except (RuntimeError, TypeError):
            return name
    return None
