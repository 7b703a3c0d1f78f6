"""The threads of a check-in, and the calls that they make. rust/driver tells them which."""

import functools
import time
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from threading import Lock

from torch.distributed import Store

from rankgroups import _core
from rankgroups._runtime import log as _log
from rankgroups._runtime import threads
from rankgroups._runtime.engines.base import Engine
from rankgroups._runtime.store import calls, further, network
from rankgroups._runtime.store.connection import Connection

_STALL_LOG_SECONDS = 5.0
_PROBE_SECONDS = 0.1
_POLL_SECONDS = 0.1
_KEPT_AT_EACH_END = 300

#: Takes a store that is not otherwise in use, the peers' addresses, and how to relay the others.
Build = Callable[[Store, list[bytes], further.Writes, further.Reads], None]
#: Wakes one thread. A ring that comes before the sleep ends it at once.
_Bell = SimpleQueue[None]


def summary(error: BaseException) -> str:
    """An error in one line, for peers. NCCL's errors give their cause last."""
    message = " ".join(str(error).partition("\nException raised from")[0].split())
    if len(message) > 2 * _KEPT_AT_EACH_END:
        message = f"{message[:_KEPT_AT_EACH_END]} ... {message[-_KEPT_AT_EACH_END:]}"
    text = f"{type(error).__name__}: {message}".removesuffix(": ")
    return text.encode(errors="backslashreplace").decode()


def _sleep(bell: _Bell, seconds: float) -> None:
    try:
        bell.get(timeout=seconds)
    except Empty:
        return


class Host:
    def __init__(
        self,
        driver: _core.Driver,
        met_in: Connection,
        engine: Engine,
        build: Build,
        pool: threads.Pool,
    ) -> None:
        self._driver, self._engine, self._build = driver, engine, build
        self._start = threads.start if engine.starts_threads else pool.start
        self.stores, self._polls = [met_in.store], not met_in.may_block
        self.watcher_bell: _Bell = SimpleQueue()
        self.worker_bell: _Bell = SimpleQueue()
        self._workers: list[Lock] = []
        self._fetched: list[bytes] = []
        self.connect_error: Exception | None = None

    def run(self, where: str) -> None:
        """Returns when the machine has finished, or the store has been silent for too long."""
        try:
            self._watch(where)
        except BaseException as interruption:
            self._driver.interrupt(self, summary(interruption))
            self._watch(where)
            raise

    def stop(self) -> tuple[BaseException | None, bool, bool]:
        """The error, whether a request was abandoned, and whether the given store is free."""
        try:
            for ended in self._workers if self._driver.is_winding_down() else ():
                ended.acquire(timeout=_core.GRACE_SECONDS)
        finally:
            ending, self.stores = self._driver.stop(self), []
        return ending

    def _watch(self, where: str) -> None:
        stall_log = _STALL_LOG_SECONDS
        while look := self._driver.look():
            worker, seconds, silence = look
            if worker is not None:
                self._workers.append(self._start(functools.partial(self._work, worker)))
            if silence > stall_log:
                stall_log += min(stall_log, 60)
                _log.warn(f"still waiting for an answer from the store at {where}")
            _sleep(self.watcher_bell, seconds)

    def _work(self, worker: _core.Worker) -> None:
        returned, raised = None, None
        while call := worker.step(self, returned, raised):
            try:
                returned, raised = call[0](*call[1]), None
            except BaseException as error:
                raised = error.with_traceback(None)

    def _poll(self, store: Store, keys: list[str]) -> bool:
        """Whether the keys came before the check-in stopped."""
        pause = 0.001
        while self.stores:
            if store.check(keys):
                return True
            time.sleep(pause)
            pause = min(pause * 1.2, _POLL_SECONDS)
        return False

    # The workers' calls that are not a store's.

    def open(self) -> None:
        self.stores.append(calls.another_connection(self.stores[0]))

    def sleep(self, seconds: float) -> None:
        _sleep(self.worker_bell, seconds)

    def wait(self, store: Store, key: str) -> None:
        if self._polls:
            self._poll(store, [key])
        else:
            store.wait([key], calls.ENDLESS)

    def fetch(self, store: Store, keys: list[str]) -> None:
        if not self._polls or self._poll(store, keys):
            self._fetched = store.multi_get(keys)

    def connect(
        self, store: Store, carried: list[bytes], writes: further.Writes, reads: further.Reads
    ) -> tuple[int, str] | None:
        """Returns in which step and why it failed, if it did."""
        try:
            self._build(store, carried + self._fetched, writes, reads)
        except Exception as error:
            # Its frames would keep what was built so far alive.
            self.connect_error = error.with_traceback(None)
            return self.step(), summary(error)
        return None

    def step(self) -> int:
        return self._engine.step

    def probe(self, beacons: Sequence[tuple[str, int]]) -> list[bool | None]:
        return network.listening(beacons, _PROBE_SECONDS)

    def log(self, message: str) -> None:
        _log.warn(message)
