"""The store benchmark: what each way to start an NCCL job costs the stores' servers."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rankgroups import _bench, _core
from rankgroups._layout.layout import Layout, Mesh, core_of
from rankgroups._tools import launch
from rankgroups._tools.bench import capacity, simulated
from rankgroups._tools.bench.startup import spread
from rankgroups._torch import nccl_features
from rankgroups.errors import LayoutError

SETUPS = ("native", "native-lazy", "routed", "device-mesh", "stock", "stock-lazy")
#: Stands among the set-ups for a trial of ``native`` in which one rank never starts.
WITHHELD = "withheld"

# With a shorter deadline, waiting ranks look around more often than they do in a real job.
_RANKS_PER_SECOND_OF_DEADLINE = 512
_SHORTEST_DEADLINE = 8.0


def layout_of(mesh: Mesh, groups: int) -> Layout:
    """So many groups for each rank: the axes in turn, each time under a new label."""
    axes = [axis for axis, size in mesh.axes.items() if size > 1]
    if not axes:
        raise LayoutError(f"{mesh} has no group of two ranks; write one such as dp=8,tp=4")
    lines = _core.Plan(core_of(Layout(mesh)), None, True, _core.Occurrences()).groups()
    tuples = {axis: [line.ranks for line in lines if line.label == axis] for axis in axes}
    cycle = zip(range(groups), itertools.cycle(axes))
    return Layout({f"{axis}-{number}": tuples[axis] for number, axis in cycle})


def script_for(
    job: _bench.Job, setup: str, ranks_per_store: int, ranks_per_id: int = _bench.RANKS_PER_ID
) -> _bench.Script:
    """For the NCCL class of this torch. Only ``init_dist`` builds gloo twins unasked."""
    twins, nccl = setup.startswith("native"), (nccl_features.uses_nccl2(), ranks_per_id)
    return _bench.Script(job, setup, ranks_per_store=ranks_per_store, twins=twins, nccl=nccl)


@dataclass(frozen=True)
class Case:
    mesh: Mesh
    groups: int
    ranks_per_store: int

    @property
    def world_size(self) -> int:
        return Layout(self.mesh).smallest_world

    def find_capacity(self) -> capacity.Capacity:
        size, block = self.world_size, self.ranks_per_store
        return capacity.find(size, size // block if 0 < block < size else 0, self.groups)


def measure(
    case: Case, names: Sequence[str], rounds: int, timeout: float, progress: Callable[[str], None]
) -> dict[str, Any]:
    size, place = case.world_size, case.find_capacity()
    job = _bench.Job(core_of(layout_of(case.mesh, case.groups)).to_bytes(), size, True, False)

    def trial(name: str) -> dict[str, Any]:
        script = script_for(job, "native" if name == WITHHELD else name, case.ranks_per_store)
        if name == WITHHELD:
            return _without_a_rank(script, place, timeout)
        return _healthy(simulated.run_trial(script, place, timeout))

    trials: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    failures: dict[str, dict[str, Any]] = {}
    for number, name in itertools.product(range(rounds), names):
        if name in failures:
            continue
        try:
            trials[name].append(trial(name))
            outcome = f"{trials[name][-1]['seconds']:.3f} s"
        except launch.RankFailed as error:
            outcome = "timed out" if isinstance(error, launch.RanksHung) else "failed"
            failures[name] = {"status": outcome, "error": str(error)}
        progress(f"{case.mesh} round {number + 1}/{rounds} {name}: {outcome}")

    setups = {name: failures.get(name) or _summary(trials[name]) for name in names}
    return {
        "mesh": case.mesh.axes,
        "world_size": size,
        "groups": case.groups,
        "ranks_per_store": case.ranks_per_store,
        WITHHELD: setups.pop(WITHHELD, None),
        "setups": setups,
    }


def _summary(trials: list[dict[str, Any]]) -> dict[str, Any]:
    """The spread of the seconds, with the other figures of the middle round."""
    seconds = [trial["seconds"] for trial in trials]
    middle = trials[seconds.index(statistics.median_high(seconds))]
    return {"status": "ok", **middle, "rounds": seconds, "seconds": spread(seconds)}


def _server(trial: simulated.Trial, port: int) -> dict[str, Any]:
    counts = {count: sum(trial.per_rank(count, port)) for count in simulated.COUNTS}
    return {"cpu_seconds": trial.cpu_seconds[port], **counts}


def _healthy(trial: simulated.Trial) -> dict[str, Any]:
    """Its seconds are the busiest server's CPU time."""
    busiest = max(trial.cpu_seconds, key=trial.cpu_seconds.__getitem__)
    return {
        "seconds": trial.cpu_seconds[busiest],
        "busiest": {**_server(trial, busiest), "is_job_store": busiest == trial.job_store},
        "job_store": _server(trial, trial.job_store),
        "servers": len(trial.cpu_seconds),
        "all_servers_cpu_seconds": sum(trial.cpu_seconds.values()),
        "most_round_trips": max(trial.per_rank("round_trips")),
        "most_job_store_round_trips": max(trial.per_rank("round_trips", trial.job_store)),
    }


def _without_a_rank(
    script: _bench.Script, place: capacity.Capacity, timeout: float
) -> dict[str, Any]:
    """Its seconds run from the deadline until the last rank has the error."""
    size = script.world_size
    absent, deadline = size // 2, max(size / _RANKS_PER_SECOND_OF_DEADLINE, _SHORTEST_DEADLINE)
    trial = simulated.run_trial(script, place, timeout, (absent, deadline))
    if wrong := [ending for ending in trial.endings if ending.missing_ranks != [absent]]:
        raise launch.RankFailed(
            f"{len(wrong)} simulated ranks did not name rank {absent}; rank {wrong[0].rank} ended "
            f"after {wrong[0].seconds:.1f} s of {deadline:g} with: {wrong[0].error}"
        )
    return {
        "seconds": max(ending.seconds for ending in trial.endings) - deadline,
        "median_rank_seconds": statistics.median(e.seconds for e in trial.endings) - deadline,
        "deadline": deadline,
        "rank": absent,
        "message": trial.endings[0].error,
        "cpu_seconds_after_deadline": trial.cpu_seconds[trial.job_store],
        "second_connections": place.second_connections,
    }
