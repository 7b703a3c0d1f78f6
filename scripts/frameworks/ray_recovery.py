"""The manual's recipe for Ray, through a kill of rank 3 and then of rank 0."""

import functools
import os
import runpy
import signal
import sys
import threading
import time
from pathlib import Path

import ray
from check import ROOT

FOLDER, STALLS = Path(os.environ["CHECK_FOLDER"]), ["3:2", "0:3"]
PROGRAM = ROOT / "tests/stalling.py"


def strike() -> None:
    for name in STALLS:
        while not (FOLDER / name).exists():
            time.sleep(0.05)
        os.kill(int((FOLDER / name).read_text()), signal.SIGKILL)


if __name__ == "__main__":
    ray.init = functools.partial(
        ray.init,
        "local",
        num_cpus=1,
        num_gpus=0,
        object_store_memory=100 << 20,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
    )
    threading.Thread(target=strike, daemon=True).start()
    sys.argv[1:] = [str(PROGRAM), str(FOLDER), *STALLS]
    runpy.run_path(str(ROOT / "examples/relaunching/ray_actors.py"), run_name="__main__")

    stalling = runpy.run_path(str(PROGRAM))
    results, firsts, _ = stalling["outcomes"](FOLDER)
    if (results, firsts) != ([stalling["undisturbed"]()] * 4, [3, 1, 1, 2]):
        sys.exit(f"the results are {results}, from processes that came in at steps {firsts}")
    print("the undisturbed result")
