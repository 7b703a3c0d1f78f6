"""Writes the figures and plots of the manual and the README from the stored results.

A page marks each figure as `<!-- figure NAME WORDS -->text<!-- end -->`. figures.py has the names.
"""

import argparse
import hashlib
import re
import sys
from collections.abc import Callable
from pathlib import Path

from figures import CHAINS, FIGURES, RESULTS, load

from rankgroups._tools.bench import results

ROOT = RESULTS.parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FIGURE = re.compile(r"(?<!`)(<!-- figure ([^>]*) -->).*?(<!-- end -->)", re.S)


def with_figures(text: str) -> str:
    def filled(found: re.Match[str]) -> str:
        name, *words = found[2].split()
        return found[1] + FIGURES[name](*words) + found[3]

    return FIGURE.sub(filled, text)


def plot_chains(sources: list[str], path: str) -> None:
    from matplotlib.figure import Figure

    found = load("chains")["chains"]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, sizes = figure.subplots(), list(map(int, found))
    for (key, title), style in zip(CHAINS.items(), ("s--", "x--", "o-", "o-"), strict=True):
        # The crosses would otherwise be hidden under a line with the same counts.
        size = 11 if style.startswith("x") else 4
        axes.plot(sizes, [own[key] for own in found.values()], style, label=title, ms=size)
    axes.set(xscale="log", yscale="log", xlabel="ranks", ylabel="set-ups, one after another")
    axes.set_xticks(sizes[::2] + sizes[-1:], [f"{size:,}" for size in sizes[::2] + sizes[-1:]])
    axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    axes.set_title("The longest chain of NCCL set-ups in megatron-core\n(counted, not measured)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def plot_bench(sources: list[str], path: str) -> None:
    results.plot(results.load(sources), path, Path(path).stem)


#: Each has the results whose names begin with its own.
PLOTS: dict[str, Callable[[list[str], str], None]] = {
    "chains": plot_chains,
    "startup": plot_bench,
    "store": plot_bench,
}


def sources_of(plot: str) -> list[str]:
    return sorted(map(str, RESULTS.glob(f"{plot}*.json")))


def checksum(plot: str) -> str:
    """A plot holds that of its results, since its own bytes vary with matplotlib."""
    contents = b"".join(Path(source).read_bytes() for source in sources_of(plot))
    return hashlib.sha256(contents).hexdigest()


def stale() -> list[Path]:
    pages = [page for page in PAGES if with_figures(page.read_text()) != page.read_text()]
    plots = {RESULTS / f"{name}.png": checksum(name).encode() for name in PLOTS}
    return pages + [
        path for path, own in plots.items() if not (path.exists() and own in path.read_bytes())
    ]


def draw(path: Path) -> None:
    from PIL import Image, PngImagePlugin

    PLOTS[path.stem](sources_of(path.stem), str(path))
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Results", checksum(path.stem))
    Image.open(path).copy().save(path, pnginfo=notes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only fail if any is out of date")
    options, paths = parser.parse_args(), stale()
    if options.check and paths:
        sys.exit(f"out of date: {', '.join(path.name for path in paths)}; run {parser.prog}")
    for path in paths:
        if path.suffix == ".png":
            draw(path)
        else:
            path.write_text(with_figures(path.read_text()))


if __name__ == "__main__":
    main()
