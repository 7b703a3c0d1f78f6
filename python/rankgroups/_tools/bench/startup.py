"""The start-up benchmark: contenders alternate, and are compared round by round."""

import contextlib
import gc
import importlib
import itertools
import os
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist

from rankgroups import _core
from rankgroups._adapters import routing
from rankgroups._api.startup import init_dist, load_native
from rankgroups._layout.layout import Layout, Mesh, core_of
from rankgroups._tools import launch
from rankgroups._tools.bench.contenders import CONTENDERS, Task
from rankgroups._tools.bench.runners import Runner, Work
from rankgroups._tools.bench.trial import GATES, run_trial
from rankgroups._tools.sums import check_sum
from rankgroups._torch import devices

_IMPORT_SECONDS = 300

_trials = itertools.count()


def import_everything() -> None:
    """Imports what any contender would, before ranks are forked. A rank pays for all the rest."""
    load_native()
    for module in launch.run_forked(_modules_after_a_start_up, _IMPORT_SECONDS):
        if module not in sys.modules:
            importlib.import_module(module)
    # A collection in a child would copy every page that holds an object.
    gc.freeze()


def _modules_after_a_start_up() -> list[str]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with launch.quiet():
        for engine in ("torch", "native"):
            store = dist.HashStore()
            with init_dist([(0,)], device="cpu", rank=0, world_size=1, store=store, engine=engine):
                check_sum(None, [0], devices.CPU)
        routing.install()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return list(sys.modules)


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def measure(
    runner: Runner,
    mesh: Mesh,
    names: Sequence[str],
    rounds: int,
    device: str,
    count: bool,
    progress: Callable[[str], None],
) -> dict[str, Any]:
    layout = Layout(mesh)
    world_size = layout.smallest_world
    groups = _core.Plan(core_of(layout), None, True, _core.Occurrences()).groups()
    tuples = sorted(group.ranks for group in groups if len(group.ranks) > 1)

    def work(name: str) -> Work:
        trial = f"trial-{next(_trials)}"

        def run(gate: Callable[[], float]) -> Any:
            own = devices.choose(torch.device(device), int(os.environ["RANK"]))
            return asdict(run_trial(CONTENDERS[name], Task(mesh, tuples, own, trial), gate))

        return run

    trials: dict[str, list[list[Any]]] = {name: [] for name in names}
    results: dict[str, dict[str, Any]] = {}
    for number in range(rounds):
        # Each round starts with another contender, so none always follows the same one.
        for name in (names[(number + i) % len(names)] for i in range(len(names))):
            if name in results:
                continue
            try:
                trials[name].append(runner.run(world_size, work(name), GATES))
                outcome = f"{_slowest(trials[name], 'seconds')[-1]:.3f} s"
            except launch.RankFailed as error:
                outcome = "timed out" if isinstance(error, launch.RanksHung) else "failed"
                results[name] = {"status": outcome, "error": str(error)}
            progress(f"{mesh} round {number + 1}/{rounds} {name}: {outcome}")

    finished = {name: trials[name] for name in names if name not in results}
    for name, own in finished.items():
        trips = None
        if count:
            progress(f"{mesh} counting store round trips of {name}")
            with contextlib.suppress(launch.RankFailed):
                trips = runner.round_trips(world_size, work(name), GATES)
        results[name] = _summary(own, finished.get(CONTENDERS[name].baseline), trips)
        if peers := [peer for peer in CONTENDERS[name].unrouted if peer in finished]:
            results[name]["speed_up"] = {peer: _ratio(finished[peer], own) for peer in peers}
    contenders = {name: results[name] for name in names}
    return {"mesh": mesh.axes, "world_size": world_size, "contenders": contenders}


def _slowest(trials: list[list[Any]], field: str) -> list[float]:
    return [max(sample[field] for sample in trial) for trial in trials]


def _ratio(trials: list[list[Any]], others: list[list[Any]]) -> dict[str, float]:
    pairs = zip(_slowest(trials, "seconds"), _slowest(others, "seconds"), strict=True)
    return spread([a / b for a, b in pairs])


def _summary(
    trials: list[list[Any]], baseline: list[list[Any]] | None, trips: list[int] | None
) -> dict[str, Any]:
    seconds, samples = _slowest(trials, "seconds"), [sample for trial in trials for sample in trial]
    per_rank = {
        field: statistics.median(sample[field] for sample in samples)
        for field in ("threads", "descriptors", "memory_bytes", "unshared_bytes")
    }
    return {
        "status": "ok",
        "rounds": seconds,
        "seconds": spread(seconds),
        "ratio": None if baseline is None else _ratio(trials, baseline),
        "floor": spread(_slowest(trials, "floor")),
        "teardown": spread(_slowest(trials, "teardown")),
        "per_rank": {**per_rank, "store_round_trips": None if trips is None else max(trips)},
        "phases": {
            phase: statistics.median(sample["phases"][phase] for sample in samples)
            for phase in samples[0]["phases"]
        },
    }
