"""The benchmark's results: as JSON, as tables and as a plot."""

import json
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rankgroups._tools.bench import store_results
from rankgroups._tools.tables import table
from rankgroups.errors import LayoutError

FORMAT = "rankgroups-bench"
VERSION = 1
#: How the names of our own contenders begin.
OURS = ("native", "routed")


def document(settings: dict[str, Any]) -> dict[str, Any]:
    import torch

    model = re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.M)
    machine = {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    return {"format": FORMAT, "version": VERSION, "machine": machine, "settings": settings}


def load(paths: Sequence[str]) -> dict[str, Any]:
    """The first file's machine and settings, with the measurements of all."""
    merged, *others = map(_load, paths)
    for path, other in zip(paths[1:], others, strict=True):
        if other["machine"] != merged["machine"]:
            raise LayoutError(f"{path} is from another machine than {paths[0]}; load it by itself")
        for suite in other.keys() & {"startup", "collectives", "plan", "store"}:
            merged.setdefault(suite, []).extend(other[suite])
    return merged


def _load(path: str) -> dict[str, Any]:
    try:
        results: dict[str, Any] = json.loads(Path(path).read_bytes())
        known = (results["format"], results["version"]) == (FORMAT, VERSION)
        if known:
            render(results)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise LayoutError(
            f"{path} holds no results ({error!r}); write some with --output"
        ) from None
    if not known:
        raise LayoutError(
            f"{path} is {results['format']} version {results['version']}; this release reads "
            f"{FORMAT} version {VERSION}, so upgrade rankgroups"
        )
    return results


def render(results: dict[str, Any]) -> str:
    machine = results["machine"]
    sections = [f"torch {machine['torch']}, {machine['cores']} cores of {machine['cpu']}"]
    sections += map(_startup, results.get("startup", ()))
    sections += map(store_results.render, results.get("store", ()))
    if "collectives" in results:
        sections.append(_collectives(results["collectives"]))
    for plan in results.get("plan", ()):
        sections.append(
            f"One rank's plan of {plan['world_size']:,} ranks: {plan['seconds'] * 1e3:.2f} ms and "
            f"{plan['memory_bytes'] / 1e6:.1f} MB; torch's new_group loop takes "
            f"{plan['torch_seconds'] * 1e3:.0f} ms ({plan['ratio']:.0f}x)"
        )
    return "\n\n".join(sections)


def _range(values: dict[str, float], scale: float, digits: int) -> str:
    median, low, high = (f"{values[key] * scale:.{digits}f}" for key in ("median", "min", "max"))
    return f"{median} ({low}-{high})"


def _startup(result: dict[str, Any]) -> str:
    header = ("contender", "ms (range)", "x ours", "floor ms", "teardown ms")
    counts = ("threads", "fds", "MB", "MB unshared", "round trips")
    rows, notes = [], []
    for name, own in result["contenders"].items():
        if own["status"] != "ok":
            rows.append((name, own["status"], *["-"] * 8))
            notes.append(f"{name}: {own['error'].strip().splitlines()[-1]}")
            continue
        per_rank = own["per_rank"]
        rows.append(
            (
                name,
                _range(own["seconds"], 1e3, 0),
                _range(own["ratio"], 1, 1) if own["ratio"] else "-",
                *(f"{own[key]['median'] * 1e3:.0f}" for key in ("floor", "teardown")),
                *(f"{per_rank[key]:.0f}" for key in ("threads", "descriptors")),
                *(f"{per_rank[key] / 1e6:.2f}" for key in ("memory_bytes", "unshared_bytes")),
                per_rank["store_round_trips"] or "-",
            )
        )
        phases = (f"{phase} {seconds * 1e3:.1f}" for phase, seconds in own["phases"].items())
        notes.append(f"{name}, median rank's ms: {', '.join(phases)}")
        for peer, ratio in own.get("speed_up", {}).items():
            notes.append(f"{peer} takes {_range(ratio, 1, 2)} times as long as {name}")
    axes = ",".join(f"{axis}={size}" for axis, size in result["mesh"].items())
    return "\n".join(
        [f"{axes}: {result['world_size']} ranks", table(header + counts, rows), *notes]
    )


def _collectives(results: list[dict[str, Any]]) -> str:
    rows = [
        (
            f"{case['bytes']:,}",
            case["groups"],
            f"{case['stock_seconds'] * 1e3:.2f}",
            *(f"{ratio['median']:.2f}" for ratio in case["ratio"].values()),
        )
        for case in results
    ]
    header = ("bytes", "groups at once", "stock ms", *results[0]["ratio"])
    return f"All-reduce time over that of stock groups\n{table(header, rows)}"


def ours_ran(results: dict[str, Any]) -> bool:
    tables = [mesh["contenders"] for mesh in results.get("startup", ())]
    tables += [case["setups"] for case in results.get("store", ())]
    ours = [own for each in tables for name, own in each.items() if name.startswith(OURS)]
    ours += filter(None, (case["withheld"] for case in results.get("store", ())))
    return all(own["status"] == "ok" for own in ours)


def plot(results: dict[str, Any], path: str, suite: str) -> None:
    """Draws that suite if the results hold it, and else the other one that has a plot."""
    if "store" in results and (suite == "store" or "startup" not in results):
        store_results.plot(results, path, OURS)
    else:
        _plot_startup(results, path)


def _plot_startup(results: dict[str, Any], path: str) -> None:
    from matplotlib.figure import Figure

    meshes = sorted(results["startup"], key=lambda result: result["world_size"])
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(name for mesh in meshes for name in mesh["contenders"]):
        runs = [(mesh["world_size"], mesh["contenders"].get(name, {})) for mesh in meshes]
        points = [(size, own["seconds"]) for size, own in runs if own.get("status") == "ok"]
        middle = [time["median"] for _, time in points]
        below = [time["median"] - time["min"] for _, time in points]
        above = [time["max"] - time["median"] for _, time in points]
        shown = name + "".join(
            f" ({own['status']} at {size})" for size, own in runs if "error" in own
        )
        style = "o--" if "mixed" in name or "mesh" in name else "o-"
        width = 2.5 if name.startswith(OURS) else 1.2
        axes.errorbar(
            [n for n, _ in points], middle, [below, above], fmt=style, lw=width, label=shown
        )
    sizes = sorted({mesh["world_size"] for mesh in meshes})
    axes.set(
        xscale="log", yscale="log", xlabel="ranks", ylabel="seconds until every group is usable"
    )
    axes.set_xticks(sizes, map(str, sizes))
    axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    machine = results["machine"]
    axes.set_title(f"Start-up, torch {machine['torch']}, {machine['cores']} cores per host")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)
