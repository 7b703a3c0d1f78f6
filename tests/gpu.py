"""Runs ranks on torch's real NCCL backend: over the stand-in, or on real GPUs."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import cloudpickle
import harness
import pytest
import torch

from rankgroups._extension import loader, recipe

REAL = os.environ.get("RANKGROUPS_TEST_GPU") == "1"


def build_stand_in(folder):
    """torch opens the driver by this name, and finds it already loaded."""
    library = folder / "libcuda.so.1"
    includes = [f"-isystem{path}" for path in loader.recipe_for("nccl").includes]
    flags = ["-std=c++20", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    sources = sorted((harness.ROOT / "tests/standin").glob("*.cpp"))
    output = [f"-Wl,-soname,{library.name}", "-o", library]
    subprocess.run([*recipe.find_compiler(), *flags, *includes, *sources, *output], check=True)
    return library


class GpuJob:
    """A preload must be there before torch is imported, so each run has a launcher of its own."""

    def __init__(self, folder, stand_in):
        self._folder = folder
        self._env = {"STANDIN_DIR": str(folder), "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        if not REAL:
            self._env["LD_PRELOAD"] = str(stand_in)

    def run(self, world_size, function, **env):
        for earlier in self._folder.glob("calls.*"):
            earlier.unlink()
        path = self._folder / "job.pickle"
        path.write_bytes(cloudpickle.dumps((world_size, function)))
        result = harness.command(__file__, path, timeout=280, **{**self._env, **env})
        if result.returncode != 0:
            pytest.fail(result.stdout[-3000:] + result.stderr[-6000:], pytrace=False)
        return pickle.loads(path.read_bytes())


def calls(kind):
    """This rank's calls of one kind so far, each as a dict: "init", "split" or "destroy"; and
    over the stand-in "ready", "abort" or "hang".
    """
    path = Path(os.environ["STANDIN_DIR"], f"calls.{os.environ['RANK']}")
    lines = path.read_text().splitlines() if path.exists() else []
    if REAL:
        found = [_from_nccls_log(line) for line in lines]
    else:
        found = [(line.split()[0], dict(re.findall(r"(\w+)=(\S+)", line))) for line in lines]
    return [fields for name, fields in found if name == kind]


def _from_nccls_log(line):
    """NCCL's log has no maxCTAs, and names a communicator by its address when it is destroyed."""
    match = re.search(r"comm (\S+) rank (\d+) nranks (\d+) cudaDev (\d+)", line)
    if match and re.search(r"(Init|Destroy) COMPLETE", line):
        kind = "destroy" if "Destroy" in line else "split" if "ncclCommSplit" in line else "init"
        return kind, dict(zip(("id", "rank", "size", "device"), match.groups(), strict=True))
    return None, None


def sizes():
    return [int(call["size"]) for call in calls("init")]


def device():
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]))


def _launch(path):
    import rankgroups
    from rankgroups._tools import launch

    world_size, function = cloudpickle.loads(path.read_bytes())
    rankgroups.load_native()

    def main(rank):
        if REAL:
            os.environ.update(
                LOCAL_RANK=str(rank % torch.cuda.device_count()),
                # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
                NCCL_HOSTID=f"rank-{rank}",
                NCCL_DEBUG="INFO",
                NCCL_DEBUG_FILE=str(path.with_name(f"calls.{rank}")),
            )
        return function(rank)

    with launch.local_store() as port:
        path.write_bytes(
            pickle.dumps(launch.run_ranks(world_size, main, port, 240 if REAL else 90))
        )


if __name__ == "__main__":
    _launch(Path(sys.argv[1]))
