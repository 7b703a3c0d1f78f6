"""Runs measures, and stores their results in docs/results. `make benchmarks` sets up all it needs.

Nothing else should run on the machine meanwhile.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from rankgroups._tools.bench.results import document

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
_BENCH = "{python} -m rankgroups bench --json"
_START_UP = (
    f"{_BENCH} --contenders native,routed,stock,tuned,"
    "native-mixed,routed-mixed,stock-mixed,tuned-mixed,device-mesh"
)
#: Each command prints JSON.
MEASURES = {
    "startup-small": f"{_START_UP} --rounds 21 --mesh sp=2,tp=2 --mesh dp=2,pp=2,tp=2",
    "startup-large": f"{_START_UP} --rounds 9 --mesh dp=4,pp=4,tp=4",
    "collectives": f"{_BENCH} --suite collectives --rounds 30",
    "plan": f"{_BENCH} --suite plan",
    "store": f"{_BENCH} --suite store --rounds 1"
    + "".join(f" --mesh dp={dp},pp=8,tp=8" for dp in (16, 64, 256))
    + " --contenders native,routed,stock-lazy,device-mesh,withheld",
    "calls": "{python} calls.py",
    "importing": "{python} importing.py",
    "suspension": "{python} suspension.py --rounds 15",
    "recovery": "{python} recovery.py",
    "confirm": "{python} confirm.py",
    "counting": "{python} counting.py",
    "communicators": "env RANKGROUPS_TEST_NCCL={root}/build/nccl/lib/libnccl.so.2 "
    "{python} communicators.py --rounds 3",
    "communicators-older": "{root}/.venv-oldest/bin/python communicators.py",
    "chains": "{root}/.venv-frameworks/bin/python chains.py",
}


def measure(name: str) -> None:
    command = [
        word.format(python=sys.executable, root=ROOT) for word in shlex.split(MEASURES[name])
    ]
    env, start = os.environ | {"RES_OPTIONS": "attempts:0"}, time.monotonic()
    print(f"{name} ... ", end="", flush=True)
    done = subprocess.run(command, cwd=HERE, env=env, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"failed:\n{done.stdout}{done.stderr}")
    found, machine = json.loads(done.stdout), document({})["machine"]
    # A measure may have run in another environment.
    result = {"machine": machine | {"torch": found.get("torch", machine["torch"])}} | found
    (ROOT / f"docs/results/{name}.json").write_text(json.dumps(result) + "\n")
    print(f"{time.monotonic() - start:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(MEASURES)} (default: all)")
    names = parser.parse_args().names or list(MEASURES)
    if unknown := [name for name in names if name not in MEASURES]:
        parser.error(f"there is no measure {unknown[0]!r}; use some of {', '.join(MEASURES)}")
    for name in names:
        measure(name)


if __name__ == "__main__":
    main()
