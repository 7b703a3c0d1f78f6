"""Installs the committed tree in each supported way, outside the checkout, and runs the demo.

Name scenarios to run only those. It needs uv, micromamba for the CPU-only torch, and root for the
image.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OLDEST = "torch==2.9.1"
COMPILING = "rankgroups is compiling"
WHEEL = "*-cp310-abi3-manylinux_2_28_*.whl"
OWN_WHEEL = "*-cp{0}{1}-cp{0}{1}-manylinux_2_28_*.whl".format(*sys.version_info)
ON_NCCL = """
import os, sys, torch, torch.distributed as dist
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl", device_id=device)
dist.all_reduce(total := torch.ones(1).to(device), group=dist.new_group())
is_ours = "rankgroups._nccl" in sys.modules
os.write(1, f"sum {total.cpu().item():g}, by our module: {is_ours}".encode())
dist.destroy_process_group()
"""
UNMODIFIED = """
import torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print("named", dist.new_group().group_name)
"""


class Trial:
    """A clone, a new environment and an empty cache, with no CUDA toolkit in reach."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.source, self.venv = folder, folder / "source", folder / "env"
        self.python = self.venv / "bin/python"
        path = [entry for entry in os.environ["PATH"].split(":") if "cuda" not in entry.lower()]
        ignored = ("CUDA_", "PYTHONPATH", "RANKGROUPS_", "VIRTUAL_ENV")
        self.env = {key: value for key, value in os.environ.items() if not key.startswith(ignored)}
        self.env |= {
            "PATH": ":".join(path),
            "RANKGROUPS_CACHE_DIR": str(folder / "cache"),
            "CARGO_TARGET_DIR": str(folder.parent / "target"),
        }
        self.run("git", "clone", "--quiet", ROOT, self.source)

    def start(self, *command: object, **env: str) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [str(word) for word in command],
            cwd=self.folder,
            env=self.env | env,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def run(self, *command: object, status: int = 0, **env: str) -> str:
        process = self.start(*command, **env)
        output = process.communicate(timeout=1800)[0]
        require(process.returncode == status, f"{command} gave {process.returncode}:\n{output}")
        return output

    def create(self, *requirements: str) -> None:
        self.run("uv", "venv", "--seed", "--python", sys.executable, self.venv)
        if requirements:
            self.uv_install(*requirements)

    def uv_install(self, *requirements: object) -> str:
        return self.run("uv", "pip", "install", "--python", self.python, *requirements)

    def pip_install(self, requirement: object) -> None:
        """Beside the torch that is there, which must stay as it is."""
        output = self.run(self.python, "-m", "pip", "install", requirement)
        require("Collecting torch" not in output, f"pip fetched torch again:\n{output}")

    def package(self, pattern: str) -> Path:
        """One of the files of `make dist`, which all scenarios share."""
        built = self.folder.parent / "dist"
        if not built.exists():
            self.run("make", "-C", self.source, "dist", f"PYTHON={sys.executable}")
            shutil.move(self.source / "dist", built)
        return next(built.glob(pattern))

    def hide_cargo(self) -> None:
        folders = self.env["PATH"].split(":")
        self.env["PATH"] = ":".join(each for each in folders if not Path(each, "cargo").exists())

    def demo(self, compiles: bool, **env: str) -> None:
        output = self.run(self.venv / "bin/rankgroups", "demo", "--engine", "native", **env)
        require("right sum" in output and output.count(COMPILING) == compiles, output)

    def routes(self) -> None:
        """RANKGROUPS_INSTALL works in a process that imports nothing of ours."""
        output = self.run(
            self.python, "-c", UNMODIFIED, RANKGROUPS_INSTALL="1", GLOO_SOCKET_IFNAME="lo"
        )
        require("named rg_" in output, output)


def require(condition: bool, message: str) -> None:
    if not condition:
        sys.exit(message)


def folder(trial: Trial) -> None:
    """pip install of the folder compiles against the torch that is there; then torch is swapped."""
    trial.create("torch")
    trial.pip_install(trial.source)
    trial.demo(compiles=False)
    trial.uv_install(OLDEST)
    trial.demo(compiles=True)
    trial.demo(compiles=False)


def git(trial: Trial) -> None:
    trial.create(OLDEST)
    trial.pip_install(f"git+file://{trial.source}")
    trial.demo(compiles=False)
    trial.routes()


def editable(trial: Trial) -> None:
    trial.create("torch")
    trial.pip_install(f"--editable={trial.source}")
    trial.demo(compiles=False)
    trial.routes()


def sdist(trial: Trial) -> None:
    """With cargo, and then without."""
    trial.create("torch")
    trial.pip_install(archive := trial.package("*.tar.gz"))
    trial.demo(compiles=False)
    trial.hide_cargo()
    again = ("install", "--force-reinstall", "--no-deps", "--no-cache-dir", archive)
    output = " ".join(trial.run(trial.python, "-m", "pip", *again, status=1).split())
    require("needs cargo" in output and "Compiling" not in output, output)


