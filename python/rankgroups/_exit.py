"""Keeps gloo's worker threads from aborting the process as the interpreter exits."""

import contextlib
import time
from pathlib import Path

_LIMIT_SECONDS = 1.0


def let_workers_settle() -> None:
    """A worker frees a collective's tensors after it has woken the caller, and needs the GIL for
    that. If it asks for the GIL once the interpreter is finalising, the process aborts.
    """
    workers = [
        task for task in Path("/proc/self/task").glob("*") if "pt_gloo_runloop" in _stat(task)
    ]
    deadline, quiet_looks = time.monotonic() + _LIMIT_SECONDS, 0
    while workers and quiet_looks < 2 and time.monotonic() < deadline:
        # Sleeping hands over the GIL, so a worker that wanted it is now runnable or done.
        time.sleep(0.002)
        quiet_looks = 0 if any(") R " in _stat(task) for task in workers) else quiet_looks + 1


def _stat(task: Path) -> str:
    with contextlib.suppress(OSError):
        return (task / "stat").read_text(errors="replace")
    return ""
