"""Count what a start-up would cost each rank, for rankgroups and for stock torch."""

import argparse

from rankgroups import _bench
from rankgroups._layout.layout import Layout
from rankgroups._tools.cli.common import Output, add_job_arguments, add_ranks_per_store, job_from
from rankgroups._tools.tables import table
from rankgroups.errors import LayoutError

# Every pair of an eager group is simulated, which is quadratic.
_MOST_EAGER_RANKS = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    add_ranks_per_store(parser)


def _setups(layout: Layout, device: str) -> list[str]:
    is_mesh = bool(layout.meshes) and layout == Layout(*layout.meshes)
    lazy = ["stock-lazy"] * (device == "cuda")
    return ["native", "routed", "stock", *lazy, *["device-mesh"] * is_mesh]


def run(options: argparse.Namespace) -> Output:
    layout, world_size, job = job_from(options)
    if options.connect == "eager" and world_size > _MOST_EAGER_RANKS:
        raise LayoutError(
            f"--connect eager is simulated up to {_MOST_EAGER_RANKS} ranks, not {world_size}; "
            "use auto or on_demand"
        )
    costs = {}
    for setup in _setups(layout, options.device):
        script = _bench.Script(
            job, setup, ranks_per_store=options.ranks_per_store, connect=options.connect
        )
        costs[setup] = {
            kind: {"most_per_rank": max(each), "total": sum(each)}
            for kind, each in script.simulate()
        }
    kinds = [k for k in costs["native"] if options.device == "cuda" or not k.startswith("nccl")]

    def section(title: str, figure: str) -> str:
        rows = [
            (kind.replace("_", " "), *(f"{cost[kind][figure]:,}" for cost in costs.values()))
            for kind in kinds
        ]
        return table((title, *costs), rows)

    sections = [
        f"Simulated, not measured: {world_size:,} ranks on {options.device}.",
        section("Busiest rank", "most_per_rank"),
        section("All ranks", "total"),
        "Sockets and threads are gloo's, after a barrier on each group."
        + " device-mesh has no gloo twins." * ("device-mesh" in costs and not options.mixed),
    ]
    return Output("\n\n".join(sections), {"simulated": True, "world_size": world_size, **costs})
