"""Records what frameworks do with their groups on 8 ranks, into tests/traces.

`make traces` installs them and runs this.
"""

import json
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import check

RANKS = 8
#: By package, a job that trains on gloo; and one that makes the groups on NCCL, if that differs.
JOBS = {
    "megatron-core": ("megatron_training.py", None),
    "torchtitan": ("torchtitan_training.py cpu", "torchtitan_training.py cuda"),
    "deepspeed": ("deepspeed_job.py pipeline", None),
}


def record(job: str, folder: Path, on_stand_in: bool) -> list[check.Record]:
    case = check.Case(check.TORCHRUN, f"recorder.py {job}", RANKS, on_stand_in=on_stand_in)
    return check.records(case, folder, {})


def main() -> None:
    for package in sys.argv[1:] or JOBS:
        training, building = JOBS[package]
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            built = trained = record(training, folder / "training", False)
            if building:
                check.build_stand_in(folder)
                built = record(building, folder / "building", True)
        calls = built[0]["calls"]
        check.require(all(own["calls"] == calls for own in built), "the ranks' calls differ")
        parts = {
            "calls": [json.dumps(call) for call in calls],
            "operations": [json.dumps(own["operations"]) for own in trained],
        }
        lists = [f'"{key}": [\n' + ",\n".join(lines) + "\n]" for key, lines in parts.items()]
        text = f'{{"version": "{version(package)}",\n' + ",\n".join(lists) + "}\n"
        (check.ROOT / "tests/traces" / f"{package}.json").write_text(text)


if __name__ == "__main__":
    main()
