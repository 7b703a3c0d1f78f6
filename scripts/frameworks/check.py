"""Runs real frameworks on CPU ranks: on stock torch, routed, and routed with a rank withheld.

`make test-frameworks` installs them and runs this. Each run has namespaces of its own, so it can
reach only loopback, and none of its processes outlives it.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
DEADLINE = 600
STARTUP_TIMEOUT = 20

ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"),
    *("sh", "-ec"),
    'ip link set lo up; hostname localhost; mount -t tmpfs tmpfs /dev/shm; "$@"; exit',
    "sh",
]
ENVIRONMENT = {
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "29500",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RES_OPTIONS": "attempts:0",
    "OMP_NUM_THREADS": "1",
    # uv compiles no bytecode, and without it each rank takes several times as long to start.
    "PYTHONDONTWRITEBYTECODE": "",
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_HOST_IP": "127.0.0.1",
    # Ray then takes loopback for its address, on any system, and looks for no other.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
}
TORCHRUN = "torchrun --master-addr 127.0.0.1 --nproc-per-node {ranks}"
MPIRUN = "mpirun --allow-run-as-root --oversubscribe --bind-to none -n {ranks} python"

Record = dict[str, Any]


@dataclass(frozen=True)
class Case:
    launcher: str
    #: The script and its arguments.
    job: str
    ranks: int
    has_subgroups: bool = True
    venv: str = "frameworks"
    #: What the routed runs add to the arguments.
    when_routed: str = ""
    #: The job takes rankgroups' variables as arguments, and its launcher does not have them.
    passes_variables: bool = False
    #: ``python -m rankgroups.run`` switches routing on, instead of the variable.
    by_runner: bool = False
    on_stand_in: bool = False
    #: It compares the communicators of several settings, and withholds no rank.
    counts_communicators: bool = False
    #: For a program of the manual, which is only run: what it must print.
    prints: str = ""


CASES = {
    "megatron": Case(TORCHRUN, "megatron_job.py gloo", 8),
    "megatron-nccl": Case(TORCHRUN, "megatron_job.py nccl", 8, on_stand_in=True),
    "megatron-nccl-bound": Case(TORCHRUN, "megatron_job.py nccl bound", 8, on_stand_in=True),
    "megatron-fewer": (
        _FEWER := Case(
            TORCHRUN,
            "megatron_job.py nccl bound replay",
            8,
            on_stand_in=True,
            counts_communicators=True,
        )
    ),
    # The torch there has the older NCCL class.
    "megatron-fewer-older": replace(_FEWER, venv="vllm"),
    "megatron-suspended": Case(TORCHRUN, "megatron_training.py", 8, when_routed="suspend"),
    "megatron-suspended-nccl": Case(
        TORCHRUN, "megatron_job.py nccl bound", 8, when_routed="suspend", on_stand_in=True
    ),
    "deepspeed-pipeline": Case(TORCHRUN, "deepspeed_job.py pipeline", 4),
    "deepspeed-zero3": Case(TORCHRUN, "deepspeed_job.py zero3", 2),
    "lightning": Case("python", "lightning_job.py", 2, has_subgroups=False),
    "lightning-runner": Case("python", "lightning_job.py", 2, has_subgroups=False, by_runner=True),
    "transformers": Case(TORCHRUN, "transformers_job.py", 2, has_subgroups=False),
    "torchtitan": Case(TORCHRUN, "torchtitan_job.py", 4),
    "vllm": Case(TORCHRUN, "vllm_job.py", 4, venv="vllm"),
    "ray": Case("python", "ray_job.py", 4, passes_variables=True),
    "ray-recipe": Case("python", "../../examples/ray_actors.py", 4, prints="['rg_"),
    "mpirun": Case(MPIRUN, "mpirun_job.py", 4),
    "mpirun-bare": Case(MPIRUN, "mpirun_job.py", 4, when_routed="bare"),
}


class Failed(Exception):
    pass


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Failed(complaint)


def run(case: Case, folder: Path, variables: dict[str, str]) -> tuple[int, str]:
    """The job's exit status and output. Without ``variables`` it runs on stock torch."""
    folder.mkdir()
    venv = ROOT / f".venv-{case.venv}"
    script, *arguments = case.job.split()
    env = {name: value for name, value in os.environ.items() if not name.startswith("RANKGROUPS_")}
    env |= ENVIRONMENT | {
        "PATH": f"{venv / 'bin'}:{env['PATH']}",
        "TORCH_EXTENSIONS_DIR": str(venv / "torch_extensions"),
        "CHECK_FOLDER": str(folder),
    }
    launcher = case.launcher.format(ranks=case.ranks).split()
    if variables:
        arguments += case.when_routed.split()
    if case.passes_variables:
        arguments += [f"{name}={value}" for name, value in variables.items()]
    else:
        env |= variables
    if case.by_runner and env.pop("RANKGROUPS_INSTALL", None):
        launcher += ["-m", "rankgroups.run"]
    command = [*launcher, str(HERE / script), *arguments]
    if case.on_stand_in:
        del env["CUDA_VISIBLE_DEVICES"]
        env["STANDIN_DIR"] = str(folder)
        command = ["env", f"LD_PRELOAD={folder.parent / 'libcuda.so.1'}", *command]

    log = folder / "log"
    with log.open("w") as output:
        try:
            status = subprocess.run(
                [*ISOLATED, *command],
                env=env,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=DEADLINE,
            ).returncode
        except subprocess.TimeoutExpired:
            raise Failed(f"the {folder.name} run took more than {DEADLINE} s") from None
    return status, log.read_text(errors="replace")


