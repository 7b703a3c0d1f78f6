"""Kills and freezes ranks of examples/recovering.py at random moments, also while it recovers.

Checks that it never hangs, blames only ranks that were struck, and prints the undisturbed losses.
"""

import argparse
import contextlib
import os
import queue
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

EXAMPLE = Path(__file__).parent.parent / "examples" / "recovering.py"
RANKS, WATCH_SECONDS, PATIENCE = 4, 3, 120
SUPERVISED = [str(EXAMPLE)]


class Trainer:
    """Follows what a running job prints."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process
        self.pids: dict[int, int] = {}
        self.losses: set[tuple[int, str]] = set()
        self.blamed: list[str] = []
        self._lines: queue.Queue[str] = queue.Queue()
        self._all: list[str] = []
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        for line in self.process.stdout or ():
            self._lines.put(line)
        self._lines.put("")

    def await_line(self, pattern: str) -> None:
        """The empty pattern stands for the end."""
        deadline = time.monotonic() + PATIENCE
        with contextlib.suppress(queue.Empty):
            while line := self._lines.get(timeout=max(deadline - time.monotonic(), 0)):
                self._all.append(line)
                if found := re.search(r"rank (\d+) is pid (\d+)", line):
                    self.pids[int(found[1])] = int(found[2])
                if found := re.search(r"step (\d+): loss (\S+)", line):
                    self.losses.add((int(found[1]), found[2]))
                    deadline = time.monotonic() + PATIENCE
                if found := re.search(r"(?:aborting|starting again), since (.*)", line):
                    self.blamed.append(found[1])
                if pattern and re.search(pattern, line):
                    return
            if not pattern and self.process.wait() == 0:
                return
        sys.exit(
            f"{''.join(self._all[-60:])}\nthe job hung or failed before {pattern or 'its end'!r}"
        )

    def await_recovery(self, struck: dict[int, int]) -> None:
        while len(self.pids) < RANKS or any(self.pids[rank] == pid for rank, pid in struck.items()):
            self.await_line("is pid")
        self.await_line(": loss")


@contextlib.contextmanager
def running(command: list[str], steps: int, watch: float) -> Iterator[Trainer]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    env = os.environ | {
        "MASTER_PORT": str(port),
        "STEPS": str(steps),
        "WATCH": str(watch),
        "PYTHONPATH": str(EXAMPLE.parent),
        "RANKGROUPS_INSTALL": "1",
        "RES_OPTIONS": "attempts:0",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    with tempfile.TemporaryDirectory() as folder:
        process = subprocess.Popen(
            [sys.executable, *command, folder],
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        try:
            yield Trainer(process)
        finally:
            # torchrun's ranks have sessions of their own, and it ends them on this signal.
            process.terminate()
            process.wait()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def strike(faults: int, seed: int) -> None:
    rng, steps, kinds = random.Random(seed), 20 + 5 * faults, Counter[str]()
    with running(SUPERVISED, steps, 60) as plain:
        plain.await_line("")
    victims = set()
    with running(SUPERVISED, steps, WATCH_SECONDS) as job:
        job.await_recovery({})
        while kinds.total() < faults:
            struck = {}
            time.sleep(rng.uniform(0, 0.1))
            for rank in rng.sample(
                range(RANKS), min(rng.choice([1, 1, 1, 2]), faults - kinds.total())
            ):
                # A process that freezes before its world is made is left to the start-up deadline.
                how = signal.SIGSTOP if rng.random() < 0.3 and not struck else signal.SIGKILL
                os.kill(struck.setdefault(rank, job.pids[rank]), how)
                kinds[f"{how.name} {'during a recovery' if len(struck) > 1 else 'in a step'}"] += 1
                victims.add(job.pids[rank])
                if how == signal.SIGSTOP:
                    break
                time.sleep(rng.uniform(0, 0.6))
            job.await_recovery(struck)
        job.await_line("")
    for cause in job.blamed:
        if (found := re.match(r"rank \d+ on \S+ \(pid (\d+)\)", cause)) and int(
            found[1]
        ) not in victims:
            sys.exit(f"a healthy process was blamed: {cause}")
    if job.losses != plain.losses:
        sys.exit(f"the losses differ: {sorted(job.losses ^ plain.losses)[:6]}")
    print(f"the same losses at all {steps} steps, after {dict(kinds)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    strike(options.faults, options.seed)


if __name__ == "__main__":
    main()
