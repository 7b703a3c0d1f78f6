"""One call's deadline, and the time that it spends in each phase."""

import time


class Clock:
    """Counts seconds from the start of a call."""

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.phases: dict[str, float] = {}
        #: The wall-clock time of the start, and the deadline.
        self.span = (time.time(), deadline)
        self._start = time.monotonic()
        self._last_lap = 0.0

    def now(self) -> float:
        return time.monotonic() - self._start

    def remaining(self) -> float:
        return max(self.deadline - self.now(), 0.0)

    def lap(self, phase: str) -> None:
        """Charges the time since the last lap to ``phase``."""
        now = self.now()
        self.phases[phase] = self.phases.get(phase, 0.0) + now - self._last_lap
        self._last_lap = now
