"""Times the start-up of one mesh, until each of its groups has summed, beside torch at its best."""

import time
from collections.abc import Callable, Collection
from functools import partial

import torch.distributed as dist
from torch.distributed import device_mesh as torch_mesh

from rankgroups._adapters.device_mesh import init_device_mesh
from rankgroups._api.comm_group import handles_of
from rankgroups._api.startup import init_dist
from rankgroups._layout.layout import Mesh
from rankgroups._tools.progress import Step
from rankgroups._tools.selftest import entry_points
from rankgroups._tools.selftest.results import Failed, Results
from rankgroups._tools.selftest.trials import Trial, Trials
from rankgroups._tools.sums import check_sum

#: Returns this rank's group of each axis, in the axes' order.
Contender = Callable[[Trial], list[dist.ProcessGroup]]

# No round starts once the timed trials have taken this long.
_BUDGET_SECONDS = 45.0


def _init_dist(trial: Trial, lazy: Collection[str] = ()) -> list[dist.ProcessGroup]:
    axes = entry_points.axes_for(trial.world_size)
    groups = init_dist(Mesh(None, **axes), device=trial.device, mixed=True, lazy=lazy)
    return [handles_of(groups[axis])[0] for axis in axes]


def _init_device_mesh(trial: Trial) -> list[dist.ProcessGroup]:
    return entry_points.mesh_by(init_device_mesh, trial).get_all_groups()


def _torchs_mesh(trial: Trial) -> list[dist.ProcessGroup]:
    entry_points.torchs_world(trial)
    return entry_points.mesh_by(torch_mesh.init_device_mesh, trial).get_all_groups()


def _lazy_world(trial: Trial) -> list[dist.ProcessGroup]:
    """An unbound world is lazy in older versions of torch, and newer ones have an option."""

    def lazy() -> object:
        options = dist.ProcessGroupNCCL.Options()
        if hasattr(options, "lazy_init"):
            options.lazy_init = True
        return options

    entry_points.torchs_world(trial, bound=False, pg_options=lazy())
    tuples = entry_points.tuples_for(trial.world_size)
    made = [
        dist.new_group(ranks, pg_options=lazy())
        for axis in entry_points.axes_for(trial.world_size)
        for ranks in tuples[axis]
    ]
    return [group for group in made if isinstance(group, dist.ProcessGroup)]


def contenders_for(kind: str) -> dict[str, Contender]:
    contenders: dict[str, Contender] = {
        "init_device_mesh": _init_device_mesh,
        "init_dist": _init_dist,
        "torch, DeviceMesh": _torchs_mesh,
    }
    if kind == "cuda":
        contenders["init_dist, lazy world"] = partial(_init_dist, lazy=["world"])
        contenders["torch, lazy world"] = _lazy_world
    return contenders


def measure(trials: Trials, results: Results, begin: Step) -> str:
    contenders, start = contenders_for(trials.ranks[0].kind), time.monotonic()
    names, rounds, spent = list(contenders), 0, 0.0
    while rounds < results.settings.rounds and spent < _BUDGET_SECONDS:
        # Each round starts with another contender, so none always follows the same one.
        for name in (names[(rounds + i) % len(names)] for i in range(len(names))):
            begin(f"timing {name}")
            try:
                samples = trials.run(_timed(contenders[name], start))
            except Failed as error:
                raise Failed(f"{name}: {error}", error.trace) from None
            # Every process reads the same samples, and so stops after the same round.
            seconds, spent = map(max, zip(*samples, strict=True))
            results.startup.setdefault(name, []).append(seconds)
        rounds += 1
    return f"{rounds} of {results.settings.rounds} rounds"


def _timed(contender: Contender, since: float) -> Callable[[Trial], tuple[float, float]]:
    def main(trial: Trial) -> tuple[float, float]:
        trial.doing = "waiting for the others"
        start = trial.gate()
        trial.doing = "building and trying its groups"
        for group in contender(trial):
            check_sum(group, dist.get_process_group_ranks(group), trial.device)
        now = time.monotonic()
        return now - start, now - since

    return main
