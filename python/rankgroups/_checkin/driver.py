"""What the Rust driver needs of Python: a watcher that takes signals, and calls into torch."""

import logging
from collections.abc import Callable, Sequence

from torch.distributed import Store

from rankgroups import _core, _threads
from rankgroups._engines.base import Engine
from rankgroups._store import calls, further, network

_STALL_LOG_SECONDS = 5.0
_PROBE_SECONDS = 0.1

_log = logging.getLogger("rankgroups")

#: Takes a store that is not otherwise in use, the peers' addresses, and how to relay the others.
Build = Callable[[Store, list[bytes], further.Writes, further.Reads], None]


def summary(error: BaseException) -> str:
    """An error in a line or so, for peers."""
    text = f"{type(error).__name__}: {str(error).strip()[:500]}".removesuffix(": ")
    return text.encode(errors="backslashreplace").decode()


class Host:
    """The driver's workers call this."""

    endless = calls.ENDLESS
    another_connection = staticmethod(calls.another_connection)
    leave = staticmethod(_threads.unlist)

    def __init__(self, engine: Engine, build: Build) -> None:
        self._engine, self._build = engine, build

    def connect(
        self, store: Store, addresses: list[bytes], writes: further.Writes, reads: further.Reads
    ) -> str | None:
        """Returns why it failed, if it did."""
        try:
            self._build(store, addresses, writes, reads)
        except Exception as error:
            return summary(error)
        return None

    def step(self) -> int:
        return self._engine.step

    def probe(self, beacons: Sequence[tuple[str, int]]) -> list[bool | None]:
        return network.listening(beacons, _PROBE_SECONDS)

    def log(self, message: str) -> None:
        _log.warning("%s", message)


def run(driver: _core.Driver, where: str) -> None:
    """Returns when the machine has finished, or the store has been silent for too long."""
    stall_log = _STALL_LOG_SECONDS
    try:
        driver.start()
        while (silence := driver.watch()) is not None:
            if silence > stall_log:
                stall_log += min(stall_log, 60)
                _log.warning("still waiting for an answer from the store at %s", where)
    except BaseException as interruption:
        driver.interrupt(summary(interruption))
        while driver.watch() is not None:
            pass
        raise
