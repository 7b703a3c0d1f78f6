"""Times what a rank imports of rankgroups once torch is loaded, and prints JSON.

Each round has fresh interpreters, which find the modules' bytecode already compiled.
"""

import json
import os
import subprocess
import sys
import tempfile

ROUNDS = 21
STEPS = {
    "import": "import rankgroups",
    "install": "import rankgroups; rankgroups.install()",
    "init_dist": "from rankgroups import Mesh, init_dist, load_native; load_native()",
}
PROGRAM = """
import os, sys, time, torch.distributed
sys.pycache_prefix, sys.dont_write_bytecode = sys.argv[2], False
start = time.perf_counter()
exec(sys.argv[1])
print(time.perf_counter() - start, flush=True)
os._exit(0)
"""


def main() -> None:
    seconds: dict[str, list[float]] = {name: [] for name in STEPS}
    env = os.environ | {"RANKGROUPS_INSTALL": "0"}
    with tempfile.TemporaryDirectory() as bytecode:
        for _ in range(1 + ROUNDS):
            for name, step in STEPS.items():
                command = [sys.executable, "-c", PROGRAM, step, bytecode]
                seconds[name].append(round(float(subprocess.check_output(command, env=env)), 5))
    print(json.dumps({"seconds": {name: own[1:] for name, own in seconds.items()}}))


if __name__ == "__main__":
    main()
