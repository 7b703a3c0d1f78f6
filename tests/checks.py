"""What ranks check and measure in many tests."""

import contextlib
import ctypes
import gc
import inspect
import logging
import os
import random
import threading
import time
from pathlib import Path

import harness
import torch
import torch.distributed as dist

import rankgroups as rg
from rankgroups import _core

KEEPS_ORDER = "sort_ranks" in inspect.signature(dist.new_group).parameters
SPLITS_ON_CPU = "No device associated with" not in inspect.getsource(dist.split_group)
#: Of suspending and resuming, in the tests for leaks. One key or 10 kB in each exceeds the noise.
CYCLES = int(os.environ.get("RANKGROUPS_TEST_CYCLES", 48))
#: In bytes.
HEAP_NOISE = 200_000
#: torch keeps about 170 bytes of every gloo backend that it has had, on stock groups too.
HEAP_GROWTH = HEAP_NOISE + 1000 * CYCLES


def check_sum(group, ranks, device="cpu"):
    """One slot per rank, so the sum spells out exactly who took part."""
    tensor = torch.zeros(dist.get_world_size())
    tensor[dist.get_rank()] = 1
    tensor = tensor.to(device)
    dist.all_reduce(tensor, group=group)
    assert tensor.cpu().tolist() == [float(r in ranks) for r in range(dist.get_world_size())]


def check_groups(groups):
    for group in groups:
        for handle in (group.device_group, group.cpu_group):
            assert dist.get_process_group_ranks(handle) == group.group_members
            check_sum(handle, group.group_members)
    check_sum(None, range(dist.get_world_size()))


def meet(name):
    """Waits for all ranks through the test's store, whatever has become of their groups."""
    port = os.environ.get("JOB_STORE_PORT", os.environ["MASTER_PORT"])
    store = dist.TCPStore("127.0.0.1", int(port))
    if store.add(name, 1) == int(os.environ["WORLD_SIZE"]):
        store.set(f"all at {name}", "")
    store.wait([f"all at {name}"])


def raised(function, *args, **kwargs):
    """The rankgroups error that the call raises, fit to be sent back to the test."""
    try:
        function(*args, **kwargs)
    except rg.Error as error:
        return error.with_traceback(None)
    raise AssertionError("it did not raise")


def logged():
    """The list to which what rankgroups logs from now on is added."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("rankgroups").addHandler(handler)
    return lines


def footprint(settles_at=None):
    """Threads and descriptors, once they have come to `settles_at`, or else once no thread is
    about to change them.
    """
    gc.collect()
    counts, deadline = None, time.monotonic() + 20
    while True:
        was_quiet = not _another_thread_runs()
        last, counts = counts, tuple(len(os.listdir(f"/proc/self/{k}")) for k in ("task", "fd"))
        if counts == settles_at or time.monotonic() > deadline:
            return counts
        if settles_at is None and was_quiet and counts == last:
            return counts
        time.sleep(0.05)


class _Heap(ctypes.Structure):
    _fields_ = [(f"field{index}", ctypes.c_size_t) for index in range(10)]


def allocated():
    """The bytes that malloc has handed out, on the heap and by mmap."""
    look = ctypes.CDLL(None).mallinfo2
    look.restype = _Heap
    heap = look()
    return heap.field7 + heap.field4


def _another_thread_runs():
    for thread in set(os.listdir("/proc/self/task")) - {str(threading.get_native_id())}:
        with contextlib.suppress(OSError):
            if Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(") ")[2][0] == "R":
                return True
    return False


def baseline():
    """The footprint, after the pipe that a process's first store server opens for good."""
    harness.serve_store()
    return footprint()


def all_are(errors, kind, *texts):
    assert errors
    for error in errors:
        assert (isinstance(error, kind), type(error).__name__) == (True, kind.__name__), error
        for text in texts:
            assert text in str(error)


def random_layout(seed, world_size, shuffled):
    rng = random.Random(seed)
    parts = []
    for _ in range(rng.randint(2, 5)):
        ranks = rng.sample(range(world_size), rng.randint(1, world_size))
        ranks = tuple(ranks if shuffled else sorted(ranks))
        label = rng.choice([None, None, "a", "b"])
        parts.append({label: ranks} if label else ranks)
    return rg.Layout(*parts)


def never_be_late():
    """For counting round trips: ranks that share cores are late for each other, and then poll."""
    _core.set_seconds("poll_interval", 1000)
    _core.set_seconds("further_store", 1000)
