"""What the commands share: arguments and results."""

import argparse
import importlib.util
import os
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankgroups import _bench, _core
from rankgroups._layout import values
from rankgroups._layout.layout import Layout, Mesh, core_of, sized, unsized_mesh
from rankgroups.errors import LayoutError

# The system counts a wait in milliseconds, in 32 bits.
_LARGEST = 1_000_000


@dataclass(frozen=True)
class Output:
    text: str
    data: dict[str, Any]
    ok: bool = True


def parse_mesh(text: str) -> Mesh:
    axes: dict[str, int] = {}
    for item in text.split(","):
        axis, _, size = (part.strip() for part in item.partition("="))
        if axis in axes or axis == "ranks" or not size.removeprefix("-").isdecimal():
            raise LayoutError(
                f"{item!r} in --mesh {text!r} is not a new axis and its size; write dp=2,tp=4"
            )
        axes[axis] = int(size)
    return Mesh(None, **axes)


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("file", nargs="?", help="a layout file or an M* deployment file")
    source.add_argument("--mesh", help="axes and sizes, as in dp=2,tp=4 or dp=-1,tp=4")
    parser.add_argument("--world-size", type=count, help="default: the smallest that fits")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--mixed", action="store_true", help="one group per tuple, without twins")
    parser.add_argument("--connect", choices=("auto", "eager", "on_demand"), default="auto")


def add_ranks_per_store(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ranks-per-store",
        type=_block_size,
        default=_core.RANKS_PER_STORE,
        metavar="N",
        help="ranks for each further store, or 0 for none (default: %(default)s)",
    )


def _block_size(text: str) -> int:
    if text.isdecimal() and int(text) <= _core.MAX_WORLD_SIZE:
        return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of ranks; pass one, or 0 for none")


def job_from(options: argparse.Namespace) -> tuple[Layout, int, _bench.Job]:
    """The layout, the world's size and every rank's communicators."""
    layout = _read(options) if options.mesh is None else Layout(parse_mesh(options.mesh))
    if options.world_size is None and (mesh := unsized_mesh(layout)):
        raise LayoutError(f"{mesh!r} has an axis of -1; pass --world-size to infer it from")
    size = values.integer(options.world_size or layout.smallest_world, "--world-size")
    layout = sized(layout, size)
    core_of(layout).check(size)
    if size > _bench.MAX_SIMULATED:
        raise LayoutError(
            f"a world of {size} ranks is too large to list; this command takes up to "
            f"{_bench.MAX_SIMULATED}, and rankgroups.plan gives one rank's groups in any world"
        )
    return (
        layout,
        size,
        _bench.Job(core_of(layout).to_bytes(), size, options.device == "cuda", options.mixed),
    )


def _read(options: argparse.Namespace) -> Layout:
    """Prints the file's warnings as the command's errors are printed."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        layout = Layout.from_file(options.file)
    for warning in caught:
        print(f"rankgroups {options.command}: warning: {warning.message}", file=sys.stderr)
    return layout


def check_outputs(data: str | None, plot: str | None) -> None:
    """Before the work, which may take minutes."""
    for path in map(Path, filter(None, (data, plot))):
        if path.is_dir() or not os.access(path.absolute().parent, os.W_OK):
            raise LayoutError(f"cannot write {path}; name a file in a writable folder")
    if plot and Path(plot).suffix not in (".png", ".svg", ".pdf"):
        raise LayoutError(f"cannot draw {plot}; end the name in .png, .svg or .pdf")
    if plot and importlib.util.find_spec("matplotlib") is None:
        raise LayoutError("--plot needs matplotlib; install rankgroups with its `plot` extra")


def positive(text: str) -> float:
    try:
        if 0 < (number := float(text)) <= _LARGEST:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of at most {_LARGEST:,}")


def count(text: str) -> int:
    if text.isdecimal() and int(text) > 0:
        return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
