"""Works out this process's rank and where the store is, without touching the network."""

import os
from typing import NamedTuple
from urllib.parse import SplitResult, parse_qsl, urlsplit

from rankgroups import _core
from rankgroups._layout import environment, launchers, values
from rankgroups._torch import features
from rankgroups.errors import LayoutError

_FORMS = "use env://, tcp://host:port or file:///path"


class TcpEndpoint(NamedTuple):
    host: str
    port: int
    #: Whether torchrun's agent serves there, so that every rank is a client.
    agent: bool = False
    #: Whether the agent serves on that port, though perhaps of another host.
    has_agents_port: bool = False
    use_libuv: bool = True
    #: Whether to behave as torch's rendezvous does: rank 0 listens everywhere, keys lie under
    #: torch's prefix, and clients are counted, in case rank 0 is torch's and waits for them.
    like_torch: bool = False

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class FileEndpoint(NamedTuple):
    path: str

    def __str__(self) -> str:
        return self.path


class HandlerEndpoint(NamedTuple):
    """A store that ``torch.distributed.rendezvous`` opens, running the program's own code."""

    url: str
    #: Where it is, if the scheme is one of torch's.
    place: TcpEndpoint | FileEndpoint | None = None

    def __str__(self) -> str:
        return self.url


Endpoint = TcpEndpoint | FileEndpoint | HandlerEndpoint


def position(init_method: str, rank: object, world_size: object) -> tuple[int, int]:
    """The rank and world size: as given, else from the URL's query, else from the environment."""
    query = _query(init_method)

    def number(given: object, name: str) -> int | None:
        # As in torch, -1 stands for no value.
        if given is not None and (value := values.integer(given, name)) != -1:
            return value
        if name in query:
            return environment.parse_integer(query[name], f"{name} in {init_method!r}")
        return None

    own, size = number(rank, "rank"), number(world_size, "world_size")
    own = launchers.rank() if own is None else own
    size = launchers.world_size() if size is None else size
    return _core.check_rank(own, size), size


def parse(
    init_method: str, folder_may_come: bool = False, position: tuple[int, int] | None = None
) -> Endpoint:
    """With this process's rank and the world's size, the launcher may fill in the address."""
    use_libuv = _query(init_method).get("use_libuv", os.environ.get("USE_LIBUV", "1")) == "1"
    if init_method[:4].lower() == "env:":
        cure = 'pass init_method="tcp://host:port" with rank 0\'s host'
        found = launchers.step_address(*position) if position else {}
        address = environment.required("MASTER_ADDR", cure, found.get("MASTER_ADDR", ""))
        number = environment.required_integer("MASTER_PORT", cure, found.get("MASTER_PORT", ""))
        return _tcp(address.strip("[]"), number, "MASTER_PORT", use_libuv)
    try:
        url = urlsplit(init_method)
        host, port = (url.hostname, url.port) if url.scheme == "tcp" else (None, None)
    except ValueError as error:
        raise LayoutError(f"init_method {init_method!r} is malformed: {error}; {_FORMS}") from None
    if host and port is not None:
        return _tcp(host, port, f"the port in {init_method!r}", use_libuv)
    if url.scheme == "file" and url.path:
        return _file(url, init_method, folder_may_come)
    if url.scheme not in ("tcp", "file") and features.has_rendezvous_handler(url.scheme):
        return HandlerEndpoint(init_method)
    raise LayoutError(f"init_method {init_method!r} is malformed; {_FORMS}")


def _query(init_method: str) -> dict[str, str]:
    return dict(parse_qsl(init_method.partition("?")[2])) if "?" in init_method else {}


def _file(url: SplitResult, init_method: str, folder_may_come: bool) -> FileEndpoint:
    if os.path.isdir(url.path) or not (
        folder_may_come or os.path.isdir(os.path.dirname(url.path) or ".")
    ):
        raise LayoutError(f"init_method {init_method!r} must name a file in an existing folder")
    return FileEndpoint(url.path)


def _tcp(host: str, port: int, what: str, use_libuv: bool) -> TcpEndpoint:
    if not 0 <= port < 65536:
        raise LayoutError(f"{what} is {port}; use a port from 1 to 65535")
    agent_host = os.environ.get("MASTER_ADDR", "").strip("[]")
    is_agents = _has_agent_at(port)
    return TcpEndpoint(host, port, is_agents and same_host(host, agent_host), is_agents, use_libuv)


def _has_agent_at(port: int) -> bool:
    """Whether torchrun's agent serves a store on this port, of some host."""
    in_use = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return in_use and os.environ.get("MASTER_PORT") == str(port)


def same_host(first: str, second: str) -> bool:
    """As far as the spelling shows."""
    return first.lower() == second.lower() or {first, second} == {"localhost", "127.0.0.1"}
