"""Runs real frameworks inside `restartable`, through a kill, a freeze and a kill of rank 0.

Each must end with the results of an undisturbed run on stock torch, bit for bit. The case `ray`
runs the manual's recipe for Ray instead.

`make test-frameworks-recovery` installs them and runs this, in the namespaces of check.py.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from check import ROOT, Case, Failed, records, require, run

CASES = {
    "megatron-pipeline": Case("python", "megatron_recovery.py 2", 4),
    "megatron-data": Case("python", "megatron_recovery.py 1", 4),
    "lightning": Case("python", "lightning_recovery.py", 4),
    "sglang": Case("python", "sglang_recovery.py", 4),
    "ray": Case("python", "ray_recovery.py", 4, prints="the undisturbed result"),
}
SGLANG = {
    "PYTHONPATH": str(ROOT / ".venv-frameworks/sglang"),
    "SGLANG_HOST_IP": "127.0.0.1",
    # It asks for a GPU if it can load NCCL.
    "SGLANG_NCCL_SO_PATH": "/dev/null",
}


def check(name: str, folder: Path) -> None:
    case, variables = CASES[name], SGLANG if name == "sglang" else {}
    if case.prints:
        status, output = run(case, folder / "run", {})
        require(status == 0 and case.prints in output, f"status {status}:\n{output[-3000:]}")
        return
    plain = records(case, folder / "undisturbed", variables)
    struck = records(case, folder / "disturbed", variables | {"CHECK_DISTURBED": "1"})
    for rank, (expected, found) in enumerate(zip(plain, struck, strict=True)):
        require(expected["results"], f"rank {rank} has no results")
        require(found["results"] == expected["results"], f"rank {rank}'s results differ")
    # Ranks 1, 2 and 0 are replaced in that order, and no other process ends.
    starts = [record["starts"] for record in struck]
    require(starts == [1, 3, 2, 4], f"the ranks' last processes started {starts} times")
    log = (folder / "disturbed/log").read_text(errors="replace")
    require("has been silent" in log, "the watch did not notice the freeze")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"all by default: {' '.join(CASES)}")
    names = parser.parse_args().names or list(CASES)
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"there is no check {unknown[0]!r}; choose from {', '.join(CASES)}")

    failed = []
    for name in names:
        folder = Path(tempfile.mkdtemp(prefix=f"rankgroups-{name}-"))
        try:
            check(name, folder)
        except Failed as failure:
            failed.append(name)
            print(f"{name} FAILED: {failure}\nIts logs are in {folder}", flush=True)
        else:
            shutil.rmtree(folder)
            print(f"{name} passed", flush=True)
    if failed:
        sys.exit(f"failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
