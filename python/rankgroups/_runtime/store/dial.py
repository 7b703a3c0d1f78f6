"""Opens a TCP store by a deadline, as its server or as a client."""

import contextlib
import errno
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar, cast

import torch.distributed as dist
from torch.distributed import Store

from rankgroups._core import TICK_SECONDS, Clock
from rankgroups._runtime import log, threads
from rankgroups._runtime.store import network
from rankgroups._runtime.store.calls import OpenStore, open_stock_store
from rankgroups._runtime.store.endpoint import HandlerEndpoint, TcpEndpoint, has_agent_at
from rankgroups.errors import Error

#: A store, and the numeric address at which it was reached.
Opened = tuple[Store, str]
Result = TypeVar("Result")

# A name may come to stand for another address, as when a pod is replaced.
_LOOK_UP_SECONDS = 2.0


class NoAnswer(Exception):
    """The look-up or the server was still silent at the deadline."""


class Unreachable(Exception):
    """Every try until the deadline failed. The message is the last one's cause."""


class Unresolved(Unreachable):
    """The host's name had no address."""


def dial(
    endpoint: TcpEndpoint, rank: int, opener: OpenStore, clock: Clock, start: threads.Start
) -> Opened:
    serves, given_up = rank == 0 and not endpoint.agent, False

    def work() -> Opened:
        served = _serve(endpoint, opener, clock) if serves else None
        return served or _connect(endpoint, rank, opener, clock, lambda: given_up)

    try:
        return by_deadline(work, clock, start)
    finally:
        given_up = True


def through_handler(endpoint: HandlerEndpoint, rank: int, world_size: int, clock: Clock) -> Store:
    place = () if "rank=" in endpoint.url else (rank, world_size)
    timeout = timedelta(seconds=clock.timeout)
    found = dist.rendezvous(endpoint.url, *place, timeout=timeout)
    return cast(Store, by_deadline(lambda: next(found)[0], clock))


def by_deadline(
    function: Callable[[], Result], clock: Clock, start: threads.Start = threads.start
) -> Result:
    """On a thread: resolvers and a stopped server block without regard to signals or deadlines."""
    results: list[Result] = []
    errors: list[Exception] = []

    def work() -> None:
        try:
            results.append(function())
        except Exception as error:
            errors.append(error)

    clock.watch(True)
    try:
        ended = start(work)
        while not ended.acquire(timeout=TICK_SECONDS) and clock.now() < clock.timeout + 1:
            pass
    finally:
        clock.watch(False)
    if not results:
        raise errors.pop() if errors else NoAnswer
    return results[0]


def is_spelt_out(endpoint: TcpEndpoint) -> bool:
    """Whether rank 0 is to listen at that address alone, if it is its own."""
    return not endpoint.like_torch and (
        network.is_numeric(endpoint.host) or endpoint.host == "localhost"
    )


def _serve(endpoint: TcpEndpoint, opener: OpenStore, clock: Clock) -> Opened | None:
    """``None`` if torchrun's agent turns out to serve there, under another name."""
    limit = timedelta(seconds=clock.remaining() + 1)
    # A name may not have been published yet, and any address may be one that forwards to this host.
    address, is_own = "127.0.0.1", False
    with contextlib.suppress(OSError):
        if network.is_local(found := network.resolve(endpoint.host)[0]):
            address, is_own = found, True
    narrow = is_own and is_spelt_out(endpoint)
    if not narrow or address != "127.0.0.1":
        end_reverse_lookups(opener)
    try:
        listener = network.listen(address if narrow else None, endpoint.port)
    except OSError as error:
        if error.errno == errno.EADDRINUSE and has_agent_at(endpoint.port):
            return None
        if error.errno == errno.EADDRINUSE:
            # The server of an earlier world lives as long as any handle on it, and is shared.
            with contextlib.suppress(dist.DistError):
                return opener(
                    address, endpoint.port, True, None, limit, endpoint.use_libuv, False
                ), address
        raise Error(
            f"rank 0 cannot serve the store at {endpoint}: {error.strerror}.\n"
            "  Give it a free port that it is allowed to listen on."
        ).like("DistNetworkError") from None
    port = listener.getsockname()[1]
    return opener(address, port, True, listener.detach(), limit, endpoint.use_libuv, False), address


def _connect(
    endpoint: TcpEndpoint, rank: int, opener: OpenStore, clock: Clock, given_up: Callable[[], bool]
) -> Opened:
    """Probes first: torch sleeps for about a second after each refused connection."""
    addresses: list[str] = []
    next_log, next_look_up = min(5.0, clock.timeout / 2), 0.0
    failure = Unreachable()
    while True:
        try:
            if clock.now() >= next_look_up:
                next_look_up = clock.now() + _LOOK_UP_SECONDS / (1 if addresses else 4)
                addresses = network.resolve(endpoint.host)
            if addresses:
                # The agent was there before its workers.
                sure = endpoint.agent and len(addresses) == 1
                address = addresses[0] if sure else first_listening(addresses, endpoint.port, clock)
                limit = timedelta(seconds=max(min(clock.remaining(), 10), 0.5))
                counted = endpoint.like_torch and not endpoint.agent
                return opener(
                    address, endpoint.port, False, None, limit, endpoint.use_libuv, counted
                ), address
        except (OSError, dist.DistError) as error:
            if is_tls_refusal(error):
                raise Error(
                    f"rank {rank} cannot use the store at {endpoint}: {first_line(error)}\n"
                    "  Give it and the store's server the same TORCH_TCPSTORE_TLS_* settings."
                ).like("DistStoreError") from None
            kind = Unresolved if isinstance(error, socket.gaierror) else Unreachable
            failure = kind(first_line(error))
        waited = clock.now()
        if given_up() or not clock.remaining():
            raise failure
        if waited >= next_log:
            next_log = waited + min(waited, 60)
            server = "torchrun's agent" if endpoint.agent else "rank 0"
            log.warn(
                f"rank {rank} has waited {waited:.0f} s for {server} to open the store at "
                f"{endpoint} ({failure})"
            )
        # A tenth of the time so far: never much later than the server, and never a flood.
        time.sleep(min(max(waited / 10, 0.002), 0.25, clock.remaining()))


def is_tls_refusal(error: Exception) -> bool:
    """No further try would mend it, unlike an error of the network's."""
    return isinstance(error, dist.DistStoreError) and "TLS" in first_line(error)


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def first_listening(addresses: list[str], port: int, clock: Clock) -> str:
    def failure(address: str) -> OSError | None:
        try:
            network.probe(address, port, min(max(clock.remaining(), 0.1), 3))
        except OSError as error:
            return error
        return None

    errors: dict[str, OSError] = {}
    for address in addresses:
        if (error := failure(address)) is None:
            # The server may have come just now, and all ranks must settle on the same address.
            refused = (a for a, e in errors.items() if isinstance(e, ConnectionRefusedError))
            return next((earlier for earlier in refused if failure(earlier) is None), address)
        errors[address] = error
    raise errors[addresses[0]]


def end_reverse_lookups(opener: OpenStore) -> None:
    """torch's server looks up each client's name until one look-up fails, on a thread whose
    resolver we cannot turn off. Connecting to a throwaway store makes one fail first.
    """
    if opener is not open_stock_store:
        listener = network.listen("127.0.0.1", 0)
        port = listener.getsockname()[1]
        opener("127.0.0.1", port, True, listener.detach(), timedelta(seconds=5), True, False)
