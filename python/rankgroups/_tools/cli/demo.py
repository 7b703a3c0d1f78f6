"""Start local ranks, build a mesh's groups, and check an all-reduce on each."""

import argparse
import os
import statistics

from rankgroups._calls.report import Report
from rankgroups._layout.layout import Layout, Mesh
from rankgroups._tools.cli.common import Output, parse_mesh, positive
from rankgroups._tools.tables import ranks_text, table
from rankgroups.errors import NativeUnavailable

_SHOWN_GROUPS = 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--mesh", default="sp=2,tp=2", help="axes and sizes (default: %(default)s)")
    parser.add_argument("--engine", choices=("auto", "native", "torch"), default="auto")
    parser.add_argument("--device", default="cpu", help="cpu (default), or cuda for a GPU per rank")
    parser.add_argument("--mixed", action="store_true", help="one group per tuple, without twins")
    parser.add_argument("--timeout", type=positive, default=300, help="seconds (default: 300)")


def run(options: argparse.Namespace) -> Output:
    mesh = parse_mesh(options.mesh)
    from rankgroups import load_native
    from rankgroups._tools import launch

    world_size = Layout(mesh).smallest_world
    launch.require_memory(world_size)
    if options.engine != "torch":
        # Once, before the ranks are forked. Under "auto" they warn and fall back by themselves.
        try:
            load_native()
        except NativeUnavailable:
            if options.engine != "auto":
                raise
    with launch.local_store() as port:
        reports = launch.run_ranks(
            world_size, lambda _: _rank(mesh, options), port, options.timeout + 10
        )
    return _describe(mesh, reports)


def _rank(mesh: Mesh, options: argparse.Namespace) -> Report:
    import torch

    from rankgroups import init_dist
    from rankgroups._tools.sums import check_sum

    # Older versions of gloo print a line per group, which would spoil the JSON.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    settings = {"engine": options.engine, "mixed": options.mixed, "timeout": options.timeout}
    with init_dist(mesh, device=options.device, **settings) as groups:
        device = torch.device(groups.report.device)
        for group in groups:
            check_sum(group.device_group, group.group_members, device)
            check_sum(group.cpu_group, group.group_members, torch.device("cpu"))
        check_sum(None, range(groups.report.world_size), device)
        return groups.report


def _describe(mesh: Mesh, reports: list[Report]) -> Output:
    first = reports[0]
    by_name = {group.name: group for report in reports for group in report.groups}
    groups = sorted(by_name.values(), key=lambda g: (g.name != "0", g.description, list(g.ranks)))
    rows = [(g.description, ranks_text(g.ranks), g.backend, g.connection, g.name) for g in groups]
    samples = {phase: [r.phases.get(phase, 0.0) for r in reports] for phase in first.phases}
    samples["total"] = [sum(report.phases.values()) for report in reports]
    times = {
        phase: {"median": statistics.median(seconds), "slowest": max(seconds)}
        for phase, seconds in samples.items()
    }
    device = first.device.partition(":")[0]
    lines = [
        f"{mesh}: {first.world_size} ranks on {device}, {first.engine} engine",
        *(f"fallback: {reason}" for reason in first.fallbacks),
        "",
        table(("group", "ranks", "backend", "connection", "name"), rows[:_SHOWN_GROUPS]),
        *[f"... and {len(rows) - _SHOWN_GROUPS} more; --json lists all"]
        * (len(rows) > _SHOWN_GROUPS),
        "",
        table(
            ("phase", "median ms", "slowest ms"),
            ((phase, *(f"{s * 1e3:.1f}" for s in time.values())) for phase, time in times.items()),
        ),
        "",
        "Every group's all-reduce gave the right sum.",
    ]
    data = {
        "engine": first.engine,
        "world_size": first.world_size,
        "fallbacks": first.fallbacks,
        "groups": [{**vars(group), "ranks": list(group.ranks)} for group in groups],
        "seconds": times,
    }
    return Output("\n".join(lines), data)
