"""Plain sockets: resolving, listening, probing, and finding the local end of a route."""

import os
import socket
import struct


def gloo_interfaces() -> list[str]:
    """Read as torch reads it."""
    names = os.environ.get("GLOO_SOCKET_IFNAME", "")
    return names.split(",") if len(names) > 1 else []


def is_numeric(host: str) -> bool:
    return any(_parses(family, host) for family in (socket.AF_INET, socket.AF_INET6))


def _parses(family: socket.AddressFamily, host: str) -> bool:
    try:
        socket.inet_pton(family, host.partition("%")[0])
    except OSError:
        return False
    return True


def is_loopback(address: str) -> bool:
    """For an address as the kernel writes it."""
    return address == "::1" or address.removeprefix("::ffff:").startswith("127.")


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def resolve(host: str) -> list[str]:
    """IPv4 comes first, so that all ranks settle on the same family."""
    if is_numeric(host):
        return [host]
    if host == "localhost":
        return ["127.0.0.1", "::1"]
    found = (str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))
    return sorted(dict.fromkeys(found), key=lambda address: ":" in address)


def listen(host: str, port: int) -> socket.socket:
    """At a numeric address or ``localhost``, there only; at any other name, everywhere."""
    backlog = 1 << 20
    if is_numeric(host) or host == "localhost":
        address = resolve(host)[0]
        return socket.create_server((address, port), family=_family(address), backlog=backlog)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", port), family=family, backlog=backlog, dualstack_ipv6=both)


def probe(address: str, port: int, timeout: float) -> None:
    """Raises ``OSError`` unless something listens there."""
    with socket.socket(_family(address)) as connection:
        connection.settimeout(timeout)
        connection.connect((address, port))
        if connection.getsockname() == connection.getpeername():
            # With no listener, TCP can pick the target port as its source and meet itself. A reset
            # frees the port at once for the server.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            raise ConnectionRefusedError("Connection refused")


def source_for(address: str) -> str:
    """This host's address on the route to ``address``. Sends nothing."""
    with socket.socket(_family(address), socket.SOCK_DGRAM) as route:
        route.connect((address, 9))
        return str(route.getsockname()[0])


def is_local(address: str) -> bool:
    with socket.socket(_family(address), socket.SOCK_DGRAM) as candidate:
        try:
            candidate.bind((address, 0))
        except OSError:
            return False
    return True
