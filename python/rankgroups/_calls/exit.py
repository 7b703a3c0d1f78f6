"""Keeps gloo's worker threads from aborting or hanging a process as it exits."""

import atexit
import ctypes
import os
import threading
import time
from pathlib import Path

from rankgroups import _core
from rankgroups._torch import registry


def _let_workers_settle() -> None:
    """A worker frees a collective's tensors after it has woken the caller, and needs the GIL for
    that. If it asks for the GIL once the interpreter is finalising, the process aborts.
    """
    # Older versions of torch do not name their workers, so every other thread counts.
    others = set(os.listdir("/proc/self/task")) - {str(threading.get_native_id())}
    deadline, quiet_looks = time.monotonic() + _core.seconds("settling"), 0
    while others and quiet_looks < 2 and time.monotonic() < deadline:
        # Sleeping hands over the GIL, so a worker that wanted it is now runnable or done.
        time.sleep(0.002)
        quiet_looks = 0 if any(map(_is_runnable, others)) else quiet_looks + 1


def _keep_inherited_groups() -> None:
    """Keeps a forked child from freeing a gloo backend, which waits for the parent's threads."""
    if groups := registry.our_groups():
        never_free(groups)


def never_free(*objects: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


def _is_runnable(thread: str) -> bool:
    try:
        return b") R " in Path("/proc/self/task", thread, "stat").read_bytes()
    except OSError:
        return False


# At import, so that it runs after the exit handlers that the program registers later.
atexit.register(_let_workers_settle)
os.register_at_fork(after_in_child=_keep_inherited_groups)
