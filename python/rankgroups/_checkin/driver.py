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
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import Store

from rankgroups import _core
from rankgroups._clock import Clock
from rankgroups._store.calls import peek, root_store

Reply = tuple[str, object]

# How long the machine may run past the deadline to agree on a diagnosis, and past its verdict to
# see its peers off; and how long Ctrl-C gives it to tell them.
_DIAGNOSIS_SECONDS = 2.0
_FAREWELL_SECONDS = 4.5
_INTERRUPT_SECONDS = 0.6
_WATCH_SECONDS = 0.5
_STALL_LOG_SECONDS = 5.0

_log = logging.getLogger("rankgroups")


def summary(error: BaseException) -> str:
    """An error in a line or so, for peers."""
    return f"{type(error).__name__}: {str(error).strip()[:500]}".removesuffix(": ")


@dataclass
class _Blocking:
    """A wait or a connect that is under way."""

    until: float
    #: Whether the worker that is blocked in it still runs the machine.
    leading: bool = True
    result: Reply | Exception | None = None


class Driver:
    def __init__(
        self,
        machine: _core.CheckIn,
        store: Store,
        where: str,
        connect: Callable[[list[bytes]], None],
        clock: Clock,
    ) -> None:
        self._machine, self._where, self._connect, self._clock = machine, where, connect, clock
        self._connections = [store]
        self._addresses: list[bytes] = []
        self._busy: set[int] = set()
        self._blocking: dict[str, _Blocking] = {}
        self._changed = threading.Condition()
        self._workers: list[threading.Thread] = []
        self._nudged = self._finished = False
        #: Whether the machine ran out of time with a request still under way.
        self.abandoned = False
        self._last_step = clock.now()
        #: What stopped the machine short, if anything did.
        self.error: Exception | None = None

    def run(self) -> None:
        """Returns when the machine has finished, or has had all the time that it can have."""
        try:
            self._hand_over(("start", None))
            self._watch(self._clock.deadline + _DIAGNOSIS_SECONDS)
        except BaseException as interruption:
            self._abort(summary(interruption))
            self._watch(self._clock.now() + _INTERRUPT_SECONDS, farewell=False)
            raise
        finally:
            self._stop()

    def _watch(self, limit: float, farewell: bool = True) -> None:
        stall_log = _STALL_LOG_SECONDS
        with self._changed:
            while not self._finished:
                now = self._clock.now()
                if farewell and self._machine.verdict() is not None:
                    limit, farewell = now + _FAREWELL_SECONDS, False
                if now >= limit:
                    return
                wake = min(limit, now + _WATCH_SECONDS)
                blocked = next((b for b in self._blocking.values() if b.leading), None)
                if blocked is not None and (self._nudged or now >= blocked.until):
                    blocked.leading = self._nudged = False
                    self._hand_over(("late", None))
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
        elif "connect" not in self._blocking:
            for worker in self._workers:
                worker.join(_INTERRUPT_SECONDS)
            self.abandoned = bool(self._busy)
        self._connections = []

    def _hand_over(self, reply: Reply) -> None:
        worker = threading.Thread(target=self._work, args=[reply], name="rankgroups", daemon=True)
        self._workers.append(worker)
        worker.start()

    def _work(self, reply: Reply | None) -> None:
        try:
            while reply is not None:
                self._last_step = self._clock.now()
                request = self._machine.resume(self._last_step, *reply)
                if request is None or self.abandoned:
                    break
                reply = self._serve(*request)
            else:
                return
        except Exception as error:
            self.error = error.with_traceback(None)
        with self._changed:
            self._finished = True
            self._changed.notify_all()

    def _serve(self, operation: str, *arguments: Any) -> Reply | None:
        """``None`` if another worker has taken over meanwhile."""
        if operation == "wait":
            return self._block(operation, arguments[0], arguments[1])
        if operation == "connect":
            return self._block(operation, self._addresses, arguments[0])
        if operation == "fetch":
            self._addresses = self._connections[self._idle()].multi_get(*arguments)
            return operation, None
        if operation == "sleep":
            with self._changed:
                self._changed.wait(arguments[0] - self._clock.now())
            return operation, None
        if operation == "log":
            _log.warning("%s", *arguments)
            return operation, None
        return operation, _STORE_CALLS[operation](self._connections[self._idle()], *arguments)

    def _idle(self) -> int:
        """A blocked TCPStore call holds its connection's lock; other stores need no second."""
        index = min(set(range(len(self._connections) + 1)) - self._busy)
        if index == len(self._connections):
            first = self._connections[0]
            is_tcp = isinstance(root_store(first), dist.TCPStore)
            self._connections.append(first.clone() if is_tcp else first)
        return index

    def _block(self, operation: str, argument: Any, until: float) -> Reply | None:
        if operation in self._blocking:
            return self._rejoin(operation, until)
        index, blocking = self._idle(), _Blocking(until)
        with self._changed:
            self._busy.add(index)
            self._blocking[operation] = blocking
            if self._nudged or until < self._clock.now() + _WATCH_SECONDS:
                self._changed.notify_all()
        result = self._perform(operation, argument, index)
        with self._changed:
            self._busy.remove(index)
            blocking.result = result
            if blocking.leading:
                return self._collect(operation)
            self._changed.notify_all()
        return None

    def _perform(self, operation: str, argument: Any, index: int) -> Reply | Exception:
        try:
            if operation == "connect":
                self._connect(argument)
            else:
                # The machine ends every wait itself. One that timed out would be logged by torch.
                limit = timedelta(seconds=self._clock.remaining() + 60)
                self._connections[index].wait([argument], limit)
        except Exception as error:
            failed: Reply = ("failed", summary(error))
            return failed if operation == "connect" else error.with_traceback(None)
        return operation, None

    def _rejoin(self, operation: str, until: float) -> Reply:
        blocking = self._blocking[operation]
        with self._changed:
            self._changed.wait_for(
                lambda: blocking.result is not None or self._nudged, until - self._clock.now()
            )
            self._nudged = False
            return ("late", None) if blocking.result is None else self._collect(operation)

    def _collect(self, operation: str) -> Reply:
        result = self._blocking.pop(operation).result
        assert result is not None
        if isinstance(result, Exception):
            raise result
        return result


_STORE_CALLS: dict[str, Callable[..., object]] = {
    "exists": lambda store, key: store.check([key]),
    "peek": peek,
    "set": lambda store, key, value: store.set(key, value),
    "append": lambda store, key, value: store.append(key, value),
    "set_once": lambda store, key, value: store.compare_set(key, "", value),
    "add": lambda store, key, amount: store.add(key, amount),
    "delete": lambda store, key: store.delete_key(key),
}
