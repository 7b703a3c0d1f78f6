"""Daemon threads for calls that may block for ever.

Every start-up needs some, so they are bare: ``threading.Thread`` costs more than a round trip to
the store, and makes its caller wait for the thread to run.
"""

import _thread
import threading
from collections.abc import Callable


def start(function: Callable[[], None]) -> _thread.LockType:
    """Returns a lock that is released once ``function`` has ended, and the thread holds nothing
    of it.
    """
    ended = _thread.allocate_lock()
    ended.acquire()
    _thread.start_new_thread(_run, ([function], ended))
    return ended


def _run(holder: list[Callable[[], None]], ended: _thread.LockType) -> None:
    try:
        holder.pop()()
    finally:
        # Logging lists the thread, and a program that joins every listed thread would fail on it.
        vars(threading)["_active"].pop(_thread.get_ident(), None)
        ended.release()
