"""What check.py adds to each job: a place to withhold a rank, and a record of what it built."""

import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist


def stall_if_withheld(rank: int | str) -> None:
    if os.environ.get("CHECK_WITHHELD") == str(rank):
        while True:
            signal.pause()


def suspend_if_asked() -> None:
    if "suspend" in sys.argv:
        import rankgroups

        with rankgroups.suspended() as freed:
            assert len(freed.groups) > 1, freed


def weights(model: torch.nn.Module) -> list[list[float]]:
    return [parameter.detach().flatten().tolist() for parameter in model.parameters()]


def _describe(group: dist.ProcessGroup) -> dict[str, Any]:
    backend, total = dist.get_backend(group), None
    if backend != "fake":
        tensor = torch.tensor([2.0 ** dist.get_rank()]).to("cuda" if backend == "nccl" else "cpu")
        dist.all_reduce(tensor, group=group)
        total = tensor.cpu().item()
    members = dist.get_process_group_ranks(group)
    return {"members": members, "backend": backend, "description": group.group_desc, "sum": total}


def save(results: object) -> None:
    """Every rank calls this last. It sums over each group, in the order that they were made."""
    # Not imported any earlier, so that only the environment can have switched routing on.
    import rankgroups

    groups = list(dist.distributed_c10d._world.pg_map)  # noqa: SLF001
    subgroups = [group for group in groups if group is not dist.group.WORLD]
    report = rankgroups.routing_report()
    record = {
        "results": results,
        "groups": [_describe(group) for group in groups],
        # A fake group has no peers to meet, and stays torch's.
        "names": [group.group_name for group in subgroups if dist.get_backend(group) != "fake"],
        "world_routed": report.world is not None and report.world.routed,
        "report": report.summary(),
    }
    write(record)
    dist.barrier()


def write(record: object) -> None:
    Path(os.environ["CHECK_FOLDER"], f"{dist.get_rank()}.json").write_text(json.dumps(record))
