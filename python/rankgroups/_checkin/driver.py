"""Carries out the check-in machine's requests, by a deadline and open to Ctrl-C.

Store calls and constructors block without regard to either, so a worker thread runs the machine
while the caller's thread only watches. In a quick start that one worker does everything. When a
wait is late, a new worker takes over on a further connection, and the old one stays behind as the
wait's owner.
"""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch.distributed import Store

from rankgroups._clock import TICK_SECONDS, Clock
from rankgroups._core import Reply, Request
from rankgroups._store import calls, network

# How long Ctrl-C gives the machine to tell its peers.
INTERRUPT_SECONDS = 0.6
_STALL_LOG_SECONDS = 5.0
_PROBE_SECONDS = 0.1

_log = logging.getLogger("rankgroups")


class Machine(Protocol):
    def resume(self, running: float, suspended: float, reply: Reply | None) -> Request | None: ...
    def store_is_lost_at(self) -> float: ...
    def abort(self, reason: str) -> None: ...


@dataclass
class Builder:
    #: Takes a store that is not otherwise in use, the request, and the addresses fetched for it.
    connect: Callable[[Store, Request.Connect, list[bytes]], None]
    #: The index of the step that ``connect`` is in.
    step: Callable[[], int]


def summary(error: BaseException) -> str:
    """An error in a line or so, for peers."""
    text = f"{type(error).__name__}: {str(error).strip()[:500]}".removesuffix(": ")
    return text.encode(errors="backslashreplace").decode()


@dataclass
class _Blocking:
    """A wait, a fetch or a connect that is under way."""

    until: float
    late: Callable[[], Reply]
    #: Whether the worker that is blocked in it still runs the machine.
    leading: bool = True
    result: Reply | Exception | None = None


