"""Replays on NCCL what a framework was recorded doing with its groups. traces/ has the records.

Each collective becomes a checked all-reduce, and sends and receives stay what they were.
"""

import itertools
import json
import os
import time
from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

FRAMEWORKS = ("megatron-core", "torchtitan", "deepspeed")
RANKS = 8

#: The edits with which stock torch is at its best. The last is for its older NCCL class.
LAZY_WORLD, LAZY_GROUPS, UNBOUND = (
    "lazy_init on the world",
    "lazy_init on every group",
    "no device_id",
)


class Outcome(NamedTuple):
    """Of one rank."""

    #: The inits and splits that it has waited for, and the communicators that it holds.
    waits: int
    holds: int
    #: To its last operation.
    seconds: float
    results: list[float]


def load(framework):
    return json.loads((Path(__file__).parent / "traces" / f"{framework}.json").read_text())


def _lazy_options():
    options = dist.ProcessGroupNCCL.Options()
    options.lazy_init = True
    return options


def make_groups(trace, edit=None):
    for recorded in trace["calls"]:
        call = dict(recorded)
        if "timeout" in call:
            call["timeout"] = timedelta(seconds=call["timeout"])
        if "split_ranks" in call and not edit:
            dist.split_group(**call)
            continue
        # `DeviceMesh` makes these calls in place of a split, if the world has not connected.
        for ranks in call.pop("split_ranks", None) or [call.pop("ranks", None)]:
            is_lazy = edit == LAZY_GROUPS and call.get("backend") in (None, "nccl")
            dist.new_group(ranks, **call, pg_options=_lazy_options() if is_lazy else None)


def _groups_by_key():
    made, groups = Counter(), {}
    for group in dist.distributed_c10d._world.pg_map:
        if dist.get_backend(group) != "fake":
            groups[f"{group.group_desc}/{made[group.group_desc]}"] = group
            made[group.group_desc] += 1
    return groups


def run_operations(trace, device):
    """Returns what each gave."""
    rank, groups, results = dist.get_rank(), _groups_by_key(), []
    words = [operation.split() for operation in trace["operations"][rank]]
    for (key, is_transfer), same in itertools.groupby(words, lambda w: (w[0], len(w) > 1)):
        group, run = groups[key], list(same)
        place = "cpu" if dist.get_backend(group) == "gloo" else device
        tensors = [torch.tensor([2.0**rank]).to(place) for _ in run]
        members = dist.get_process_group_ranks(group)
        if is_transfer:
            batch = [
                dist.P2POp(getattr(dist, f"i{kind}"), tensor, members[int(peer)], group)
                for (_, kind, peer), tensor in zip(run, tensors, strict=True)
            ]
            for work in dist.batch_isend_irecv(batch):
                work.wait()
            expected = [2 ** (rank if kind == "send" else members[int(p)]) for _, kind, p in run]
        else:
            for tensor in tensors:
                dist.all_reduce(tensor, group=group)
            expected = [sum(2**member for member in members)] * len(run)
        results += (found := [tensor.cpu().item() for tensor in tensors])
        assert found == expected, key
    return results


def used_groups(trace, rank):
    """How many NCCL groups a rank runs anything on."""
    on_gloo = {call.get("group_desc") for call in trace["calls"] if call.get("backend") == "gloo"}
    keys = {operation.split()[0] for operation in trace["operations"][rank]}
    return sum(key.rpartition("/")[0] not in on_gloo for key in keys)


def stock_edits(is_nccl2):
    return (LAZY_WORLD, LAZY_GROUPS) if is_nccl2 else (UNBOUND,)


def job(trace, variables, edit=None):
    """A rank of a world that is bound to its GPU, unless an ``edit`` says otherwise. It is routed
    unless ``variables`` is ``None``, and returns its ``Outcome``.
    """

    def main(rank):
        import gpu
        import harness

        import rankgroups

        if variables is not None:
            os.environ.update(variables)
            rankgroups.install()
        os.environ["JOB_STORE_PORT"] = os.environ["MASTER_PORT"]
        harness.gather_ranks()
        start = time.monotonic()
        options = _lazy_options() if edit in (LAZY_WORLD, LAZY_GROUPS) else None
        device = None if edit == UNBOUND else gpu.device()
        dist.init_process_group("nccl", device_id=device, pg_options=options)
        make_groups(trace, edit)
        results = run_operations(trace, gpu.device())
        seconds = time.monotonic() - start
        dist.destroy_process_group()
        waits = len(gpu.calls("init")) + len(gpu.calls("split"))
        return Outcome(waits, len(gpu.calls("ready")), seconds, results)

    return main


def advised(folder):
    """The variables that `rankgroups report` advises: to make groups lazy, and to share too."""
    from rankgroups._tools import advice, usage_files

    found = advice.advise(usage_files.load(str(folder), set())[0])
    lazy = found.lazy.variables if found.lazy else {}
    return lazy, found.share.variables if found.share else lazy