def wheel(trial: Trial) -> None:
    """No cargo. Then no compiler, a killed compile, and eight ranks racing."""
    trial.create("torch")
    built = trial.package(WHEEL)
    trial.hide_cargo()
    trial.pip_install(built)
    command = trial.venv / "bin/rankgroups"
    refusal = trial.run(command, "demo", "--engine", "native", status=1, CXX="no-such-compiler")
    fallback = trial.run(command, "demo", CXX="no-such-compiler")
    require("install g++" in refusal and "torch engine" in fallback, refusal + fallback)

    killed = trial.start(command, "build")
    while killed.poll() is None and not list(trial.folder.glob("cache/*/all.cpp")):
        time.sleep(0.1)
    time.sleep(5)
    os.killpg(killed.pid, signal.SIGKILL)
    killed.communicate()

    torchrun = (trial.venv / "bin/torchrun", "--nproc-per-node=8", "--master-addr=127.0.0.1")
    program = "import rankgroups as rg; rg.init_dist([], engine='native', startup_timeout=20)"
    output = trial.run(
        *torchrun, "--no-python", trial.python, "-c", program, RES_OPTIONS="attempts:0"
    )
    require(output.count(COMPILING) == 1, output)
    trial.demo(compiles=False)
    trial.routes()


def prebuilt(trial: Trial) -> None:
    """The wheel for this Python, with no compiler and no headers. It prints what an install and a
    routed NCCL job over the stand-in take together.
    """
    sys.path.append(str(ROOT / "tests"))
    import gpu

    built, library = trial.package(OWN_WHEEL), gpu.build_stand_in(trial.folder)
    trial.create("torch", "numpy", "pyyaml", "tqdm")
    for headers in list(trial.venv.glob("lib/*/site-packages/**/include")):
        shutil.rmtree(headers, ignore_errors=True)
    trial.hide_cargo()
    trial.env |= {"CXX": "no-such-compiler", "RES_OPTIONS": "attempts:0"}
    start = time.monotonic()
    trial.pip_install(built)
    torchrun = trial.venv / "bin/torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    env = gpu.environment(trial.folder, library) | {"RANKGROUPS_INSTALL": "1"}
    output = trial.run(*torchrun, "--no-python", trial.python, "-c", ON_NCCL, **env)
    require(output.count("sum 2, by our module: True") == 2, output)
    print(f"the install and the job took {time.monotonic() - start:.0f} s")
    trial.demo(compiles=False)


def image(trial: Trial) -> None:
    """The manual's Dockerfile as root. Then a job as nobody, with the installation read-only."""
    built = trial.package(WHEEL)
    trial.folder.parent.chmod(0o755)
    # Unlike the Python that runs this, every user can read it.
    trial.run(
        "micromamba", "create", "-y", "-p", trial.venv, "-c", "conda-forge", "python=3.10", "pip"
    )
    trial.uv_install("--link-mode=copy", "torch", "numpy")
    trial.hide_cargo()
    del trial.env["RANKGROUPS_CACHE_DIR"]
    trial.env |= {"PATH": f"{trial.venv}/bin:{trial.env['PATH']}"}
    manual = (trial.source / "docs/installing.md").read_text()
    for line in manual.partition("```dockerfile\n")[2].partition("```")[0].splitlines():
        instruction, _, rest = line.partition(" ")
        if instruction == "RUN":
            command = rest.replace("/tmp/", f"{built.parent}/")
            trial.run("sh", "-c", command, XDG_CACHE_HOME=str(trial.folder / "cache"))
        elif instruction == "ENV":
            trial.env.update([rest.split("=")])
    script = (
        f"mount --bind -o ro {trial.venv} {trial.venv}; "
        "mount -t tmpfs -o ro none /home; ip link set lo up; "
        'exec setpriv --reuid 65534 --regid 65534 --clear-groups "$@"'
    )
    as_nobody = ("unshare", "--mount", "--net", "sh", "-ec", script, "sh", "rankgroups")
    env = {"HOME": "/home", "TMPDIR": "/home", "CXX": "no-such-compiler", "USER": "nobody"}
    findings = json.loads(trial.run(*as_nobody, "doctor", "--json", **env))["findings"]
    loaded = [each["topic"] for each in findings if "rankgroups-modules" in each["detail"]]
    require(loaded == ["host module", "nccl module"], str(findings))
    output = trial.run(*as_nobody, "demo", "--engine", "native", **env)
    require("right sum" in output, output)


def empty(trial: Trial) -> None:
    """uv pip install into an empty environment, run with a home that cannot be written."""
    trial.create()
    trial.uv_install(trial.source)
    home = {"RANKGROUPS_CACHE_DIR": "", "XDG_CACHE_HOME": "", "HOME": "/proc"}
    trial.demo(compiles=True, TMPDIR=str(trial.folder), **home)


def cpu(trial: Trial) -> None:
    """conda-forge's CPU-only torch."""
    packages = ("python=3.12", "pip", "pytorch-cpu>=2.9.1")
    trial.run("micromamba", "create", "-y", "-p", trial.venv, "-c", "conda-forge", *packages)
    trial.pip_install(trial.source)
    trial.demo(compiles=False)
    require("no GPU support" in trial.run(trial.venv / "bin/rankgroups", "build"), "NCCL was built")


SCENARIOS: dict[str, Callable[[Trial], None]] = {
    scenario.__name__: scenario
    for scenario in (folder, git, editable, sdist, wheel, prebuilt, image, empty, cpu)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=", ".join(SCENARIOS))
    names = parser.parse_args().scenarios or list(SCENARIOS)
    if unknown := set(names) - set(SCENARIOS):
        parser.error(f"{unknown.pop()!r} is no scenario; use {', '.join(SCENARIOS)}")
    with tempfile.TemporaryDirectory(prefix="rankgroups-installs-") as scratch:
        for name in names:
            (place := Path(scratch, name)).mkdir()
            SCENARIOS[name](Trial(place))
            shutil.rmtree(place)
            print(f"{name}: ok", flush=True)


if __name__ == "__main__":
    main()
