"""Daemon threads for calls that may block for ever.

Every start-up needs some, so they are bare: ``threading.Thread`` costs more than a round trip to
the store, and makes its caller wait for the thread to run.
"""

import _thread
import os
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

#: Runs a function on another thread. It returns a lock that is released once the function has
#: ended, and the thread holds nothing of it.
Start = Callable[[Callable[[], None]], _thread.LockType]
#: A function in a list, so that it can be taken out, and its lock.
_Task = tuple[list[Callable[[], None]], _thread.LockType]

_IDLE_SECONDS = 0.05


def start(function: Callable[[], None]) -> _thread.LockType:
    task = _task(function)
    _thread.start_new_thread(_run, task)
    return task[1]


class Pool:
    """Threads that stay for a moment, in case another call follows. A busy one delays nobody."""

    def __init__(self) -> None:
        self._idle: list[SimpleQueue[_Task]] = []
        self._pid = os.getpid()

    def start(self, function: Callable[[], None]) -> _thread.LockType:
        if self._pid != os.getpid():
            # A forked child has the list, but not the threads.
            return start(function)
        task = _task(function)
        try:
            self._idle.pop().put(task)
        except IndexError:
            _thread.start_new_thread(self._serve, task)
        return task[1]

    def _serve(self, holder: list[Callable[[], None]], ended: _thread.LockType) -> None:
        inbox: SimpleQueue[_Task] = SimpleQueue()
        while True:
            _run(holder, ended)
            self._idle.append(inbox)
            try:
                holder, ended = inbox.get(timeout=_IDLE_SECONDS)
            except Empty:
                try:
                    return self._idle.remove(inbox)
                except ValueError:
                    # A caller has just taken this thread.
                    holder, ended = inbox.get()


def _task(function: Callable[[], None]) -> _Task:
    ended = _thread.allocate_lock()
    ended.acquire()
    return [function], ended


def _run(holder: list[Callable[[], None]], ended: _thread.LockType) -> None:
    try:
        holder.pop()()
    finally:
        # Logging lists the thread, and a program that joins every listed thread would fail on it.
        vars(threading)["_active"].pop(_thread.get_ident(), None)
        ended.release()
