"""Further stores. Some ranks of a large job each serve one, and keys are spread by name."""

import contextlib
import resource
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import Store

from rankgroups import _core
from rankgroups._core import Clock
from rankgroups._runtime import log
from rankgroups._runtime.store import calls, dial, network
from rankgroups._runtime.store.connection import Connection
from rankgroups._runtime.store.endpoint import TcpEndpoint
from rankgroups.errors import PeerFailed

_CONNECT_SECONDS = 10.0
# Descriptors that a server leaves to its own program, beyond one for every rank of the job.
_SPARE_DESCRIPTORS = 1024

#: Each starts with the index of a store.
Writes = list[tuple[int, str, bytes]]
Reads = list[tuple[int, list[str]]]


@dataclass(frozen=True)
class Server:
    rank: int
    host: str
    address: str
    port: int

    def __str__(self) -> str:
        return f"{TcpEndpoint(self.address, self.port)} (served by rank {self.rank} on {self.host})"


class FurtherStores:
    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        self._opener: calls.OpenStore = calls.open_stock_store
        self._served: Store | None = None
        #: All ranks have the same list, from the call that made the world.
        self.servers: list[Server] = []
        self._connections: dict[Server, Connection] = {}
        self._reported: set[Server] = set()

    def offer(
        self, ranks_per_store: int, address: str, opener: calls.OpenStore
    ) -> tuple[str, int] | None:
        """Serves a store at ``address``, if that falls to this rank and it can. Returns where."""
        self.close()
        self._opener = opener
        is_due = _core.serves_store(self._rank, self._world_size, ranks_per_store)
        if not (is_due and address and _make_room(self._world_size)):
            return None
        with contextlib.suppress(OSError, dist.DistError):
            dial.end_reverse_lookups(opener)
            listener = network.listen(address, 0)
            port, limit = listener.getsockname()[1], timedelta(seconds=_CONNECT_SECONDS)
            self._served = opener(address, port, True, listener.detach(), limit, True, False)
            return address, port
        return None

    def close(self) -> None:
        self._served, self.servers, self._connections = None, [], {}

    def _server_for(self, name: str) -> Server | None:
        index = _core.store_for(name, len(self.servers))
        return None if index is None else self.servers[index]

    def relay(self, writes: Writes, reads: Reads) -> list[bytes]:
        """Writes to the stores of these indices, and then reads, blocking for each key."""
        for index, key, value in writes:
            self.require(index).set(key, value)  # type: ignore[arg-type]
        return [value for index, keys in reads for value in self.require(index).multi_get(keys)]

    def require(self, index: int) -> Store:
        """It blocks, and suits a worker thread."""
        server = self.servers[index]
        try:
            return (self._connections.get(server) or self._connect(server)).store
        except dist.DistError as error:
            raise PeerFailed(
                f"rank {self._rank} cannot reach the further store at {server}. If that rank is "
                "running, open its host's ports or set RANKGROUPS_RANKS_PER_STORE=0."
            ) from error

    def require_for(self, name: str) -> Store:
        index = _core.store_for(name, len(self.servers))
        assert index is not None
        return self.require(index)

    def find(self, name: str, clock: Clock) -> Connection | None:
        """The store for ``name``, if there are any and it can be reached soon."""
        if (server := self._server_for(name)) is None:
            return None
        if known := self._connections.get(server):
            return known
        patience = Clock(min(_CONNECT_SECONDS, clock.remaining() / 4))

        def work() -> Connection:
            # torch would try a closed port again and again.
            network.probe(server.address, server.port, patience.timeout + 0.5)
            return self._connect(server)

        try:
            return dial.by_deadline(work, patience)
        except (OSError, dist.DistError, dial.NoAnswer):
            self.give_up(name, clock)
            return None

    def _connect(self, server: Server) -> Connection:
        limit = timedelta(seconds=_CONNECT_SECONDS)
        store = self._opener(server.address, server.port, False, None, limit, True, False)
        store.set_timeout(calls.ENDLESS)
        connection = Connection(store, self._rank, self._world_size)
        connection.where = str(server)
        return self._connections.setdefault(server, connection)

    def give_up(self, name: str, clock: Clock) -> None:
        """For now: the next call that needs this store tries it afresh."""
        # The time that it has cost is no member's fault.
        clock.restart()
        if (server := self._server_for(name)) is None:
            return
        self._connections.pop(server, None)
        if server not in self._reported:
            self._reported.add(server)
            log.warn(
                f"rank {self._rank} has lost the further store at {server}, and uses the job's own "
                "in its place. That rank has exited, is stopped or is cut off."
            )

    def losses(self) -> str:
        """What to add to an error."""
        lost = sorted(self._reported, key=lambda server: server.rank)[:4]
        return "".join(f"\n  The further store at {server} has not answered." for server in lost)


def _make_room(world_size: int) -> bool:
    """Every rank may connect to one server, and one whose descriptors run out drops connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < world_size + _SPARE_DESCRIPTORS:
        return False
    wanted = min(2 * world_size + _SPARE_DESCRIPTORS, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return True
