"""This process's connection to the store, and what that tells about where the process is."""

import contextlib
import os
import threading
import time
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import Store

from rankgroups._core import Clock, Location
from rankgroups._layout import environment
from rankgroups._runtime import log, threads
from rankgroups._runtime.store import calls, dial, network
from rankgroups._runtime.store.endpoint import (
    Endpoint,
    FileEndpoint,
    HandlerEndpoint,
    TcpEndpoint,
    same_host,
)
from rankgroups._torch import features
from rankgroups.errors import Error, LayoutError, PeerFailed, StartupTimeout

_FOLDER_POLL_SECONDS = 0.05
_FOLDER_WARNING_SECONDS = 5.0


class Connection:
    """A store, which this object opens itself if it is given an endpoint."""

    def __init__(
        self,
        source: Endpoint | Store,
        rank: int,
        world_size: int,
        prefix: str | None = None,
    ) -> None:
        """With a ``prefix``, every key lies under that."""
        self._rank, self._world_size, self._prefix = rank, world_size, prefix
        if isinstance(source, TcpEndpoint) and source.like_torch:
            self._prefix = "default_pg"
        self._store: Store | None = None
        self._root_store: Store | None = None
        #: Whether a blocked call leaves a way to make others.
        self.may_block = False
        if isinstance(source, Store):
            self._take(source)
        self._endpoint = None if isinstance(source, Store) else source
        #: The numeric address at which the store was reached, if it has one.
        self._address: str | None = None
        self._source: str | None = None
        self._in_use, self._usual_timeout = threading.Lock(), timedelta()
        self._missing: str | None = None
        self._locations: dict[bool, Location] = {}
        self._by_interface: dict[str, str] = {}
        #: Where gloo is to listen, in place of the address that routes to the store.
        self.gloo_address: str | None = None
        #: For the calls of the world whose store this is.
        self.threads = threads.Pool()
        self._place = _place_of(source)
        self.where = str(self._place or f"the given {type(_root(source)).__name__}")

    @property
    def store(self) -> Store:
        assert self._store is not None
        return self._store

    @property
    def rank_0_serves(self) -> bool:
        """Whether the store is one that rank 0 opened for this job."""
        return isinstance(self._endpoint, TcpEndpoint) and not self._endpoint.agent

    @property
    def can_be_matched(self) -> bool:
        """Whether a store that this process serves is known to be as protected as this one. Both
        take TLS from the environment if we opened this, and a given store's key cannot be read.
        """
        if isinstance(self._endpoint, TcpEndpoint):
            return True
        return isinstance(self._root_store, dist.TCPStore) and not features.store_has_tls()

    def listening_address(self) -> str:
        """Where our own ports are: on gloo's network. Empty if there is no such address."""
        if not (interfaces := network.gloo_interfaces()):
            return self.gloo_address or self.local_address()
        if (name := interfaces[0]) not in self._by_interface:
            self._by_interface[name] = network.ipv4_of(name) or ""
        return self._by_interface[name]

    def leads_to(self, other: Endpoint | Store) -> bool:
        """Whether ``other`` is this store, under any name."""
        ours, theirs = self._place, _place_of(other)
        if isinstance(ours, TcpEndpoint) and isinstance(theirs, TcpEndpoint):
            return ours.port == theirs.port and (
                same_host(ours.host, theirs.host) or network.may_be_one_host(ours.host, theirs.host)
            )
        if isinstance(ours, FileEndpoint) and isinstance(theirs, FileEndpoint):
            return os.path.realpath(ours.path) == os.path.realpath(theirs.path)
        # What a registered handler would return cannot be told without calling it.
        return isinstance(theirs, HandlerEndpoint) or _root(other) is self._root_store

    def open(self, opener: calls.OpenStore, timeout: timedelta, clock: Clock) -> None:
        endpoint, rank, size = self._endpoint, self._rank, self._world_size
        if self._store is not None or endpoint is None:
            return
        store: Store
        try:
            if isinstance(endpoint, FileEndpoint):
                self._await_folder(endpoint, clock)
                store = dist.FileStore(endpoint.path, size)
            elif isinstance(endpoint, HandlerEndpoint):
                store = dial.through_handler(endpoint, rank, size, clock)
            else:
                store, self._address = dial.dial(endpoint, rank, opener, clock, self.threads.start)
        except dial.NoAnswer:
            raise self.silent(clock) from None
        except dial.Unreachable as cause:
            raise self._unreachable(cause, clock).like("DistNetworkError") from None
        store.set_timeout(timeout)
        self._take(store)
        self._locations = {}

    def _await_folder(self, endpoint: FileEndpoint, clock: Clock) -> None:
        """Another rank may be about to make it, and a shared file system may show it late."""
        has_warned = False
        while not endpoint.has_folder():
            if not clock.remaining():
                raise StartupTimeout(
                    f"rank {self._rank} found no folder for the store at {endpoint} within "
                    f"{clock.timeout:g} s.\n  Make it, on a file system that every host sees."
                )
            if not has_warned and clock.now() > _FOLDER_WARNING_SECONDS:
                has_warned = True
                log.warn(f"rank {self._rank} is waiting for the folder of the store at {endpoint}")
            time.sleep(_FOLDER_POLL_SECONDS)

    def _take(self, store: Store) -> None:
        self._store = store if self._prefix is None else dist.PrefixStore(self._prefix, store)
        self._root_store = calls.root_store(store)
        self.may_block = calls.may_block(self._root_store)

    def close(self) -> None:
        self._store, self._root_store, self._in_use = None, None, threading.Lock()

    def missing_method(self) -> str | None:
        if self._missing is None:
            self._missing = calls.missing_method(self.store) or ""
        return self._missing or None

    def require_methods(self) -> None:
        if method := self.missing_method():
            # That is the name under which torch's C++ looks for it.
            also = " under the name deleteKey too" * (method == "delete_key")
            raise LayoutError(
                f"{self.where} has no {method}, which rankgroups needs; add that method{also}, or "
                "pass a TCPStore or a FileStore"
            )

    def claim(self, seconds: float) -> bool:
        """Takes the connection for one call, whose reads may then block for so long. It fails if
        another call, or a thread that a failed one left behind, may be blocked in it.
        """
        if not self._in_use.acquire(blocking=False):
            return False
        self._usual_timeout = self._root_store.timeout  # type: ignore[union-attr]
        self.store.set_timeout(max(self._usual_timeout, timedelta(0, seconds)))
        return True

    def release(self, is_free: bool) -> None:
        self.store.set_timeout(self._usual_timeout)
        if is_free:
            self._in_use.release()

    def rebind(self, address: str | None) -> bool:
        """Takes ``address`` as the store's, if this process reached it over loopback, or by a name
        that has that address too. Without one, it leaves gloo's address to torch.
        """
        if self._source and (network.is_loopback(self._source) or self._is_also_at(address)):
            self._address, self._source, self._locations = address, "", {}
            with contextlib.suppress(OSError):
                self._source = network.source_for(address) if address else ""
        return not (self._source and network.is_loopback(self._source))

    def _is_also_at(self, address: str | None) -> bool:
        if not isinstance(self._place, TcpEndpoint) or address in (None, self._address):
            return False
        try:
            return address in network.resolve(self._place.host)
        except OSError:
            return False

    def location(self, chooses_address: bool) -> Location:
        if known := self._locations.get(chooses_address):
            return known
        address = (self.gloo_address or self.local_address()) if chooses_address else ""
        remote = self._address is not None and not network.is_loopback(self._address)
        agent = isinstance(self._endpoint, TcpEndpoint) and self._endpoint.agent
        here = self._locations[chooses_address] = Location(
            host=environment.host(),
            pid=os.getpid(),
            address=address,
            on_loopback=bool(address) and network.is_loopback(address),
            store_address=self._address if remote else None,
            store=self.where,
            hosts_store=self._rank == 0 and not agent,
        )
        return here

    def narrowness(self) -> str:
        """What to add to an error about absent ranks, if they cannot have reached this store."""
        endpoint = self._endpoint
        if not isinstance(endpoint, TcpEndpoint) or self._rank or not self.rank_0_serves:
            return ""
        if not (
            dial.is_spelt_out(endpoint) and network.is_loopback(network.resolve(endpoint.host)[0])
        ):
            return ""
        return (
            f"\n  Rank 0 was given {endpoint.host}, so it listens on loopback, which other hosts "
            "cannot reach. Give it the name that they use."
        )

    def lost(self, cause: str) -> PeerFailed:
        host = " on rank 0's host" if self.rank_0_serves else ""
        error = PeerFailed(
            f"rank {self._rank} lost the store at {self.where}{host}: {cause}\n"
            "  The process that serves it (rank 0, or torchrun's agent) has exited, is stopped or "
            "is cut off.\n  Keep it running for as long as any rank creates groups."
        )
        return error.like("DistNetworkError")

    def silent(self, clock: Clock) -> PeerFailed:
        paused = f" This process was itself suspended for {clock.suspended:.0f} s more."
        return self.lost(
            f"it did not answer within {clock.timeout:g} s.{paused * bool(clock.suspended)}"
        )

    def local_address(self) -> str:
        """This host's address on the route to the store; empty if there is none."""
        if self._source is None:
            self._source = ""
            # With no route to go by, gloo's address is left to torch.
            with contextlib.suppress(OSError):
                if self._address is None and isinstance(root := self._root_store, dist.TCPStore):
                    self._address = network.resolve(root.host)[0]
                if self._address in ("0.0.0.0", "::"):
                    self._address = network.source_for(self._address)
                if self._address is not None:
                    self._source = network.source_for(self._address)
        return self._source

    def _unreachable(self, cause: dial.Unreachable, clock: Clock) -> Error:
        head = f"rank {self._rank} found no store at {self.where} within {clock.timeout:g} s"
        head += f" ({cause})."
        if isinstance(cause, dial.Unresolved):
            return StartupTimeout(
                f"{head}\n  That name has no address on this host. Check its spelling; where "
                "names appear as hosts start, check that rank 0's has.",
                [0] * self.rank_0_serves,
            )
        if not self.rank_0_serves:
            return self.lost(f"{cause}.")
        return StartupTimeout(
            f"{head}\n  rank 0: serves the store, and never arrived or has left.\n"
            "  Check that its process started, and that this host can reach that address.",
            [0],
        )


def _root(source: Endpoint | Store) -> Endpoint | Store:
    return calls.root_store(source) if isinstance(source, Store) else source


def _place_of(source: Endpoint | Store) -> Endpoint | None:
    root = _root(source)
    if isinstance(root, dist.TCPStore):
        return TcpEndpoint(root.host, root.port)
    if isinstance(root, dist.FileStore):
        return FileEndpoint(root.path)  # type: ignore[attr-defined]
    return None if isinstance(root, Store) else root
