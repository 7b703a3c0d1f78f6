"""How long one call may run and has run, and the time that it spends in each phase."""

import threading
import time

#: A clock that is being watched is read at least this often, so a longer gap is a suspension.
TICK_SECONDS = 0.5
_GAP_SECONDS = 1.5


class Clock:
    """Counts the seconds for which this process has run since the start of a call."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.phases: dict[str, float] = {}
        #: By the wall clock.
        self.started = time.time()
        #: The seconds that are not counted, because the process was not running.
        self.suspended = 0.0
        self._start = self._last_read = self._last_lap = time.monotonic()
        self._watched = False
        self._lock = threading.Lock()

    def restart(self) -> None:
        """The time so far is not counted."""
        self.started, self._start = time.time(), time.monotonic()

    def now(self) -> float:
        with self._lock:
            last, self._last_read = self._last_read, time.monotonic()
            if self._watched and self._last_read - last > _GAP_SECONDS:
                self.suspended += self._last_read - last
            return max(self._last_read - self._start - self.suspended, 0.0)

    def remaining(self) -> float:
        return max(self.timeout - self.now(), 0.0)

    def watch(self, watched: bool) -> None:
        self.now()
        self._watched = watched

    def lap(self, phase: str) -> None:
        """Charges the time since the last lap to ``phase``."""
        last, self._last_lap = self._last_lap, time.monotonic()
        self.phases[phase] = self.phases.get(phase, 0.0) + self._last_lap - last
