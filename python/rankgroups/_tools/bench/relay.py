"""A relay in front of the store, which counts each rank's round trips and can add latency."""

import asyncio
import contextlib
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

from rankgroups._tools import launch


class Relay:
    """Rank ``r`` reaches the store at ``ports[r]``, which is how its traffic is told apart."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self.ports: list[int] = pipe.recv()

    def round_trips(self) -> list[int]:
        """Per rank, how often the store has answered since the last call."""
        return self._take("round_trips")

    def bytes(self) -> list[int]:
        """Per rank, how much has passed in both directions since the last call."""
        return self._take("bytes")

    def _take(self, kind: str) -> list[int]:
        self._pipe.send(kind)
        counts: Counter[int] = self._pipe.recv()
        return [counts[rank] for rank in range(len(self.ports))]


@contextlib.contextmanager
def relay(store_port: int, world_size: int, round_trip_seconds: float = 0.0) -> Iterator[Relay]:
    def main(pipe: Connection) -> None:
        asyncio.run(_serve(pipe, store_port, world_size, round_trip_seconds / 2))

    with launch.Processes() as process:
        pipe = process.start(0, main)
        yield Relay(pipe)


async def _serve(pipe: Connection, store_port: int, world_size: int, delay: float) -> None:
    counts: dict[str, Counter[int]] = {"round_trips": Counter(), "bytes": Counter()}

    async def listen(rank: int) -> asyncio.Server:
        async def link(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            answers, requests = await asyncio.open_connection("127.0.0.1", store_port)
            asked = False

            def on_request(length: int) -> None:
                nonlocal asked
                counts["bytes"][rank] += length
                asked = True

            def on_answer(length: int) -> None:
                nonlocal asked
                counts["bytes"][rank] += length
                counts["round_trips"][rank] += asked
                asked = False

            await asyncio.gather(
                _forward(reader, requests, delay, on_request),
                _forward(answers, writer, delay, on_answer),
            )

        return await asyncio.start_server(link, sock=launch.listen())

    servers = [await listen(rank) for rank in range(world_size)]
    pipe.send([server.sockets[0].getsockname()[1] for server in servers])
    with contextlib.suppress(EOFError):
        while True:
            asked = counts[await asyncio.to_thread(pipe.recv)]
            pipe.send(asked.copy())
            asked.clear()


async def _forward(
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    delay: float,
    note: Callable[[int], None],
) -> None:
    writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()
    clock = asyncio.get_running_loop().time

    async def deliver() -> None:
        while (item := await in_flight.get())[1]:
            await asyncio.sleep(item[0] - clock())
            writer.write(item[1])
        writer.close()

    delivery = asyncio.create_task(deliver())
    with contextlib.suppress(ConnectionError):
        while data := await reader.read(1 << 16):
            note(len(data))
            in_flight.put_nowait((clock() + delay, data))
    in_flight.put_nowait((0, b""))
    await delivery
