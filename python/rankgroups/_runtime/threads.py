"""Daemon threads for calls that may block for ever.

Every start-up needs some, so they are bare: ``threading.Thread`` costs more than a round trip to
the store, and makes its caller wait for the thread to run.
"""

import _thread
import threading
from collections.abc import Callable

#: Runs a function on another thread. It returns a lock that is released once the function has
#: ended, and the thread holds nothing of it.
Start = Callable[[Callable[[], None]], _thread.LockType]
#: A function in a list, so that it can be taken out, and its lock.
_Task = tuple[list[Callable[[], None]], _thread.LockType]

_IDLE_SECONDS = 0.05

_this_thread = threading.local()


def start(function: Callable[[], None]) -> _thread.LockType:
    ended = _held_lock()
    _thread.start_new_thread(_run_once, ([function], ended))
    return ended


def never_end() -> None:
    """If this thread is one of ``start``'s, it sleeps for good after its function has ended."""
    _this_thread.stays = True


def _run_once(holder: list[Callable[[], None]], ended: _thread.LockType) -> None:
    _run(holder, ended)
    if vars(_this_thread):
        _held_lock().acquire()


class _Seat:
    """Where a thread waits for one task. The first to fill it decides whether it gets one."""

    def __init__(self) -> None:
        self._content: dict[None, _Task | None] = {}
        self._bell = _held_lock()

    def offer(self, task: _Task) -> bool:
        if is_taken := self._content.setdefault(None, task) is task:
            self._bell.release()
        return is_taken

    def wait(self) -> _Task | None:
        self._bell.acquire(timeout=_IDLE_SECONDS)
        return self._content.setdefault(None, None)


class Pool:
    """Threads that stay for a moment, in case another call follows. A busy one delays nobody."""

    def __init__(self) -> None:
        # By the caller's kernel thread. A forked child has none of the threads, and under gevent
        # they run only while the kernel thread that started them yields.
        self._seats: dict[int, _Seat] = {}

    def start(self, function: Callable[[], None]) -> _thread.LockType:
        caller, task = _thread.get_native_id(), ([function], _held_lock())
        seat = self._seats.pop(caller, None)
        if seat is None or not seat.offer(task):
            _thread.start_new_thread(self._serve, (caller, task))
        return task[1]

    def _serve(self, caller: int, task: _Task | None) -> None:
        while task is not None:
            _run(*task)
            seat = self._seats[caller] = _Seat()
            task = seat.wait()


def _held_lock() -> _thread.LockType:
    lock = _thread.allocate_lock()
    lock.acquire()
    return lock


def _run(holder: list[Callable[[], None]], ended: _thread.LockType) -> None:
    try:
        holder.pop()()
    finally:
        # Logging lists the thread, and a program that joins every listed thread would fail on it.
        vars(threading)["_active"].pop(_thread.get_ident(), None)
        ended.release()