class Driver:
    def __init__(
        self,
        machine: Machine,
        store: Store,
        where: str,
        builder: Builder,
        clock: Clock,
        store_is_busy: bool = False,
    ) -> None:
        self._machine, self._where, self._builder, self._clock = machine, where, builder, clock
        self._connections = [store]
        self._addresses: list[bytes] = []
        self._taken = {0} if store_is_busy else set()
        self._busy: set[int] = set()
        self._blocking: dict[type[Request], _Blocking] = {}
        self._changed = threading.Condition()
        self._workers: list[threading.Thread] = []
        self._nudged = self._finished = False
        #: Whether the machine ran out of time with a request still under way.
        self.abandoned = False
        self._last_step = clock.now()
        #: What stopped the machine short, if anything did.
        self.error: Exception | None = None

    def run(self) -> None:
        """Returns when the machine has finished, or the store has been silent for too long."""
        try:
            self._clock.watch(True)
            self._hand_over(None)
            self._watch(self._machine.store_is_lost_at)
        except BaseException as interruption:
            self._abort(summary(interruption))
            limit = self._clock.now() + INTERRUPT_SECONDS
            self._watch(lambda: limit)
            raise
        finally:
            self._clock.watch(False)
            self._stop()

    @property
    def left_the_store_free(self) -> bool:
        """Whether no thread of this run can still be blocked in the first connection."""
        return not self.abandoned and 0 not in self._busy

    def _watch(self, limit: Callable[[], float]) -> None:
        stall_log = _STALL_LOG_SECONDS
        with self._changed:
            while not self._finished and (now := self._clock.now()) < limit():
                wake = min(limit(), now + TICK_SECONDS)
                blocked = next((b for b in self._blocking.values() if b.leading), None)
                if blocked is not None and (self._nudged or now >= blocked.until):
                    blocked.leading = self._nudged = False
                    self._hand_over(blocked.late())
                elif blocked is not None:
                    wake = min(wake, blocked.until)
                elif now - self._last_step > stall_log:
                    stall_log += min(stall_log, 60)
                    _log.warning("still waiting for an answer from the store at %s", self._where)
                self._changed.wait(wake - now)

    def _abort(self, reason: str) -> None:
        self._machine.abort(reason)
        with self._changed:
            self._nudged = True
            self._changed.notify_all()

    def _stop(self) -> None:
        if not self._finished:
            self.abandoned = True
            self._abort("it stopped waiting for the store")
        elif Request.Connect not in self._blocking:
            for worker in self._workers:
                worker.join(INTERRUPT_SECONDS)
            self.abandoned = bool(self._busy)
        self._connections = []

    def _hand_over(self, reply: Reply | None) -> None:
        worker = threading.Thread(target=self._work, args=[reply], name="rankgroups", daemon=True)
        self._workers.append(worker)
        worker.start()

    def _work(self, reply: Reply | None) -> None:
        try:
            while True:
                self._last_step = self._clock.now()
                request = self._machine.resume(self._last_step, self._clock.suspended, reply)
                if request is None or self.abandoned:
                    break
                if (reply := self._serve(request)) is None:
                    return
        except Exception as error:
            self.error = error.with_traceback(None)
        with self._changed:
            self._finished = True
            self._changed.notify_all()

    def _serve(self, request: Request) -> Reply | None:
        """``None`` if another worker has taken over meanwhile."""
        match request:
            case Request.Peek(key):
                return Reply.Value(calls.peek(self._store(), key))
            case Request.Append(key, value):
                self._store().append(key, value)  # type: ignore[attr-defined]
            case Request.Add(key, amount):
                return Reply.Sum(self._store().add(key, amount))
            case Request.Wait() | Request.Fetch() | Request.Connect():
                return self._block(request)
            case Request.Set(key, value):
                self._store().set(key, value)  # type: ignore[arg-type]
            case Request.SetOnce(key, value):
                return Reply.Value(self._store().compare_set(key, "", value))  # type: ignore[arg-type]
            case Request.Delete(key):
                self._store().delete_key(key)
            case Request.Exists(key):
                return Reply.Found(self._store().check([key]))
            case Request.Probe(beacons):
                return Reply.Probed(network.listening(beacons, _PROBE_SECONDS))
            case Request.Sleep(until):
                with self._changed:
                    self._changed.wait(until - self._clock.now())
            case Request.Log(message):
                _log.warning("%s", message)
            case _:
                raise TypeError(f"the check-in made the unknown request {request!r}")
        return Reply.Done()

    def _store(self) -> Store:
        return self._connections[self._idle()]

    def _idle(self) -> int:
        index = min(set(range(len(self._connections) + 1)) - self._busy - self._taken)
        if index == len(self._connections):
            self._connections.append(calls.another_connection(self._connections[0]))
        return index

    def _block(self, request: Request.Wait | Request.Fetch | Request.Connect) -> Reply | None:
        kind = type(request)
        if kind in self._blocking:
            return self._rejoin(kind, request.until)
        index, blocking = self._idle(), _Blocking(request.until, Reply.Late)
        if kind is Request.Connect:
            blocking.late = lambda: Reply.Connecting(self._builder.step())
        store = self._connections[index]
        with self._changed:
            self._busy.add(index)
            self._blocking[kind] = blocking
            if self._nudged or request.until < self._clock.now() + TICK_SECONDS:
                self._changed.notify_all()
        result = self._perform(request, store)
        with self._changed:
            self._busy.remove(index)
            blocking.result = result
            if blocking.leading:
                return self._collect(kind)
            self._changed.notify_all()
        return None

    def _perform(
        self, request: Request.Wait | Request.Fetch | Request.Connect, store: Store
    ) -> Reply | Exception:
        try:
            if isinstance(request, Request.Wait):
                store.wait([request.key], calls.ENDLESS)
            elif isinstance(request, Request.Fetch):
                self._addresses = store.multi_get(request.keys)
            else:
                self._builder.connect(store, request, self._addresses)
        except Exception as error:
            connecting = isinstance(request, Request.Connect)
            return Reply.Failed(summary(error)) if connecting else error.with_traceback(None)
        return Reply.Done()

    def _rejoin(self, kind: type[Request], until: float) -> Reply:
        blocking = self._blocking[kind]
        with self._changed:
            while (
                blocking.result is None and not self._nudged and (now := self._clock.now()) < until
            ):
                self._changed.wait(until - now)
            self._nudged = False
            return blocking.late() if blocking.result is None else self._collect(kind)

    def _collect(self, kind: type[Request]) -> Reply:
        result = self._blocking.pop(kind).result
        assert result is not None
        if isinstance(result, Exception):
            raise result
        return result
