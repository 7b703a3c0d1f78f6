"""Check hosts, devices and every way to build groups against stock torch, and time start-up."""

import argparse
import os
from pathlib import Path

from rankgroups._layout import values
from rankgroups._tools.cli import doctor
from rankgroups._tools.cli.common import Output, count, positive
from rankgroups.errors import LayoutError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("auto", "cpu", "cuda", "xpu"), default="auto")
    place = parser.add_mutually_exclusive_group()
    place.add_argument(
        "--ranks",
        type=count,
        help="start this many local ranks (default without a launcher: one per GPU, at least 4)",
    )
    place.add_argument(
        "--init-method",
        metavar="tcp://HOST:PORT",
        help="where a launcher's ranks meet (default: MASTER_ADDR and MASTER_PORT)",
    )
    parser.add_argument("--collectives", help="those to compare, as in all_reduce,broadcast")
    parser.add_argument("--rounds", type=count, default=3, help="timed trials each (default: 3)")
    parser.add_argument(
        "--timeout", type=positive, default=60, help="seconds a check (default: 60)"
    )
    parser.add_argument(
        "--output",
        metavar="FILE",
        default="rankgroups-selftest.json",
        help="where rank 0 writes the results (default: %(default)s)",
    )


def run(options: argparse.Namespace) -> Output:
    from rankgroups._tools.selftest import jobs, suite
    from rankgroups._tools.selftest.collectives import COLLECTIVES
    from rankgroups._tools.selftest.results import Results, Settings

    names = COLLECTIVES if options.collectives is None else options.collectives.split(",")
    settings = Settings(
        [values.choice(name, "collective", tuple(COLLECTIVES)) for name in dict.fromkeys(names)],
        options.rounds,
        min(options.timeout, 1e6),
    )
    job = jobs.choose(options.device, options.ranks, options.init_method, settings.timeout)
    results = Results(settings, _writable(options.output) if job.reports else None)
    with job.opened():
        suite.run(job, results, lambda: doctor.run(options).data["findings"])
    # A launcher ends every rank when one fails, so only the one that reports does.
    return Output(results.text(), results.data(), results.ok) if job.reports else Output("", {})


def _writable(name: str) -> Path:
    path = Path(name)
    exists, folder = os.path.exists(path), path.absolute().parent
    if os.path.isdir(path) or not (
        os.path.isdir(folder) and os.access(path if exists else folder, os.W_OK)
    ):
        raise LayoutError(f"cannot write {name!r}; give --output a file in a writable folder")
    return path
