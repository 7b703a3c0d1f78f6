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
from rankgroups._tools.bench.startup import import_everything
from rankgroups._tools.progress import Step
from rankgroups._tools.selftest import doors
from rankgroups._tools.selftest.results import Failed, Results
from rankgroups._tools.selftest.turns import Turn, Turns
from rankgroups._tools.sums import check_sum

#: Returns this rank's group of each axis, in the axes' order.
Contender = Callable[[Turn], list[dist.ProcessGroup]]

# No round starts once the timed turns have taken this long.
_BUDGET_SECONDS = 45.0


def _init_dist(turn: Turn, lazy: Collection[str] = ()) -> list[dist.ProcessGroup]:
    axes = doors.axes_for(turn.world_size)
    groups = init_dist(Mesh(None, **axes), device=turn.device, mixed=True, lazy=lazy)
    return [handles_of(groups[axis])[0] for axis in axes]


def _init_device_mesh(turn: Turn) -> list[dist.ProcessGroup]:
    return doors.mesh_by(init_device_mesh, turn).get_all_groups()


def _torchs_mesh(turn: Turn) -> list[dist.ProcessGroup]:
    doors.torchs_world(turn)
    return doors.mesh_by(torch_mesh.init_device_mesh, turn).get_all_groups()


def _lazy_world(turn: Turn) -> list[dist.ProcessGroup]:
    """An unbound world is lazy in older versions of torch, and newer ones have an option."""

    def lazy() -> object:
        options = dist.ProcessGroupNCCL.Options()
        if hasattr(options, "lazy_init"):
            options.lazy_init = True
        return options

    doors.torchs_world(turn, bound=False, pg_options=lazy())
    tuples = doors.tuples_for(turn.world_size)
    made = [
        dist.new_group(ranks, pg_options=lazy())
        for axis in doors.axes_for(turn.world_size)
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


def measure(turns: Turns, results: Results, begin: Step) -> str:
    contenders, start = contenders_for(turns.ranks[0].kind), time.monotonic()
    names, rounds, spent = list(contenders), 0, 0.0
    while rounds < results.settings.rounds and spent < _BUDGET_SECONDS:
        # Each round starts with another contender, so none always follows the same one.
        for name in (names[(rounds + i) % len(names)] for i in range(len(names))):
            begin(f"timing {name}")
            try:
                samples = turns.take(_timed(contenders[name], start))
            except Failed as error:
                raise Failed(f"{name}: {error}", error.trace) from None
            # Every process reads the same samples, and so stops after the same round.
            seconds, spent = map(max, zip(*samples, strict=True))
            results.startup.setdefault(name, []).append(seconds)
        rounds += 1
    return f"{rounds} of {results.settings.rounds} rounds"


def _timed(contender: Contender, since: float) -> Callable[[Turn], tuple[float, float]]:
    def main(turn: Turn) -> tuple[float, float]:
        import_everything()
        turn.doing = "waiting for the others"
        start = turn.gate()
        turn.doing = "building and trying its groups"
        for group in contender(turn):
            check_sum(group, dist.get_process_group_ranks(group), turn.device)
        now = time.monotonic()
        return now - start, now - since

    return main
