"""Runs ranks on torch's real NCCL backend: over the stand-in, or on real GPUs."""

import os
import re
import subprocess
from pathlib import Path

import harness
import torch

from rankgroups._build import loader, recipe
from rankgroups._tools import launch
from rankgroups._torch import nccl_features

REAL = os.environ.get("RANKGROUPS_TEST_GPU") == "1"
#: The path of NCCL's own library, if that is to connect the stand-in's ranks.
REAL_NCCL = os.environ.get("RANKGROUPS_TEST_NCCL")

_TESTS = harness.ROOT / "tests"
# These must be there before torch is imported.
_READ_EARLY = ("LD_PRELOAD", "TORCH_DIST_USE_NCCL2")


def build_stand_in(folder):
    """torch opens the driver by this name, and finds it already loaded."""
    includes = [f"-isystem{path}" for path in loader.recipe_for("nccl").includes]

    def build(name, *inputs):
        flags = ["-std=c++20", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", *includes]
        output = [f"-Wl,-soname,{name}", "-o", folder / name]
        subprocess.run([*recipe.find_compiler(), *flags, *inputs, *output], check=True)
        return folder / name

    sources = {path.name: path for path in (_TESTS / "standin").glob("*.cpp")}
    if not REAL_NCCL:
        return build("libcuda.so.1", *sources.values())
    real = _TESTS / "real_nccl"
    sources["bootstrap.cpp"] = real / "bootstrap.cpp"
    library = build("libcuda.so.1", *sources.values())
    versions = f"-Wl,--version-script={real / 'cudart.map'}"
    build("libcudart.so.11.0", real / "cudart.cpp", library, versions)
    build("libnvidia-ml.so.1", real / "nvml.cpp")
    return library


def environment(folder, stand_in):
    """For any process that is to use NCCL."""
    env = {"STANDIN_DIR": str(folder), "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    if REAL_NCCL:
        # There is no device memory to share. Small buffers spare the host's.
        env |= {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_BUFFSIZE": "65536"}
    return env if REAL else {**env, "LD_PRELOAD": str(stand_in)}


class GpuJob:
    def __init__(self, folder, stand_in):
        self._folder, self.env = folder, environment(folder, stand_in)

    def run(self, world_size, function, sets_device=True, imports_dynamo=False, **env):
        """A rank, its local rank and its ``device()`` are three different numbers, and it has set
        that device. Unless it ``sets_device``, it has not, and ``device()`` is the local rank's.
        """

        def main(rank):
            _place(rank, sets_device)
            return function(rank)

        def run_all():
            if imports_dynamo:
                import_dynamo()
            return run_ranks(world_size, main)

        return self.launch(run_all, **env)

    def launch(self, function, timeout=280, **env):
        """Calls a function that may call ``run_ranks`` any number of times."""
        env = {**self.env, **env}
        server = harness.fork_server("preload_gpu", **{k: env[k] for k in _READ_EARLY if k in env})
        launcher = harness.Rank(lambda _: function(), "launcher", env, server)
        try:
            return harness.results([launcher], timeout)[0]
        finally:
            launcher.end()


def import_dynamo():
    """Spares each rank the seconds that this takes. It starts CUDA, after which only the stand-in
    lets a process fork.
    """
    if not REAL:
        import torch._dynamo
        import torch.distributed.fsdp  # noqa: F401


def run_ranks(world_size, function):
    folder = Path(os.environ["STANDIN_DIR"])
    for earlier in folder.glob("calls.*"):
        earlier.unlink()

    def main(rank):
        os.environ["STANDIN_RANK"] = str(rank)
        if REAL:
            os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=str(folder / f"calls.{rank}"))
        return function(rank)

    with launch.local_store() as port:
        return launch.run_ranks(world_size, main, port, 240 if REAL else 90)


def _place(rank, sets_device):
    # torch remembers the first count, and a test may yet hide devices.
    count = torch.cuda.device_count() if REAL else 8
    local = (rank + 3) % count
    os.environ.update(
        LOCAL_RANK=str(local),
        TEST_DEVICE=str((rank + 5) % count if sets_device else local),
        # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
        NCCL_HOSTID=f"host-{rank // min(count, 3)}",
    )
    if sets_device:
        torch.cuda.set_device(device())


def calls(kind):
    """This rank's calls of one kind so far, each as a dict: "init", "split" or "destroy"; and
    over the stand-in "ready", "used", "window", "abort" or "hang".
    """
    path = Path(os.environ["STANDIN_DIR"], f"calls.{os.environ['STANDIN_RANK']}")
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
    return torch.device("cuda", int(os.environ["TEST_DEVICE"]))


def is_first_nccl2(nccl_class):
    """That of torch 2.14 has no flight recorder, and no pointer to its communicator."""
    return is_nccl2(nccl_class) and torch.__version__.startswith("2.14.")


def is_nccl2(nccl_class):
    chosen = nccl_class.get("TORCH_DIST_USE_NCCL2")
    return chosen == "1" if chosen else nccl_features.uses_nccl2()
