"""Runs the distributed tests that ship in torch's wheel on stock gloo groups, and then those that
passed on each kind of ours.
"""

import argparse
import importlib
import os
import sys
import tempfile
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

import rankgroups as rg
from rankgroups._tools import launch

# Some tests need exactly four ranks. Six is the least at which some are not neighbours, and so
# connect at first use.
RUNS = {4: ("eager", "on_demand", "routed"), 6: ("on_demand",)}
SECONDS = 120


def use_ours(mode: str) -> None:
    rg.install()
    if mode == "routed":
        return

    def init_process_group(backend: str, init_method: str = "env://", **given: Any) -> None:
        rg.init_dist([], init_method, "cpu", engine="native", connect=mode, **given)

    dist.init_process_group = init_process_group  # type: ignore[assignment]


def load_suite(world_size: int) -> type[Any]:
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(world_size), RES_OPTIONS="attempts:0")
    module = importlib.import_module("torch.testing._internal.distributed.distributed_test")
    importlib.import_module("torch._dynamo")
    # Its ranks are forked, and so never parse the command line that would set this.
    importlib.import_module("torch.testing._internal.common_utils").SEED = 1234  # type: ignore[attr-defined]
    return type("Suite", (module.TestDistBackend, module.DistributedTest._DistTestBase), {})  # noqa: SLF001


def failure_of(suite: type[Any], name: str, mode: str, world_size: int) -> str | None:
    """A skip counts as a failure."""

    def main(rank: int) -> None:
        for variable in ("TORCHELASTIC_USE_AGENT_STORE", "RANK", "LOCAL_RANK"):
            del os.environ[variable]
        if mode != "stock":
            use_ours(mode)
        ours, theirs = launch.FORK.Pipe()
        try:
            with launch.quiet():
                suite._run(rank, name, f"{folder}/store", theirs)  # noqa: SLF001
        except SystemExit as ending:
            if ending.code:
                details = ours.recv() if ending.code == suite.TEST_ERROR_EXIT_CODE else ""
                raise RuntimeError(f"status {ending.code}\n{details}") from None

    with tempfile.TemporaryDirectory() as folder:
        for inner in ("barrier", "test_dir", "init_dir"):
            Path(folder, inner).mkdir()
        os.environ.update(TEMP_DIR=folder, INIT_METHOD=f"file://{folder}/init_dir/store")
        try:
            launch.run_ranks(world_size, main, 0, SECONDS)
        except launch.RankFailed as error:
            return str(error)
    return None


def compare(world_size: int, selected: Callable[[str], bool]) -> int:
    """Returns how many tests pass on stock groups and fail on ours."""
    suite = load_suite(world_size)
    names = list(filter(selected, unittest.defaultTestLoader.getTestCaseNames(suite)))
    passing = [name for name in names if failure_of(suite, name, "stock", world_size) is None]
    print(f"{world_size} ranks, stock: {len(passing)} of {len(names)} pass", flush=True)
    regressions = int(not passing)
    for mode in RUNS[world_size]:
        failed = 0
        for name in passing:
            if failure := failure_of(suite, name, mode, world_size):
                print(f"--- {name} fails on {mode} groups\n{failure}", flush=True)
                failed += 1
        print(
            f"{world_size} ranks, {mode}: {len(passing) - failed} of {len(passing)} pass",
            flush=True,
        )
        regressions += failed
    return regressions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, choices=list(RUNS), default=4)
    parser.add_argument(
        "words", nargs="*", help="run only the tests with one of these in their name"
    )
    options = parser.parse_args()
    rg.load_native()
    sys.exit(compare(options.ranks, lambda name: any(w in name for w in options.words or [""])) > 0)


if __name__ == "__main__":
    main()
