"""Times what a rank imports of rankgroups once torch is loaded, in fresh interpreters."""

import json
import statistics
import subprocess
import sys

ROUNDS = 15
STEPS = {
    "import rankgroups": "import rankgroups",
    "and init_dist": "rankgroups.init_dist",
    "and the C++ module": "rankgroups.load_native()",
    "and routing": "rankgroups.install()",
}
PROGRAM = """
import json, sys, time, torch.distributed
start, seconds = time.perf_counter(), []
for step in sys.argv[1:]:
    exec(step)
    seconds.append(time.perf_counter() - start)
print(json.dumps(seconds))
"""


def main() -> None:
    command = [sys.executable, "-c", PROGRAM, *STEPS.values()]
    rounds = [json.loads(subprocess.check_output(command)) for _ in range(ROUNDS)]
    for name, seconds in zip(STEPS, zip(*rounds, strict=True), strict=True):
        median, least, most = (1e3 * pick(seconds) for pick in (statistics.median, min, max))
        print(f"{name}: {median:.0f} ms ({least:.0f}-{most:.0f})")


if __name__ == "__main__":
    main()
