"""Opens a TCP store by a deadline, as its server or as a client."""

import contextlib
import errno
import logging
import threading
import time
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import Store

from rankgroups._clock import Clock
from rankgroups._store import network
from rankgroups._store.calls import OpenStore, open_stock_store
from rankgroups._store.endpoint import TcpEndpoint
from rankgroups.errors import Error

#: A store, and the numeric address at which it was reached.
Opened = tuple[Store, str]

_log = logging.getLogger("rankgroups")


class NoAnswer(Exception):
    """The look-up or the server was still silent at the deadline."""


class Unreachable(Exception):
    """Every try until the deadline failed. The message is the last one's cause."""


def dial(endpoint: TcpEndpoint, rank: int, opener: OpenStore, clock: Clock) -> Opened:
    """On a thread: resolvers and a stopped server block without regard to signals or deadlines."""
    results: list[Opened | Exception] = []
    given_up = threading.Event()

    def work() -> None:
        try:
            if rank == 0 and not endpoint.agent:
                results.append(_serve(endpoint, opener, clock))
            else:
                results.append(_connect(endpoint, rank, opener, clock, given_up))
        except Exception as error:
            results.append(error)

    thread = threading.Thread(target=work, name="rankgroups-store", daemon=True)
    try:
        thread.start()
        thread.join(clock.remaining() + 1)
    finally:
        given_up.set()
    if not results:
        raise NoAnswer
    if isinstance(results[0], Exception):
        raise results.pop()  # type: ignore[misc]
    return results[0]


def _serve(endpoint: TcpEndpoint, opener: OpenStore, clock: Clock) -> Opened:
    limit = timedelta(seconds=clock.remaining() + 1)
    try:
        address = network.resolve(endpoint.host)[0]
        if address != "127.0.0.1" or endpoint.host not in ("localhost", address):
            _end_reverse_lookups(opener)
        try:
            listener = network.listen(endpoint.host, endpoint.port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            # The server of an earlier world lives as long as any handle on it, and is shared.
            with contextlib.suppress(dist.DistError):
                return opener(address, endpoint.port, True, None, limit), address
            raise
    except OSError as error:
        raise Error(
            f"rank 0 cannot serve the store at {endpoint}: {error.strerror}.\n"
            "  Give it a free port, at an address of the host that rank 0 runs on."
        ) from None
    port = listener.getsockname()[1]
    if not network.is_numeric(endpoint.host) and not network.is_local(address):
        # The name stands for something that forwards to this host.
        address = "127.0.0.1"
    return opener(address, port, True, listener.detach(), limit), address


def _connect(
    endpoint: TcpEndpoint, rank: int, opener: OpenStore, clock: Clock, given_up: threading.Event
) -> Opened:
    """Probes first: torch sleeps for about a second after each refused connection."""
    addresses: list[str] = []
    next_log = min(5.0, clock.deadline / 2)
    while True:
        try:
            addresses = addresses or network.resolve(endpoint.host)
            # The agent was there before its workers.
            sure = endpoint.agent and len(addresses) == 1
            address = addresses[0] if sure else _first_listening(addresses, endpoint.port, clock)
            limit = timedelta(seconds=max(min(clock.remaining(), 10), 0.5))
            return opener(address, endpoint.port, False, None, limit), address
        except (OSError, dist.DistError) as error:
            cause = str(error).partition("\n")[0]
        waited = clock.now()
        if given_up.is_set() or not clock.remaining():
            raise Unreachable(cause)
        if waited >= next_log:
            next_log = waited + min(waited, 60)
            server = "torchrun's agent" if endpoint.agent else "rank 0"
            _log.warning(
                "rank %d has waited %.0f s for %s to open the store at %s (%s)",
                *(rank, waited, server, endpoint, cause),
            )
        # A tenth of the time so far: never much later than the server, and never a flood.
        time.sleep(min(max(waited / 10, 0.002), 0.25, clock.remaining()))


def _first_listening(addresses: list[str], port: int, clock: Clock) -> str:
    errors = []
    for address in addresses:
        try:
            network.probe(address, port, min(max(clock.remaining(), 0.1), 3))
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
        listener = network.listen("127.0.0.1", 0)
        opener(
            "127.0.0.1", listener.getsockname()[1], True, listener.detach(), timedelta(seconds=5)
        )
