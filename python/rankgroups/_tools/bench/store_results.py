"""The store benchmark's results, as a table and as a plot."""

from typing import Any

from rankgroups._tools.tables import table

_HEADER = (
    "set-up",
    "stores",
    "busiest",
    "its CPU s (range)",
    "requests",
    "MB",
    "job's store CPU s",
    "round trips to it",
    "to all",
)
_PANELS = {
    "CPU seconds": lambda own: own["seconds"]["median"],
    "requests": lambda own: own["busiest"]["requests"],
    "bytes": lambda own: own["busiest"]["bytes"],
}


def _range(seconds: dict[str, float]) -> str:
    return "{median:.2f} ({min:.2f}-{max:.2f})".format(**seconds)


def render(result: dict[str, Any]) -> str:
    rows, notes = [], []
    for name, own in result["setups"].items():
        if own["status"] != "ok":
            rows.append((name, *["-"] * (len(_HEADER) - 1)))
            notes.append(f"{name} {own['status']}: {own['error']}")
            continue
        busiest = own["busiest"]
        rows.append(
            (
                name,
                own["servers"],
                "job's" if busiest["is_job_store"] else "further",
                _range(own["seconds"]),
                f"{busiest['requests']:,}",
                f"{busiest['bytes'] / 1e6:,.1f}",
                f"{own['job_store']['cpu_seconds']:.2f}",
                own["most_job_store_round_trips"],
                own["most_round_trips"],
            )
        )
    if (withheld := result["withheld"]) and withheld["status"] != "ok":
        notes.append(f"With a rank withheld, {withheld['status']}: {withheld['error']}")
    elif withheld:
        notes.append(
            f"With rank {withheld['rank']} withheld, every other rank has named it "
            f"{_range(withheld['seconds'])} s after a deadline of {withheld['deadline']:g} s. "
            f"The store's CPU time in between is {withheld['cpu_seconds_after_deadline']:.2f} s."
        )
    axes = ",".join(f"{axis}={size}" for axis, size in result["mesh"].items())
    title = (
        f"{axes}: {result['world_size']:,} simulated ranks with {result['groups']} groups each; "
        "round trips are the most of any rank"
    )
    return "\n".join([title, *[table(_HEADER, rows)] * bool(rows), *notes])


def plot(results: dict[str, Any], path: str, ours: tuple[str, ...]) -> None:
    from matplotlib.figure import Figure

    cases = sorted(results["store"], key=lambda case: case["world_size"])
    several = len({(case["groups"], case["ranks_per_store"]) for case in cases}) > 1
    lines: dict[str, dict[int, Any]] = {}
    for case in cases:
        detail = f" ({case['groups']} groups, {case['ranks_per_store']} per store)" * several
        for name, own in case["setups"].items():
            if own["status"] == "ok":
                lines.setdefault(name + detail, {})[case["world_size"]] = own

    figure = Figure(figsize=(11, 4), layout="constrained")
    sizes = sorted({case["world_size"] for case in cases})
    for axes, (title, value) in zip(figure.subplots(1, 3), _PANELS.items(), strict=True):
        for name, points in lines.items():
            style, width = ("o-", 2.2) if name.startswith(ours) else ("s--", 1.2)
            axes.plot(list(points), list(map(value, points.values())), style, lw=width, label=name)
        axes.set(xscale="log", yscale="log", xlabel="simulated ranks", ylabel=title)
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
        axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.suptitle(f"The busiest store server, torch {results['machine']['torch']}")
    figure.savefig(path, dpi=110)
