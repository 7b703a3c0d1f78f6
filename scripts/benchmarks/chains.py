"""Counts the longest chain of NCCL set-ups in megatron-core's start-up, and prints JSON.

megatron-core itself asks for the groups, on torch's fake backend. Nothing connects: the count
follows from two rules of NCCL's. A set-up blocks each rank that takes part until all of them have
entered it; and all of a parent's ranks take part in a split, but only its members in an init.
"""

import contextlib
import json
import sys
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

SIZES = [8 << doublings for doublings in range(12)]
TRACE = Path(__file__).parents[2] / "tests/traces/megatron-core.json"

#: An NCCL group's description and ranks.
Call = tuple[str, Sequence[int]]


def megatrons_calls(size: int) -> list[Call]:
    import torch.distributed as dist
    from megatron.core import parallel_state
    from torch.testing._internal.distributed.fake_pg import FakeStore

    calls: list[Call] = []
    new_group = dist.new_group

    def record(
        ranks: Sequence[int], *, group_desc: str, backend: str | None = None, **_: Any
    ) -> Any:
        if backend != "gloo":
            calls.append((group_desc, list(ranks)))
        return new_group(ranks) if 0 in ranks else dist.GroupMember.NON_GROUP_MEMBER

    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    with mock.patch.object(dist, "new_group", record):
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=2, pipeline_model_parallel_size=2
        )
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()
    return calls


def chain_of_inits(size: int, calls: Iterable[Call]) -> int:
    """Each rank first initialises the world, and then its own groups in the order of the calls."""
    depths = [1] * size
    for _, ranks in calls:
        depth = 1 + max(depths[rank] for rank in ranks)
        for rank in ranks:
            depths[rank] = depth
    return max(depths)


def count_mesh_splits(calls: Iterable[Call]) -> int:
    """`DeviceMesh` makes all the disjoint groups of one kind in one split."""
    splits: dict[str, list[set[int]]] = {}
    for description, ranks in calls:
        own = splits.setdefault(description, [])
        if not own or not own[-1].isdisjoint(ranks):
            own.append(set())
        own[-1].update(ranks)
    return sum(map(len, splits.values()))


def chains(size: int, calls: list[Call]) -> dict[str, int]:
    operations = json.loads(TRACE.read_text())["operations"]
    used = {operation.partition("/")[0] for own in operations for operation in own}
    return {
        "split for each group": 1 + len(calls),
        "split for each kind": 1 + count_mesh_splits(calls),
        "init for each group": chain_of_inits(size, calls),
        "init for each used group": chain_of_inits(size, (own for own in calls if own[0] in used)),
    }


def main() -> None:
    with contextlib.redirect_stdout(sys.stderr):
        found = {size: chains(size, megatrons_calls(size)) for size in SIZES}
    print(json.dumps({"megatron-core": version("megatron-core"), "chains": found}))


if __name__ == "__main__":
    main()
