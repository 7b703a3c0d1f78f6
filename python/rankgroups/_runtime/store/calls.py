"""Small helpers over torch's stores."""

from collections.abc import Callable
from datetime import timedelta
from typing import Protocol

import torch.distributed as dist
from torch.distributed import Store

#: For waits that a deadline of ours ends, however long this process is paused in them.
ENDLESS = timedelta(days=20)


class OpenStore(Protocol):
    def __call__(
        self,
        address: str,
        port: int,
        serve: bool,
        listener: int | None,
        timeout: timedelta,
        use_libuv: bool,
        counted: bool,
        /,
    ) -> Store:
        """A server takes over ``listener``. A ``counted`` client tells its server that it came."""


def open_stock_store(
    address: str,
    port: int,
    serve: bool,
    listener: int | None,
    timeout: timedelta,
    use_libuv: bool = True,
    counted: bool = False,
) -> Store:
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


def root_store(store: Store) -> Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def another_connection(store: Store) -> Store:
    """A blocked TCPStore call holds its connection's lock. Other stores need no second."""
    return store.clone() if isinstance(root_store(store), dist.TCPStore) else store


def may_block(store: Store) -> bool:
    """Whether a blocked call leaves us a way to make others. A store of the program's own may
    pass them all to one TCPStore.
    """
    return isinstance(root_store(store), (dist.TCPStore, dist.FileStore, dist.HashStore))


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
