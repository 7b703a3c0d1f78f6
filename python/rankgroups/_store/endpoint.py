"""Works out this process's rank and where the store is, without touching the network."""

import os
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlsplit

from rankgroups import _core, _values
from rankgroups.errors import LayoutError

_FORMS = "use env://, tcp://host:port or file:///path"


@dataclass(frozen=True)
class TcpEndpoint:
    host: str
    port: int
    #: Whether torchrun's agent serves there, so that every rank is a client.
    agent: bool

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class FileEndpoint:
    path: str


Endpoint = TcpEndpoint | FileEndpoint


def position(init_method: str, rank: object, world_size: object) -> tuple[int, int]:
    """The rank and world size: as given, else from the URL's query, else from the environment."""
    query = dict(parse_qsl(init_method.partition("?")[2])) if "?" in init_method else {}

    def number(given: object, name: str) -> int:
        if given is not None:
            return _values.integer(given, name)
        if name in query:
            return _parsed(query[name], f"{name} in {init_method!r}")
        return _parsed(_required(name.upper(), f"pass {name}="), name.upper())

    own, size = number(rank, "rank"), number(world_size, "world_size")
    return _core.check_rank(own, size), size


def local_rank() -> int | None:
    text = os.environ.get("LOCAL_RANK")
    return _parsed(text, "LOCAL_RANK") if text else None


def endpoint(init_method: str) -> Endpoint:
    if init_method.partition("?")[0] == "env://":
        cure = 'pass init_method="tcp://host:port"'
        address = _required("MASTER_ADDR", cure).strip("[]")
        return _tcp(address, _parsed(_required("MASTER_PORT", cure), "MASTER_PORT"), "MASTER_PORT")
    try:
        url = urlsplit(init_method)
        host, port = url.hostname, url.port
    except ValueError as error:
        raise LayoutError(f"init_method {init_method!r} is malformed: {error}; {_FORMS}") from None
    if url.scheme == "tcp" and host and port is not None and url.path in ("", "/"):
        return _tcp(host, port, f"the port in {init_method!r}")
    if url.scheme == "file" and url.path and url.netloc in ("", "localhost"):
        if os.path.isdir(url.path) or not os.path.isdir(os.path.dirname(url.path) or "."):
            raise LayoutError(f"init_method {init_method!r} must name a file in an existing folder")
        return FileEndpoint(url.path)
    raise LayoutError(f"init_method {init_method!r} is malformed; {_FORMS}")


def _tcp(host: str, port: int, what: str) -> TcpEndpoint:
    if not 0 <= port < 65536:
        raise LayoutError(f"{what} is {port}; use a port from 1 to 65535")
    agent_host = os.environ.get("MASTER_ADDR", "").strip("[]").lower()
    same_host = host.lower() == agent_host or {host, agent_host} == {"localhost", "127.0.0.1"}
    agent = (
        os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        and os.environ.get("MASTER_PORT") == str(port)
        and same_host
    )
    return TcpEndpoint(host, port, agent)


def _required(variable: str, cure: str) -> str:
    if value := os.environ.get(variable):
        return value
    raise LayoutError(f"{variable} is not set; start the job with torchrun, set it, or {cure}")


def _parsed(text: str, what: str) -> int:
    try:
        number = int(text)
    except ValueError:
        raise LayoutError(f"{what} is {text!r}; set it to an integer") from None
    return _values.integer(number, what)
