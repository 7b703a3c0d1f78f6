"""Whether every host can open a connection to every other, at the address that gloo will use."""

import socket
from concurrent.futures import ThreadPoolExecutor

from rankgroups import _core
from rankgroups._calls.store.connection import Connection
from rankgroups._layout import environment
from rankgroups._layout.values import printable
from rankgroups._tools.selftest.facts import Facts
from rankgroups._tools.selftest.jobs import Job
from rankgroups._tools.selftest.results import Failed

_PROBE_SECONDS = 5.0
_PROBES_AT_ONCE = 128


def check(job: Job, connection: Connection, ranks: list[Facts], timeout: float) -> str:
    session, interface = connection.session, next(iter(environment.gloo_interfaces()), None)
    # The store's own host may have reached it over loopback, which is of no use to the others.
    seen = job.gather("store", lambda _: session.remote_store(), timeout)
    if remote := next(filter(None, seen), None):
        session.rebind(remote)
    address = session.listening_address(interface) or session.source()
    with _listen(address) as listener:
        ports = job.gather("ports", lambda _: [address, listener.getsockname()[1]], timeout)
        # One rank speaks for all that share a host and an address.
        speakers: dict[tuple[str, str], int] = {}
        for own in ranks:
            speakers.setdefault((own.host, ports[own.rank][0]), own.rank)

        def place(rank: int) -> str:
            return f"{printable(ranks[rank].host)} ({ports[rank][0]}, rank {rank})"

        def problem(own: Facts, peer: int) -> str | None:
            try:
                _core.first_listening(
                    ports[peer][0], ports[peer][1], min(_PROBE_SECONDS, timeout / 2)
                )
            except OSError as error:
                return f"{place(own.rank)} cannot reach {place(peer)}: {error}"
            return None

        def problems(own: Facts) -> list[str]:
            peers = speakers.values() if own.rank in speakers.values() else ()
            with ThreadPoolExecutor(_PROBES_AT_ONCE) as pool:
                return list(filter(None, pool.map(lambda peer: problem(own, peer), peers)))

        found = [line for lines in job.gather("probes", problems, timeout) for line in lines]
    if found:
        cure = "Open all TCP ports between these hosts, or name a network that they share in "
        raise Failed("\n".join([f"{cure}GLOO_SOCKET_IFNAME.", *found]))
    if len(speakers) == 1:
        return f"one host, at {address}"
    return f"each of {len(speakers)} hosts connects to every other"


def _listen(address: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family, backlog=1 << 20)


def interface_for_torch(connection: Connection) -> str | None:
    """The one that routes to the store, if torch would otherwise have gloo listen on loopback."""
    address = connection.session.source()
    if environment.gloo_interfaces() or _core.is_loopback(address) or _core.torchs_address():
        return None
    return next((name for _, name in socket.if_nameindex() if _core.ipv4_of(name) == address), None)
