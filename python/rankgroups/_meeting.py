"""The store that ranks meet in, and what it tells about where this process is."""

import contextlib
import errno
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import Store

from rankgroups import _network
from rankgroups._clock import Clock
from rankgroups._rendezvous import Endpoint, FileEndpoint, TcpEndpoint
from rankgroups.errors import Error, PeerFailed, StartupTimeout

#: ``(numeric host, port, serve, listening descriptor, timeout)``
OpenStore = Callable[[str, int, bool, int | None, timedelta], Store]

_log = logging.getLogger("rankgroups")


@dataclass(frozen=True)
class Whereabouts:
    """What peers are told about this process."""

    host: str
    pid: int
    #: Where gloo listens; empty if GLOO_SOCKET_IFNAME or torch decides.
    address: str
    on_loopback: bool
    #: The store's address, if it was reached over a network.
    store_address: str | None
    store: str
    hosts_store: bool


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


class Meeting:
    """A store, which this object opens itself if it is given an endpoint."""

    def __init__(self, source: Endpoint | Store, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self._store = source if isinstance(source, Store) else None
        self._endpoint = None if isinstance(source, Store) else source
        self._closed = False
        #: The numeric address at which the store was reached, if it has one.
        self._address: str | None = None
        self._source: str | None = None
        self.where = _describe(source)

    @property
    def store(self) -> Store:
        assert self._store is not None
        return self._store

    @property
    def rank_0_serves(self) -> bool:
        """Whether the store is one that rank 0 opened for this job."""
        return isinstance(self._endpoint, TcpEndpoint) and not self._endpoint.agent

    def open(self, opener: OpenStore, timeout: timedelta, clock: Clock) -> None:
        if self._store is not None:
            return
        endpoint, self._closed = self._endpoint, False
        if isinstance(endpoint, FileEndpoint):
            self._store = dist.FileStore(endpoint.path, self._world_size)
        elif isinstance(endpoint, TcpEndpoint):
            self._store = self._open_in_time(endpoint, opener, clock)
        self.store.set_timeout(timeout)

    def close(self) -> None:
        self._store, self._closed = None, True

    def move_to(self, store: Store) -> None:
        """Later calls meet in a view of the same store."""
        self._store = store

    def rebind(self, address: str) -> bool:
        """Takes ``address`` as the store's, if this process reached it over loopback."""
        if self._source and _network.is_loopback(self._source):
            self._address, self._source = address, _network.source_for(address)
        return not (self._source and _network.is_loopback(self._source))

    def whereabouts(self, chooses_address: bool) -> Whereabouts:
        address = self._local_address() if chooses_address else ""
        remote = self._address is not None and not _network.is_loopback(self._address)
        agent = isinstance(self._endpoint, TcpEndpoint) and self._endpoint.agent
        return Whereabouts(
            host=socket.gethostname(),
            pid=os.getpid(),
            address=address,
            on_loopback=bool(address) and _network.is_loopback(address),
            store_address=self._address if remote else None,
            store=self.where,
            hosts_store=self._rank == 0 and not agent,
        )

    def lost(self, cause: str) -> PeerFailed:
        host = " on rank 0's host" if self.rank_0_serves else ""
        return PeerFailed(
            f"rank {self._rank} lost the store at {self.where}{host}: {cause}\n"
            "  The process that serves it (rank 0, or torchrun's agent) has exited, is stopped or "
            "is cut off.\n  Keep it running for as long as any rank creates groups."
        )

    def _local_address(self) -> str:
        if self._source is None:
            self._source = ""
            root = root_store(self.store)
            # With no route to go by, gloo's address is left to torch.
            with contextlib.suppress(OSError):
                if self._address is None and isinstance(root, dist.TCPStore):
                    self._address = _network.resolve(root.host)[0]
                if self._address in ("0.0.0.0", "::"):
                    self._address = _network.source_for(self._address)
                if self._address is not None:
                    self._source = _network.source_for(self._address)
        return self._source

    def _open_in_time(self, endpoint: TcpEndpoint, opener: OpenStore, clock: Clock) -> Store:
        """Resolvers and a stopped server block without regard to signals or deadlines."""
        results: list[Store | Exception] = []

        def work() -> None:
            serve = self._rank == 0 and not endpoint.agent
            try:
                results.append((self._serve if serve else self._connect)(endpoint, opener, clock))
            except Exception as error:
                results.append(error)

        thread = threading.Thread(target=work, name="rankgroups-store", daemon=True)
        thread.start()
        thread.join(clock.remaining() + 1)
        if not results:
            raise self.lost(f"it did not answer within {clock.deadline:g} s.")
        if isinstance(results[0], Exception):
            raise results.pop()  # type: ignore[misc]
        return results[0]

    def _serve(self, endpoint: TcpEndpoint, opener: OpenStore, clock: Clock) -> Store:
        limit = timedelta(seconds=clock.remaining() + 1)
        try:
            self._address = _network.resolve(endpoint.host)[0]
            if self._address != "127.0.0.1" or endpoint.host not in ("localhost", self._address):
                _end_reverse_lookups(opener)
            try:
                listener = _network.listen(endpoint.host, endpoint.port)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                # The server of an earlier world lives as long as any handle on it, and is shared.
                with contextlib.suppress(dist.DistError):
                    return opener(self._address, endpoint.port, True, None, limit)
                raise
        except OSError as error:
            raise Error(
                f"rank 0 cannot serve the store at {endpoint}: {error.strerror}.\n"
                "  Give it a free port, at an address of the host that rank 0 runs on."
            ) from None
        port = listener.getsockname()[1]
        if not _network.is_numeric(endpoint.host) and not _network.is_local(self._address):
            # The name stands for something that forwards to this host.
            self._address = "127.0.0.1"
        return opener(self._address, port, True, listener.detach(), limit)

    def _connect(self, endpoint: TcpEndpoint, opener: OpenStore, clock: Clock) -> Store:
        """Probes first: torch sleeps for about a second after each refused connection."""
        addresses: list[str] = []
        next_log = min(5.0, clock.deadline / 2)
        while True:
            try:
                addresses = addresses or _network.resolve(endpoint.host)
                # The agent was there before its workers.
                sure = endpoint.agent and len(addresses) == 1
                self._address = (
                    addresses[0] if sure else _first_listening(addresses, endpoint.port, clock)
                )
                limit = timedelta(seconds=max(min(clock.remaining(), 10), 0.5))
                return opener(self._address, endpoint.port, False, None, limit)
            except (OSError, dist.DistError) as error:
                cause = str(error).partition("\n")[0]
            waited = clock.now()
            if self._closed or not clock.remaining():
                raise self._unreachable(cause, clock)
            if waited >= next_log:
                next_log = waited + min(waited, 60)
                server = "torchrun's agent" if endpoint.agent else "rank 0"
                _log.warning(
                    "rank %d has waited %.0f s for %s to open the store at %s (%s)",
                    *(self._rank, waited, server, endpoint, cause),
                )
            # A tenth of the time so far: never much later than the server, and never a flood.
            time.sleep(min(max(waited / 10, 0.002), 0.25, clock.remaining()))

    def _unreachable(self, cause: str, clock: Clock) -> Error:
        if not self.rank_0_serves:
            return self.lost(f"{cause}.")
        return StartupTimeout(
            f"rank {self._rank} found no store at {self.where} within {clock.deadline:g} s "
            f"({cause}).\n  rank 0: serves the store, and never arrived or has left.\n"
            "  Check that its process started, and that this host can reach that address.",
            [0],
        )


def _first_listening(addresses: list[str], port: int, clock: Clock) -> str:
    errors = []
    for address in addresses:
        try:
            _network.probe(address, port, min(max(clock.remaining(), 0.1), 3))
        except OSError as error:
            errors.append(error)
        else:
            return address
    raise errors[0]


def _end_reverse_lookups(opener: OpenStore) -> None:
    """torch's server looks up each client's name until one look-up fails, on a thread whose
    resolver we cannot turn off. Connecting to a throwaway store makes one fail first.
    """
    if opener is not open_stock_store:
        listener = _network.listen("127.0.0.1", 0)
        opener(
            "127.0.0.1", listener.getsockname()[1], True, listener.detach(), timedelta(seconds=5)
        )


def _describe(source: Endpoint | Store) -> str:
    root = root_store(source) if isinstance(source, Store) else source
    if isinstance(root, dist.TCPStore):
        return str(TcpEndpoint(root.host, root.port, False))
    if isinstance(root, FileEndpoint | dist.FileStore):
        return str(root.path)  # type: ignore[union-attr]
    return str(root) if isinstance(root, TcpEndpoint) else f"the given {type(root).__name__}"
