"""Proves that duplicate NCCL groups share a communicator, and measures what that saves."""

import statistics
import time
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from rankgroups._adapters import routing
from rankgroups._api.usage import usage
from rankgroups._groups.saved_usage import mebibytes
from rankgroups._tools.selftest import entry_points, facts
from rankgroups._tools.selftest.results import Failed, Results
from rankgroups._tools.selftest.trials import Trial, Trials
from rankgroups._tools.sums import check_sum

_COPIES = 3
_MOST_ROUNDS = 3


def check(trials: Trials, results: Results) -> str:
    for _ in range(min(results.settings.rounds, _MOST_ROUNDS)):
        for name, shares in (("separate", False), ("shared", True)):
            by_rank = trials.run(partial(_build_copies, shares))
            count, seconds, memory = map(max, zip(*by_rank, strict=True))
            own = results.sharing.setdefault(
                name, {"communicators": [], "seconds": [], "bytes": []}
            )
            own["communicators"].append(count)
            own["seconds"].append(seconds)
            # A GPU's free memory does not say whose communicators have taken the rest.
            own["bytes"] += [memory] * (not facts.share_a_device(trials.ranks))
    separate, shared = results.sharing["separate"], results.sharing["shared"]
    before, after = (int(own["communicators"][0]) for own in (separate, shared))
    # An axis that spans the world has the world's.
    if after > (expected := 1 + len(entry_points.axes_for(len(trials.ranks)))):
        raise Failed(f"a rank has {after} communicators, where sharing should leave {expected}")

    def saved(measure: str) -> float:
        return statistics.median(separate[measure]) - statistics.median(shared[measure])

    memory_text = f" and {mebibytes(int(saved('bytes')))}" if shared["bytes"] else ""
    return (
        f"with {after} in place of {before} communicators, a rank saves "
        f"{saved('seconds'):.2f} s{memory_text}"
    )


def _build_copies(shares: bool, trial: Trial) -> tuple[int, float, int]:
    """The rank's communicators, and the seconds and bytes that they took up to their first sum."""
    entry_points.share_all(shares)
    routing.install()
    tuples = entry_points.tuples_for(trial.world_size)
    trial.doing = "waiting for the others"
    free, start = torch.cuda.mem_get_info(trial.device)[0], trial.gate()
    trial.doing = "building and trying copies of its groups"
    entry_points.torchs_world(trial)
    groups: list[Any] = [
        dist.new_group(ranks, use_local_synchronization=True)
        for _ in range(_COPIES)
        for axis in entry_points.axes_for(trial.world_size)
        for ranks in tuples[axis]
        if trial.rank in ranks
    ]
    for group in groups:
        check_sum(group, dist.get_process_group_ranks(group), trial.device)
    seconds, taken = time.monotonic() - start, free - torch.cuda.mem_get_info(trial.device)[0]
    count = sum(each.connected and not each.shares for each in usage())
    trial.doing = "using the copies of a group that it has destroyed"
    dist.destroy_process_group(groups.pop(0))
    for group in groups:
        check_sum(group, dist.get_process_group_ranks(group), trial.device)
    return count, seconds, taken
