"""Plain sockets: resolving, listening, probing, and finding the local end of a route."""

import contextlib
import errno
import fcntl
import select
import socket
import struct
import time
from collections.abc import Sequence
from typing import Any

from rankgroups._core import getenv

_SIOCGIFADDR = 0x8915


def gloo_interfaces() -> list[str]:
    """Read as torch reads it."""
    names = getenv("GLOO_SOCKET_IFNAME")
    return names.split(",") if len(names) > 1 else []


def ipv4_of(interface: str) -> str | None:
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as handle:
        answer = fcntl.ioctl(handle, _SIOCGIFADDR, struct.pack("40s", interface.encode()))
        return socket.inet_ntoa(answer[20:24])
    return None


def is_numeric(host: str) -> bool:
    return _parses(_family(host), host)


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
    try:
        found = [
            str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        ]
    except UnicodeError:
        raise socket.gaierror(socket.EAI_NONAME, "This is no host name") from None
    return sorted(dict.fromkeys(found), key=lambda address: ":" in address)


def may_be_one_host(first: str, second: str) -> bool:
    try:
        ours, theirs = resolve(first), resolve(second)
    except OSError:
        return False
    return bool(set(ours) & set(theirs)) or (is_local(ours[0]) and is_local(theirs[0]))


def _target(address: str, port: int) -> Any:
    """As the socket calls take it. A link-local address needs the index of its interface."""
    if "%" in address:
        return socket.getaddrinfo(address, port, flags=socket.AI_NUMERICHOST)[0][4]
    return address, port


def listen(address: str | None, port: int) -> socket.socket:
    """At this numeric address, or else everywhere."""
    backlog = 1 << 20
    if address is not None:
        return socket.create_server(
            _target(address, port), family=_family(address), backlog=backlog
        )
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", port), family=family, backlog=backlog, dualstack_ipv6=both)


def probe(address: str, port: int, timeout: float) -> None:
    """Raises ``OSError`` unless something listens there."""
    with socket.socket(_family(address)) as connection:
        connection.settimeout(timeout)
        connection.connect(_target(address, port))
        if connection.getsockname() == connection.getpeername():
            # With no listener, TCP can pick the target port as its source and meet itself. A reset
            # frees the port at once for the server.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            raise ConnectionRefusedError("Connection refused")


def listening(targets: Sequence[tuple[str, int]], timeout: float) -> list[bool | None]:
    """Per address and port, whether something listens there, if its host says so in time."""
    meanings = {0: True, errno.ECONNREFUSED: False}
    answers: list[bool | None] = [None] * len(targets)
    waiting, poller = {}, select.poll()
    with contextlib.ExitStack() as stack:
        for index, (address, port) in enumerate(targets):
            with contextlib.suppress(OSError):
                connection = stack.enter_context(socket.socket(_family(address)))
                connection.setblocking(False)
                status = connection.connect_ex(_target(address, port))
                answers[index] = meanings.get(status)
                if status == errno.EINPROGRESS:
                    waiting[connection.fileno()] = index, connection
                    poller.register(connection, select.POLLOUT)
        deadline = time.monotonic() + timeout
        while waiting and (ready := poller.poll(max(deadline - time.monotonic(), 0) * 1e3)):
            for descriptor, _ in ready:
                poller.unregister(descriptor)
                index, connection = waiting.pop(descriptor)
                status = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                answers[index] = meanings.get(status)
    return answers


def torchs_address() -> str | None:
    """Where torch has gloo listen, unless that is loopback: at the host's own name."""
    with contextlib.suppress(OSError, UnicodeError):
        for *_, target in socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM):
            if is_local(address := str(target[0])):
                return None if is_loopback(address) else address
    return None


def source_for(address: str) -> str:
    """This host's address on the route to ``address``. Sends nothing."""
    if address in ("127.0.0.1", "::1"):
        return address
    with socket.socket(_family(address), socket.SOCK_DGRAM) as route:
        route.connect(_target(address, 9))
        return str(route.getsockname()[0])


def is_local(address: str) -> bool:
    try:
        with socket.socket(_family(address), socket.SOCK_DGRAM) as candidate:
            candidate.bind(_target(address, 0))
    except OSError:
        return False
    return True
