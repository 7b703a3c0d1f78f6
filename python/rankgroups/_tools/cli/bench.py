"""Measure start-up against stock torch: on local ranks, or under torchrun on a cluster."""

import argparse
import contextlib
import functools
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rankgroups._layout import values
from rankgroups._layout.layout import Layout, core_of
from rankgroups._tools.bench import results as formats
from rankgroups._tools.cli.common import (
    Output,
    add_ranks_per_store,
    check_outputs,
    count,
    parse_mesh,
    positive,
)
from rankgroups._tools.progress import Step, progress
from rankgroups.errors import LayoutError

_DEFAULT_MESHES = {
    "startup": ["sp=2,tp=2", "dp=4,tp=4", "dp=4,pp=4,tp=4"],
    "collectives": ["tp=2"],
    "plan": ["dp=256,pp=64,tp=8"],
    "store": [f"dp={dp},pp=8,tp=8" for dp in (16, 32, 64, 128, 256)],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--suite", choices=list(_DEFAULT_MESHES), default="startup")
    parser.add_argument("--mesh", action="append", help="axes and sizes; may be repeated")
    parser.add_argument(
        "--contenders",
        help="some of native,routed,workaround,stock,tuned,stock-lazy,native-mixed,routed-mixed,"
        "stock-mixed,tuned-mixed,device-mesh; for --suite store, of native,native-lazy,routed,"
        "device-mesh,stock,stock-lazy,withheld",
    )
    parser.add_argument(
        "--groups", type=count, default=20, help="for each rank of --suite store (default: 20)"
    )
    add_ranks_per_store(parser)
    parser.add_argument("--rounds", type=count, default=5, help="trials each (default: 5)")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument(
        "--timeout", type=positive, default=300, help="seconds a trial (default: 300)"
    )
    parser.add_argument(
        "--store-latency", type=positive, metavar="MS", help="add this to each store round trip"
    )
    parser.add_argument("--output", metavar="FILE", help="write the results as JSON")
    parser.add_argument("--plot", metavar="FILE", help="draw time against ranks (.png, .svg, .pdf)")
    parser.add_argument(
        "--no-count", action="store_true", help="skip the trial that counts round trips"
    )
    parser.add_argument("--load", nargs="+", metavar="FILE", help="show stored results instead")


def run(options: argparse.Namespace) -> Output:
    _check_outputs(options)
    results = formats.load(options.load) if options.load else _measure(options)
    if results is None:
        return Output("", {})
    if options.output:
        Path(options.output).write_text(json.dumps(results, indent=1) + "\n")
    if options.plot and not results.keys() & {"startup", "store"}:
        raise LayoutError(
            f"{options.load[0]} has no start-up results to plot, nor the store's; leave out --plot"
        )
    if options.plot:
        formats.plot(results, options.plot, options.suite)
    return Output(formats.render(results), results, formats.ours_ran(results))


def _check_outputs(options: argparse.Namespace) -> None:
    """Before measuring, which takes minutes."""
    check_outputs(options.output, options.plot)
    if options.plot and options.suite not in ("startup", "store"):
        raise LayoutError(f"--suite {options.suite} has no plot; leave out --plot")


def _contenders(options: argparse.Namespace) -> list[str]:
    from rankgroups._tools.bench.contenders import CONTENDERS

    fit = [n for n, own in CONTENDERS.items() if options.device == "cuda" or not own.needs_nccl]
    names = list(dict.fromkeys(options.contenders.split(",") if options.contenders else fit))
    for name in names:
        if values.choice(name, "contender", tuple(CONTENDERS)) not in fit:
            raise LayoutError(f"the contender {name} needs NCCL; add --device cuda")
    return names


def _measure_store(options: argparse.Namespace) -> dict[str, Any]:
    from rankgroups._tools.bench import store

    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        raise LayoutError("--suite store runs on one machine; start it without torchrun")
    if options.store_latency:
        raise LayoutError("--suite store measures CPU time; leave out --store-latency")
    known = (*store.SETUPS, store.WITHHELD)
    names = list(dict.fromkeys(options.contenders.split(",") if options.contenders else known))
    for name in names:
        values.choice(name, "contender", known)
    meshes = map(parse_mesh, options.mesh or _DEFAULT_MESHES["store"])
    cases = [store.Case(mesh, options.groups, options.ranks_per_store) for mesh in meshes]
    for case in cases:
        case.find_capacity()
    with _progress(len(cases) * len(names) * options.rounds) as done:
        measured = [store.measure(c, names, options.rounds, options.timeout, done) for c in cases]
    return formats.document({"rounds": options.rounds}) | {"store": measured}


@contextlib.contextmanager
def _progress(steps: int, shown: bool = True) -> Iterator[Step]:
    """A bar on a terminal, and a line for each step in a log."""
    with progress("bench", steps, shown) as bar:
        is_log = shown and not sys.stderr.isatty()
        yield functools.partial(print, file=sys.stderr, flush=True) if is_log else bar


def _measure(options: argparse.Namespace) -> dict[str, Any] | None:
    """``None`` on the ranks of a cluster that do not report."""
    if options.suite == "store":
        return _measure_store(options)
    from rankgroups._tools import launch
    from rankgroups._tools.bench import collectives, planning, runners, startup

    names = _contenders(options)
    on_cluster = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    defaults = (
        [f"dp={os.environ.get('WORLD_SIZE')}"] if on_cluster else _DEFAULT_MESHES[options.suite]
    )
    meshes = [parse_mesh(text) for text in options.mesh or defaults]
    settings = {key: getattr(options, key) for key in ("rounds", "device", "store_latency")}
    results = formats.document({**settings, "cluster": on_cluster})
    if options.suite == "plan":
        return results | {
            "plan": [planning.measure(m, options.rounds, options.timeout) for m in meshes]
        }

    if on_cluster and options.store_latency:
        raise LayoutError("--store-latency is for local ranks; leave it out under torchrun")
    for mesh in meshes:
        if on_cluster:
            core_of(Layout(mesh)).check(int(os.environ["WORLD_SIZE"]))
        else:
            launch.require_memory(Layout(mesh).smallest_world)
    startup.import_everything()
    place: runners.Runner = runners.LocalRunner(options.timeout, (options.store_latency or 0) / 1e3)
    if on_cluster:
        place = runners.ClusterRunner(options.timeout)

    if options.suite == "collectives":
        size = Layout(meshes[0]).smallest_world
        with _progress(1, place.reports) as begin:
            begin(f"timing all-reduces on {size} ranks")
            measured = collectives.measure(place, size, options.rounds, collectives.SIZES)
        results["collectives"] = measured
    else:
        counts = not options.no_count
        with _progress(len(meshes) * len(names) * (options.rounds + counts), place.reports) as done:
            results["startup"] = [
                startup.measure(place, mesh, names, options.rounds, options.device, counts, done)
                for mesh in meshes
            ]
    return results if place.reports else None