def records(case: Case, folder: Path, variables: dict[str, str]) -> list[Record]:
    status, output = run(case, folder, variables)
    require(status == 0, f"the {folder.name} run ended with status {status}:\n{output[-3000:]}")
    paths = [folder / f"{rank}.json" for rank in range(case.ranks)]
    require(all(path.exists() for path in paths), f"a rank of the {folder.name} run saved nothing")
    return [json.loads(path.read_text()) for path in paths]


def compare(case: Case, rank: int, stock: Record, routed: Record) -> None:
    for key in ("groups", "results"):
        require(stock[key], f"rank {rank} has no {key}")
        require(routed[key] == stock[key], f"rank {rank}'s {key}:\n{routed[key]}\n{stock[key]}")
    for group in routed["groups"]:
        expected = sum(2**member for member in group["members"])
        require(group["backend"] == "fake" or group["sum"] == expected, f"a wrong sum: {group}")
    require(routed["names"] or not case.has_subgroups, f"rank {rank} made no subgroup")
    for record, expected in ((stock, False), (routed, True)):
        ours = {record["world_routed"], *(name.startswith("rg_") for name in record["names"])}
        require(
            ours == {expected},
            f"rank {rank} {'was not wholly routed' if expected else 'was routed on stock torch'}; "
            f"its subgroups are {record['names']}:\n{record['report']}",
        )


def build_stand_in(folder: Path, venv: str = "frameworks") -> None:
    from rankgroups._build import loader, recipe

    includes = [f"-isystem{path}" for path in loader.recipe_for("nccl").includes]
    sources = sorted(ROOT.glob("tests/standin/*.cpp"))
    flags = ["-std=c++20", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1"]
    subprocess.run([*recipe.find_compiler(), *flags, *includes, *sources], cwd=folder, check=True)
    # Compiled now, so that it is not counted against a start-up.
    rankgroups(venv, "build", "--nccl")


def rankgroups(venv: str, *arguments: str) -> Any:
    command = [ROOT / f".venv-{venv}/bin/rankgroups", *arguments, "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def nccl_calls(folder: Path, rank: int) -> int:
    return len(re.findall(r"^(init|split)\b", (folder / f"calls.{rank}").read_text(), re.M))


def count_communicators(case: Case, folder: Path, stock: list[Record]) -> str:
    def counts(name: str, variables: dict[str, str]) -> list[int]:
        found = records(case, folder / name, {"RANKGROUPS_INSTALL": "1", **variables})
        require(found == stock, f"the {name} run's results are not stock's")
        return [nccl_calls(folder / name, rank) for rank in range(case.ranks)]

    report = str(folder / "report")
    found = {
        "stock": [nccl_calls(folder / "stock", rank) for rank in range(case.ranks)],
        "routed": counts("routed", {"RANKGROUPS_REPORT_DIR": report}),
        "shared": counts("shared", {"RANKGROUPS_SHARE": "1"}),
    }
    advice = rankgroups(case.venv, "report", report)["advice"]
    found["advised"] = counts("advised", advice["lazy"]["variables"])
    used = sum(row["operations"] > 0 for row in advice["labels"])
    summary = f"the same results; inits and splits by rank: {found}; {used} labels are used"
    require(max(found["shared"]) <= 8 and set(found["advised"]) == {used}, summary)
    return summary


def check(case: Case, folder: Path) -> str:
    if case.prints:
        status, output = run(case, folder / "run", {})
        require(status == 0 and case.prints in output, f"status {status}:\n{output[-3000:]}")
        return "it ran"
    if case.on_stand_in:
        build_stand_in(folder, case.venv)
    routing = {"RANKGROUPS_INSTALL": "1"}
    stock = records(case, folder / "stock", {})
    if case.counts_communicators:
        return count_communicators(case, folder, stock)
    routed = records(case, folder / "routed", routing)
    for rank in range(case.ranks):
        compare(case, rank, stock[rank], routed[rank])
    summary = f"the same results and {len(routed[0]['names'])} routed subgroups on rank 0"

    if case.on_stand_in:
        theirs, ours = (
            [nccl_calls(folder / name, rank) for rank in range(case.ranks)]
            for name in ("stock", "routed")
        )
        counts = f"NCCL inits and splits by rank: {ours}, and {theirs} on stock torch"
        if case.when_routed == "suspend":
            ours = [count // 2 for count in ours]
        require(all(0 < our <= their for our, their in zip(ours, theirs, strict=True)), counts)
        summary += f"; {counts}"

    last = case.ranks - 1
    withheld = {"CHECK_WITHHELD": str(last), "RANKGROUPS_STARTUP_TIMEOUT": str(STARTUP_TIMEOUT)}
    status, output = run(case, folder / "withheld", routing | withheld)
    require(
        status != 0 and "StartupTimeout" in output and f"rank {last}: never arrived" in output,
        f"no error named the withheld rank {last} (status {status}):\n{output[-3000:]}",
    )
    return f"{summary}; the withheld rank was named"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"all by default: {' '.join(CASES)}")
    names = parser.parse_args().names or list(CASES)
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"there is no check {unknown[0]!r}; choose from {', '.join(CASES)}")

    failed = []
    for name in names:
        folder, start = Path(tempfile.mkdtemp(prefix=f"rankgroups-{name}-")), time.monotonic()
        try:
            summary = check(CASES[name], folder)
        except Failed as failure:
            failed.append(name)
            print(f"{name} FAILED: {failure}\nIts logs are in {folder}", flush=True)
        else:
            shutil.rmtree(folder)
            print(f"{name} passed in {time.monotonic() - start:.0f} s: {summary}", flush=True)
    if failed:
        sys.exit(f"failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
