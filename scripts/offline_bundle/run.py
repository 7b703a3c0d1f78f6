"""Compiles the C++, then runs `rankgroups selftest` and the GPU tests, with no network.

Use the Python that has torch and pytest. `run.py rankgroups ...` is the rankgroups command.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
STEPS = ("selftest", "tests")
GPU_TESTS = "nccl/test_nccl*.py"
# These plant faults in the stand-in.
STAND_IN_TESTS = "test_nccl_faults.py"
CORES_PER_TEST, MOST_TESTS_AT_ONCE = 4, 4
# The bundle's headers complete those of torch's wheels. Any other torch needs its own toolkit.
CHOOSE_HEADERS = f"""
import contextlib, os, torch
from rankgroups._build import loader, recipe
os.environ["CUDA_HOME"] = {str(HERE)!r} + "/cuda-" + str(torch.version.cuda).partition(".")[0]
with contextlib.suppress(recipe.BuildError):
    loader.recipe_for("nccl")
    print(os.environ["CUDA_HOME"])
"""


def use_the_bundle(*needed: str) -> None:
    """For this process's children."""
    for package in needed:
        if importlib.util.find_spec(package) is None:
            sys.exit(f"{sys.executable} has no {package}; use the Python that does")
    paths = [str(HERE / "site"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if os.access(HERE, os.W_OK):
        os.environ.setdefault("RANKGROUPS_CACHE_DIR", str(HERE / "cache"))
    if headers := ask(CHOOSE_HEADERS):
        os.environ["CUDA_HOME"] = headers


def ask(program: str) -> str:
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{sys.executable} cannot load torch or rankgroups:\n{result.stderr}")
    return result.stdout.strip()


def run(commands: list[list[object]], deadline: float, **env: str) -> str:
    """Runs Python with each list of arguments, side by side, and returns the outcome."""
    processes = [
        subprocess.Popen(
            [sys.executable, *map(str, command)], env=os.environ | env, start_new_session=True
        )
        for command in commands
    ]
    try:
        statuses = [process.wait(max(deadline - time.monotonic(), 0)) for process in processes]
        return "failed" if any(statuses) else "passed"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        # pytest prints what it has found when it is interrupted.
        for number in (signal.SIGINT, signal.SIGKILL):
            for process in processes:
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, number)
                    process.wait(10)


def build(options: argparse.Namespace, deadline: float) -> str:
    load = "from rankgroups._build import loader; loader.load_{}()"
    commands: list[list[object]] = [["-c", load.format(name)] for name in ("host", "nccl")]
    if options.stand_in:
        folder = f"pathlib.Path({str(options.output)!r})"
        commands.append(["-c", f"import gpu, pathlib; gpu.build_stand_in({folder})"])
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(HERE / "tests")])
    return run(commands, deadline, PYTHONPATH=path)


def selftest(options: argparse.Namespace, deadline: float) -> str:
    command = ["-m", "rankgroups", "selftest", "--device=cuda"]
    command.append(f"--output={options.output / 'selftest.json'}")
    if not options.stand_in:
        return run([[*command]], deadline)
    (calls := options.output / "stand-in").mkdir(exist_ok=True)
    env = {"LD_PRELOAD": str(options.output / "libcuda.so.1"), "STANDIN_DIR": str(calls)}
    # The stand-in has no other collective.
    return run([[*command, "--ranks=4", "--collectives=all_reduce"]], deadline, **env)


def tests(options: argparse.Namespace, deadline: float) -> str:
    found = sorted((HERE / "tests").glob(GPU_TESTS))
    files = [path for path in found if options.stand_in or path.name != STAND_IN_TESTS]
    workers = min(len(os.sched_getaffinity(0)) // CORES_PER_TEST, MOST_TESTS_AT_ONCE)
    plugins = ["-p", "pytest_timeout", "-p", "xdist.plugin", "-p", "no:cacheprovider"]
    command = ["-m", "pytest", *plugins, "-v", f"--numprocesses={workers if workers > 1 else 0}"]
    return run(
        [[*command, f"--junit-xml={options.output / 'tests.xml'}", *files]],
        deadline,
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        RANKGROUPS_TEST_GPU="0" if options.stand_in else "1",
    )


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=STEPS, help="leave out the other step")
    parser.add_argument("--stand-in", action="store_true", help="use the NCCL stand-in, not a GPU")
    parser.add_argument("--limit", type=int, default=560, help="seconds in all (default: 560)")
    parser.add_argument("--output", type=Path, default="results", help="a folder for the results")
    options = parser.parse_args()
    if options.limit <= 0:
        parser.error(f"--limit is {options.limit}; pass a positive number of seconds")
    options.output = options.output.absolute()
    return options


def main() -> int:
    if sys.argv[1:2] == ["rankgroups"]:
        use_the_bundle("torch")
        os.execv(sys.executable, [sys.executable, "-m", *sys.argv[1:]])
    options, start = parse(), time.monotonic()
    use_the_bundle("torch", "pytest")
    if not options.stand_in and ask("import torch; print(torch.cuda.device_count())") == "0":
        sys.exit("torch sees no GPU; pass --stand-in, or use `run.py rankgroups selftest`")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"cannot make {options.output}: {error.strerror}; give another --output")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    outcomes: dict[str, str] = {}
    lines = []
    for step in (build, selftest, tests):
        name, began = step.__name__, time.monotonic()
        if step is not build and options.only not in (None, name):
            continue
        can_run = began < start + options.limit
        outcomes[name] = step(options, start + options.limit) if can_run else "not run"
        lines.append(f"{name}: {outcomes[name]} ({time.monotonic() - began:.0f} s)")
    place = "the stand-in, which is no GPU" if options.stand_in else "this host's GPUs"
    print(f"\nOn {place}:", *lines, f"The results are in {options.output}.", sep="\n")
    return 0 if set(outcomes.values()) == {"passed"} else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
