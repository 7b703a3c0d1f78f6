"""Raises an exception in another thread, and keeps it raised until that thread has taken it."""

import ctypes
import sys
import threading
import time
import weakref
from types import FrameType

from rankgroups import _core

_POLL = 0.01


class Interrupt(BaseException):
    """A peer has failed, and the restartable function starts again. Let it pass."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        _in_flight.add(self)


_in_flight: weakref.WeakSet[Interrupt] = weakref.WeakSet()


class Target:
    """The thread that makes it, for as long as that runs code below ``frame``."""

    def __init__(self, frame: FrameType) -> None:
        # Python reads it under the GIL as it raises, so nothing is raised once it is 0.
        self._thread, self._frame = ctypes.c_ulong(threading.get_ident()), id(frame)
        _in_flight.clear()

    @property
    def is_open(self) -> bool:
        return self._thread.value != 0

    @property
    def is_this_thread(self) -> bool:
        return self._thread.value == threading.get_ident()

    def close(self) -> None:
        self._thread.value = 0

    def interrupt(self) -> None:
        """The thread raises before it runs any more Python."""
        # A module that is half imported often cannot be imported again.
        deadline = time.monotonic() + _core.seconds("abort")
        while self._is_importing() and time.monotonic() < deadline:
            time.sleep(_POLL)
        if not _in_flight:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(self._thread, ctypes.py_object(Interrupt))

    def insist(self) -> None:
        """Interrupts it again whenever the exception is swallowed, as it is in a ``__del__``."""
        while self.is_open:
            self.interrupt()
            time.sleep(_POLL)

    def _is_importing(self) -> bool:
        frame = sys._current_frames().get(self._thread.value)  # noqa: SLF001
        while frame is not None and id(frame) != self._frame:
            if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
                return True
            frame = frame.f_back
        return False
