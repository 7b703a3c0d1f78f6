"""Carries out the check-in machine's requests, by a deadline and open to Ctrl-C.

Store calls and constructors block without regard to either, so a worker thread runs the machine
while the caller's thread only watches. In a quick start that one worker does everything. When a
wait is late, a new worker takes over on a further connection, and the old one stays behind as the
wait's owner.
"""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Protocol

from torch.distributed import Store

from rankgroups import _threads
from rankgroups._clock import TICK_SECONDS, Clock
from rankgroups._core import Reply, Request
from rankgroups._store import calls, network

# How long Ctrl-C gives the machine to tell its peers.
INTERRUPT_SECONDS = 0.6
_STALL_LOG_SECONDS = 5.0
_PROBE_SECONDS = 0.1
_DONE = Reply.Done()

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
    is_connect: bool
    result: Reply | Exception | None = None


#: Wakes one thread. A ring that comes before the sleep ends it at once.
_Bell = SimpleQueue[None]


def _sleep(bell: _Bell, seconds: float) -> None:
    with contextlib.suppress(Empty):
        bell.get(timeout=max(seconds, 0))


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
        #: What the worker that runs the machine is blocked in.
        self._leading: _Blocking | None = None
        self._lock = threading.Lock()
        self._watcher_bell: _Bell = SimpleQueue()
        self._worker_bell: _Bell = SimpleQueue()
        self._workers: list[threading.Lock] = []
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
        while not self._finished and (now := self._clock.now()) < (end := limit()):
            wake = min(end, now + TICK_SECONDS)
            with self._lock:
                blocked = self._leading
                if blocked is not None and (self._nudged or now >= blocked.until):
                    self._leading, self._nudged = None, False
                    self._hand_over(self._late(blocked))
                elif blocked is not None:
                    wake = min(wake, blocked.until)
            if blocked is None and now - self._last_step > stall_log:
                stall_log += min(stall_log, 60)
                _log.warning("still waiting for an answer from the store at %s", self._where)
            _sleep(self._watcher_bell, wake - now)

    def _late(self, blocking: _Blocking) -> Reply:
        return Reply.Connecting(self._builder.step()) if blocking.is_connect else Reply.Late()

    def _abort(self, reason: str) -> None:
        self._machine.abort(reason)
        self._nudged = True
        self._worker_bell.put(None)

    def _stop(self) -> None:
        if not self._finished:
            self.abandoned = True
            self._abort("it stopped waiting for the store")
        elif Request.Connect not in self._blocking:
            for ended in self._workers:
                ended.acquire(timeout=INTERRUPT_SECONDS)
            self.abandoned = bool(self._busy)
        self._connections = []

    def _hand_over(self, reply: Reply | None) -> None:
        self._workers.append(_threads.start(functools.partial(self._work, reply)))

    def _work(self, reply: Reply | None) -> None:
        resume, clock = self._machine.resume, self._clock
        try:
            while True:
                self._last_step = clock.now()
                request = resume(self._last_step, clock.suspended, reply)
                if request is None or self.abandoned:
                    break
                if (reply := self._serve(request)) is None:
                    return
        except Exception as error:
            self.error = error.with_traceback(None)
        self._finished = True
        self._watcher_bell.put(None)

    def _serve(self, request: Request) -> Reply | None:
        """``None`` if another worker has taken over meanwhile."""
        match request:
            case Request.Append():
                self._store().append(request.key, request.value)  # type: ignore[attr-defined]
            case Request.Add():
                return Reply.Sum(self._store().add(request.key, request.amount))
            case Request.Peek():
                return Reply.Value(calls.peek(self._store(), request.key))
            case Request.Wait() | Request.Connect() | Request.Fetch():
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
                _sleep(self._worker_bell, until - self._clock.now())
            case Request.Log(message):
                _log.warning("%s", message)
            case _:
                raise TypeError(f"the check-in made the unknown request {request!r}")
        return _DONE

    def _store(self) -> Store:
        return self._connections[self._idle()]

    def _idle(self) -> int:
        index = 0
        while index in self._busy or index in self._taken:
            index += 1
        if index == len(self._connections):
            self._connections.append(calls.another_connection(self._connections[0]))
        return index

    def _block(self, request: Request.Wait | Request.Fetch | Request.Connect) -> Reply | None:
        kind = type(request)
        if kind in self._blocking:
            return self._rejoin(kind, request.until)
        index, blocking = self._idle(), _Blocking(request.until, kind is Request.Connect)
        store = self._connections[index]
        self._busy.add(index)
        self._blocking[kind] = self._leading = blocking
        if self._nudged or blocking.until < self._last_step + TICK_SECONDS:
            self._watcher_bell.put(None)
        result = self._perform(request, store)
        with self._lock:
            self._busy.remove(index)
            blocking.result = result
            if self._leading is blocking:
                self._leading = None
                return self._collect(kind)
        self._worker_bell.put(None)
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
        return _DONE

    def _rejoin(self, kind: type[Request], until: float) -> Reply:
        blocking = self._blocking[kind]
        while blocking.result is None and not self._nudged and (now := self._clock.now()) < until:
            _sleep(self._worker_bell, until - now)
        self._nudged = False
        return self._late(blocking) if blocking.result is None else self._collect(kind)

    def _collect(self, kind: type[Request]) -> Reply:
        result = self._blocking.pop(kind).result
        assert result is not None
        if isinstance(result, Exception):
            raise result
        return result
