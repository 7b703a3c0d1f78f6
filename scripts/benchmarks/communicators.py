"""Counts and times the communicators of the frameworks' recorded calls, and prints JSON.

`make test-nccl` runs it with NCCL's own library connecting the ranks. No GPU takes part.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
os.environ["RES_OPTIONS"] = "attempts:0"

import gpu
import replay

from rankgroups._tools.launch import quiet
from rankgroups._torch import nccl_features


def measure(job: gpu.GpuJob, framework: str, folder: Path, rounds: int) -> dict[str, Any]:
    trace = replay.load(framework)
    job.run(replay.RANKS, replay.job(trace, {"RANKGROUPS_REPORT_DIR": str(folder)}))
    lazy, both = replay.advised(folder)
    edits = {f"stock, {edit}": edit for edit in replay.stock_edits(nccl_features.uses_nccl2())}
    setups: dict[str, dict[str, str] | None] = {
        **dict.fromkeys(["stock", *edits]),
        "routed": {},
        "shared": {"RANKGROUPS_SHARE": "1"},
        "advised lazy": lazy,
        "advised lazy and shared": both,
    }
    found = {name: {"variables": own, "seconds": []} for name, own in setups.items()}
    names = list(setups)
    for number in range(rounds):
        for name in (names[(number + i) % len(names)] for i in range(len(names))):
            by_rank = job.run(replay.RANKS, replay.job(trace, setups[name], edits.get(name)))
            found[name]["inits_and_splits"] = [own.waits for own in by_rank]
            found[name]["communicators"] = [own.holds for own in by_rank]
            found[name]["seconds"].append(round(max(own.seconds for own in by_rank), 3))
    return {"version": trace["version"], "setups": found}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    rounds = parser.parse_args().rounds
    # Older releases of gloo print to standard output as they connect.
    with tempfile.TemporaryDirectory() as name, quiet():
        folder = Path(name)
        job = gpu.GpuJob(folder, gpu.build_stand_in(folder))
        found = {each: measure(job, each, folder / each, rounds) for each in replay.FRAMEWORKS}
    bootstrap = "NCCL's own library, without a GPU" if gpu.REAL_NCCL else "the stand-in"
    print(json.dumps({"torch": torch.__version__, "bootstrap": bootstrap, **found}))


if __name__ == "__main__":
    main()
