"""The store that ranks meet in, and what it tells about where this process is."""

import contextlib
import os
import socket
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import Store

from rankgroups._clock import Clock
from rankgroups._store import dial, network
from rankgroups._store.calls import OpenStore, root_store
from rankgroups._store.endpoint import Endpoint, FileEndpoint, TcpEndpoint
from rankgroups.errors import Error, PeerFailed, StartupTimeout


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


class Meeting:
    """A store, which this object opens itself if it is given an endpoint."""

    def __init__(self, source: Endpoint | Store, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self._store = source if isinstance(source, Store) else None
        self._endpoint = None if isinstance(source, Store) else source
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
        endpoint = self._endpoint
        if isinstance(endpoint, FileEndpoint):
            self._store = dist.FileStore(endpoint.path, self._world_size)
        elif isinstance(endpoint, TcpEndpoint):
            try:
                self._store, self._address = dial.dial(endpoint, self._rank, opener, clock)
            except dial.NoAnswer:
                raise self.silent(clock) from None
            except dial.Unreachable as cause:
                raise self._unreachable(str(cause), clock) from None
        self.store.set_timeout(timeout)

    def close(self) -> None:
        self._store = None

    def rebind(self, address: str) -> bool:
        """Takes ``address`` as the store's, if this process reached it over loopback."""
        if self._source and network.is_loopback(self._source):
            self._address, self._source = address, network.source_for(address)
        return not (self._source and network.is_loopback(self._source))

    def whereabouts(self, chooses_address: bool) -> Whereabouts:
        address = self._local_address() if chooses_address else ""
        remote = self._address is not None and not network.is_loopback(self._address)
        agent = isinstance(self._endpoint, TcpEndpoint) and self._endpoint.agent
        return Whereabouts(
            host=socket.gethostname(),
            pid=os.getpid(),
            address=address,
            on_loopback=bool(address) and network.is_loopback(address),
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

    def silent(self, clock: Clock) -> PeerFailed:
        return self.lost(f"it did not answer within {clock.deadline:g} s.")

    def _local_address(self) -> str:
        if self._source is None:
            self._source = ""
            root = root_store(self.store)
            # With no route to go by, gloo's address is left to torch.
            with contextlib.suppress(OSError):
                if self._address is None and isinstance(root, dist.TCPStore):
                    self._address = network.resolve(root.host)[0]
                if self._address in ("0.0.0.0", "::"):
                    self._address = network.source_for(self._address)
                if self._address is not None:
                    self._source = network.source_for(self._address)
        return self._source

    def _unreachable(self, cause: str, clock: Clock) -> Error:
        if not self.rank_0_serves:
            return self.lost(f"{cause}.")
        return StartupTimeout(
            f"rank {self._rank} found no store at {self.where} within {clock.deadline:g} s "
            f"({cause}).\n  rank 0: serves the store, and never arrived or has left.\n"
            "  Check that its process started, and that this host can reach that address.",
            [0],
        )


def _describe(source: Endpoint | Store) -> str:
    root = root_store(source) if isinstance(source, Store) else source
    if isinstance(root, dist.TCPStore):
        return str(TcpEndpoint(root.host, root.port, False))
    if isinstance(root, FileEndpoint | dist.FileStore):
        return str(root.path)  # type: ignore[union-attr]
    return str(root) if isinstance(root, TcpEndpoint) else f"the given {type(root).__name__}"
