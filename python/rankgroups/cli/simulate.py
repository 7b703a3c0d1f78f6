"""Count what a start-up would cost each rank, for rankgroups and for stock torch."""

import argparse

from rankgroups._tools.tables import table
from rankgroups.cli.common import Output, add_job_arguments, job_from
from rankgroups.errors import LayoutError

# Every pair of an eager group is simulated, which is quadratic.
_MOST_EAGER_RANKS = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)


def run(options: argparse.Namespace) -> Output:
    _, world_size, job = job_from(options)
    if options.connect == "eager" and world_size > _MOST_EAGER_RANKS:
        raise LayoutError(
            f"--connect eager is simulated up to {_MOST_EAGER_RANKS} ranks, not {world_size}; "
            "use auto or on_demand"
        )
    costs = {
        engine: {kind: {"most_per_rank": max(each), "total": sum(each)} for kind, each in columns}
        for engine, columns in (("native", job.native(options.connect)), ("stock", job.stock()))
    }
    rows = [
        (
            kind.replace("_", " "),
            *(f"{n:,}" for cost in costs.values() for n in cost[kind].values()),
        )
        for kind in costs["native"]
        if options.device == "cuda" or not kind.startswith("nccl")
    ]
    header = ("", "rankgroups per rank", "total", "stock per rank", "total")
    lines = [
        f"Simulated, not measured: {world_size:,} ranks on {options.device}.",
        "",
        table(header, rows),
        "",
        "Per rank is the busiest. Sockets and threads are gloo's, after a barrier on each group.",
    ]
    return Output("\n".join(lines), {"simulated": True, "world_size": world_size, **costs})
