"""Which store a world meets in. The Rust driver opens it, and holds the connections."""

import os
from datetime import timedelta
from typing import cast

import torch.distributed as dist
from torch.distributed import Store

from rankgroups import _core
from rankgroups._build import loader
from rankgroups._calls import background
from rankgroups._calls.store import calls
from rankgroups._calls.store.endpoint import (
    Endpoint,
    FileEndpoint,
    HandlerEndpoint,
    TcpEndpoint,
    same_host,
)
from rankgroups._layout import values
from rankgroups._torch import features
from rankgroups.errors import LayoutError, PeerFailed


class Connection:
    def __init__(
        self,
        source: Endpoint | Store,
        world_size: int,
        timeout: timedelta,
        prefix: str | None = None,
        follows_torch: bool = False,
    ) -> None:
        """With a ``prefix``, every key lies under that. If it ``follows_torch``, gloo listens where
        torch would have it. ``timeout`` is for a store that is opened here.
        """
        self._place = place = _place_of(source)
        if isinstance(place, TcpEndpoint) and place.like_torch:
            prefix = "default_pg"
        self._world_size, self._timeout, self._prefix = world_size, timeout, prefix
        self._endpoint = None if isinstance(source, Store) else source
        #: The store beneath any prefixes, if the program or its rendezvous handler has made it.
        self.given: Store | None = None
        self._missing_method: str | None = None
        self.where = values.printable(str(place or f"the given {type(_root(source)).__name__}"))
        self.session = _core.Session(
            world_size,
            self.where,
            None if isinstance(source, Store) or isinstance(place, HandlerEndpoint) else place,
            prefix,
            timeout,
            place.host if isinstance(place, TcpEndpoint) else None,
            follows_torch,
            calls,
        )
        if isinstance(source, Store):
            self._take(source)

    @property
    def store(self) -> Store:
        store = self.session.store()
        assert store is not None
        return store

    @property
    def rank_0_serves(self) -> bool:
        """Whether the store is one that rank 0 opened for this job."""
        place = self._endpoint and self._place
        return isinstance(place, TcpEndpoint) and not place.agent

    def go_native(self) -> None:
        """Has the driver reach the stores through the C++ module from now on, if that is loaded."""
        if loader.is_linked():
            self.session.go_native()

    def forget(self) -> None:
        """Has the next call open the store afresh. Only for one that ``rank_0_serves``."""
        self.given = None
        self.session.forget_jobs_store()

    @property
    def can_be_matched(self) -> bool:
        """Whether a store that this process serves is known to be as protected as this one. Both
        take TLS from the environment if we opened this, and a given store's key cannot be read.
        """
        if isinstance(self._endpoint, TcpEndpoint):
            return True
        return isinstance(self.given, dist.TCPStore) and not features.store_has_tls()

    def status_command(self, host: str) -> str | None:
        """As it follows "run" in a log: where, if that matters, and what."""
        place, where = self._place, ""
        if isinstance(place, TcpEndpoint):
            address = f"tcp://{place}"
            if place.host == "localhost" or _core.is_loopback(place.host):
                where = f" on {host}"
        elif isinstance(place, FileEndpoint):
            address = f"file://{os.path.abspath(place.path)}"
        else:
            return None
        return f"{where}: rankgroups status {values.shell_word(address)}"

    def leads_to(self, other: Endpoint | Store) -> bool:
        """Whether ``other`` is this store, under any name."""
        ours, theirs = self._place, _place_of(other)
        if isinstance(ours, TcpEndpoint) and isinstance(theirs, TcpEndpoint):
            return ours.port == theirs.port and (
                same_host(ours.host, theirs.host) or _core.may_be_one_host(ours.host, theirs.host)
            )
        if isinstance(ours, FileEndpoint) and isinstance(theirs, FileEndpoint):
            return os.path.realpath(ours.path) == os.path.realpath(theirs.path)
        # What a registered handler would return cannot be told without calling it.
        return isinstance(theirs, HandlerEndpoint) or _root(other) is self.given

    def missing_method(self) -> str | None:
        if self._missing_method is None and self.given is not None:
            self._missing_method = calls.missing_method(self.given) or ""
        return self._missing_method or None

    def make_ready(self, rank: int, clock: _core.Clock) -> None:
        """Does what a store of the program's own takes before the driver can use it."""
        if self.given is None and isinstance(self._endpoint, HandlerEndpoint):
            self._take(self._from_handler(self._endpoint, rank, clock))
        if method := self.missing_method():
            # That is the name under which torch's C++ looks for it.
            also = " under the name deleteKey too" if method == "delete_key" else ""
            raise LayoutError(
                f"{self.where} has no {method}, which rankgroups needs; add that method{also}, or "
                "pass a TCPStore or a FileStore"
            )

    def _take(self, store: Store) -> None:
        self.given = calls.root_store(store)
        self.session.set_store(calls.under(self._prefix, store), calls.kind_of(self.given))

    def _from_handler(self, endpoint: HandlerEndpoint, rank: int, clock: _core.Clock) -> Store:
        url = endpoint.url
        place = () if "rank=" in url else (rank, self._world_size)
        found = dist.rendezvous(url, *place, timeout=timedelta(seconds=clock.timeout))
        try:
            if endpoint.place is None:
                store = cast(Store, background.by_deadline(lambda: next(found)[0], clock))
            else:
                # As under torch, a store maker runs on the caller's thread, with its own timeout.
                store = next(found)[0]
                clock.restart()
        except background.NoAnswer:
            raise PeerFailed(
                f"rank {rank} got no store from the rendezvous handler for {url} within "
                f"{clock.timeout:g} s.\n  Check that whatever it waits for is running."
            ).like("DistNetworkError") from None
        store.set_timeout(self._timeout)
        return store


def _root(source: Endpoint | Store) -> Endpoint | Store:
    return calls.root_store(source) if isinstance(source, Store) else source


def _place_of(source: Endpoint | Store) -> Endpoint | None:
    root = _root(source)
    if isinstance(root, HandlerEndpoint):
        return root.place or root
    if not isinstance(root, Store):
        return root
    if isinstance(root, dist.TCPStore):
        return TcpEndpoint(root.host, root.port)
    if isinstance(root, dist.FileStore):
        return FileEndpoint(root.path)  # type: ignore[attr-defined]
    return None
