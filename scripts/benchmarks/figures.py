"""The tables and single figures that the manual quotes, each from results in docs/results."""

import functools
import json
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).resolve().parents[2] / "docs/results"

#: By name, what gives each figure's text. It takes the words after the name.
FIGURES: dict[str, Callable[..., str]] = {}

_FRAMEWORKS = {
    "megatron-core": "megatron-core, TP 2 and PP 2",
    "torchtitan": "torchtitan, HSDP and TP",
    "deepspeed": "DeepSpeed, a pipeline",
}
_SETUPS = {
    "stock": ("Stock torch", "None"),
    "stock, lazy_init on the world": ("Stock, a lazy world", "`lazy_init` in the world's options"),
    "stock, lazy_init on every group": ("Stock, all lazy", "`lazy_init` in every group's options"),
    "stock, no device_id": ("Stock, all lazy", "No `device_id`"),
    "routed": ("Routed", "None"),
    "shared": ("Routed, `RANKGROUPS_SHARE=1`", "None"),
    "advised lazy": ("Routed, lazy as advised", "None"),
    "advised lazy and shared": ("Routed, lazy and shared as advised", "None"),
}
CHAINS = {
    "split for each group": "Stock torch",
    "split for each kind": "DeviceMesh",
    "init for each group": "Routed, or stock with a lazy world",
    "init for each used group": "Routed as advised, or stock with all lazy",
}


def figure(function: Callable[..., str]) -> Callable[..., str]:
    FIGURES[function.__name__.replace("_", "-")] = function
    return function


@functools.cache
def load(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text())


def _table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n\n" + "\n".join(lines) + "\n\n"


def _range(values: Sequence[float], scale: float = 1, digits: int = 2) -> str:
    picks = statistics.median(values), min(values), max(values)
    return "{} ({}-{})".format(*(f"{value * scale:,.{digits}f}" for value in picks))


def _ratio(values: Sequence[float], others: Sequence[float]) -> float:
    return statistics.median(one / other for one, other in zip(values, others, strict=True))


def _meshes() -> dict[int, Any]:
    meshes = load("startup-small")["startup"] + load("startup-large")["startup"]
    return {mesh["world_size"]: mesh["contenders"] for mesh in meshes}


@figure
def machines() -> str:
    measures: dict[str, list[str]] = {}
    for path in sorted(RESULTS.glob("*.json")):
        text = "{cores} cores of {cpu}, Python {python}, torch {torch}"
        measures.setdefault(text.format(**load(path.stem)["machine"]), []).append(path.stem)
    usual = max(measures, key=lambda machine: len(measures[machine]))
    rows = [(", ".join(names), own) for own, names in measures.items() if own != usual]
    return _table(("Results", "Machine"), [*rows, ("All others" if rows else "All", usual)])


@figure
def versions() -> str:
    found = (f"{name} {load('communicators')[name]['version']}" for name in _FRAMEWORKS)
    return ", ".join(found)


@figure
def most(key: str, setup: str) -> str:
    """Of megatron-core's ranks."""
    own = load("communicators")["megatron-core"]["setups"][setup.replace("-", " ")]
    return str(max(own[key]))


@figure
def communicators(results: str, *details: str) -> str:
    def cell(own: dict[str, Any]) -> str:
        counts = f"{max(own['inits_and_splits'])}, {max(own['communicators'])}"
        is_timed = "timed" in details
        return f"{counts} ({statistics.median(own['seconds']):.1f} s)" if is_timed else counts

    setups = [load(results)[name]["setups"] for name in _FRAMEWORKS]
    left_out = ("shared", "advised lazy") if "short" in details else ()
    rows = [
        (*_SETUPS[name], *(cell(own[name]) for own in setups))
        for name in setups[0]
        if name not in left_out
    ]
    return _table(("", "Edit to the program", *_FRAMEWORKS.values()), rows)


@figure
def chains() -> str:
    found = load("chains")["chains"]
    sizes = ("8", "128", "2048", "16384")
    rows = [(title, *(f"{found[size][key]:,}" for size in sizes)) for key, title in CHAINS.items()]
    return _table(("Ranks", *(f"{int(size):,}" for size in sizes)), rows)


@figure
def chain(setup: str, size: str) -> str:
    return f"{load('chains')['chains'][size][setup.replace('-', ' ')]:,}"


@figure
def speed(contender: str, peer: str, size: str) -> str:
    own = _meshes()[int(size)]
    return f"{_ratio(own[peer]['rounds'], own[contender]['rounds']):.2f}"


@figure
def start_up_in_short() -> str:
    names = {"native": "`init_dist`", "routed": "Routed", "stock": "Stock torch", "tuned": "Tuned"}
    rows = [
        (size, *(f"{_meshes()[size][name]['seconds']['median'] * 1e3:,.0f} ms" for name in names))
        for size in (8, 64)
    ]
    return _table(("Ranks", *names.values()), rows)


@figure
def start_up() -> str:
    rows = []
    for size, contenders in _meshes().items():
        for name, own in contenders.items():
            kind, per_rank = "-mixed" if "-" in name else "", own["per_rank"]
            rows.append(
                (
                    f"{size} ({len(own['rounds'])})" if name == "native" else "",
                    f"`{name}`",
                    _range(own["rounds"], 1e3, 0),
                    *(speed(name, peer + kind, str(size)) for peer in ("stock", "tuned")),
                    *(f"{own[key]['median'] * 1e3:.0f}" for key in ("floor", "teardown")),
                    *(f"{per_rank[key]:.0f}" for key in ("threads", "descriptors")),
                    f"{per_rank['memory_bytes'] / 1e6:.2f}",
                    per_rank["store_round_trips"],
                )
            )
    times = "ms (range)", "Speed over stock", "Over tuned", "Floor ms", "Teardown ms"
    counts = "Threads", "Descriptors", "MB", "Round trips"
    return _table(("Ranks (rounds)", "Contender", *times, *counts), rows)


@figure
def calls() -> str:
    columns = {
        f"{size} ranks, {name}": own
        for size, by_name in load("calls")["start_up"].items()
        for name, own in by_name.items()
    }
    parts = {
        "install": "`install()`",
        "world": "`init_process_group`",
        "member": "`new_group` as a member",
        "non-member": "`new_group` as a non-member",
        "first use": "First use",
    }
    rows = [
        (title, *(f"{own[part] * 1e3:.1f}" if part in own else "" for own in columns.values()))
        for part, title in parts.items()
    ]
    return _table(("", *columns), rows)


@figure
def non_member() -> str:
    rows = [
        (
            size,
            *(f"{statistics.median(own) * 1e6:.1f}" for own in seconds.values()),
            f"{_ratio(seconds['stock'], seconds['routed']):.2f}",
        )
        for size, seconds in load("calls")["non_member"].items()
    ]
    return _table(("Ranks in the group", "Routed, µs", "Stock, µs", "Speed"), rows)


@figure
def importing(step: str) -> str:
    return f"{statistics.median(load('importing')['seconds'][step]) * 1e3:.0f} ms"


@figure
def suspension() -> str:
    seconds = load("suspension")["seconds"]
    names = {"init_dist": "`init_dist`", "routed": "Routed", "stock": "Stock", "tuned": "Tuned"}
    rows = [
        (
            title,
            _range(seconds[name]),
            *(f"{_ratio(seconds[peer], seconds[name]):.2f}" for peer in ("stock", "tuned")),
        )
        for name, title in names.items()
    ]
    return _table(("", "s (range)", "Speed over stock", "Over tuned"), rows)


@figure
def recovery() -> str:
    seconds = load("recovery")["seconds"]
    names = {
        "restartable": "`restartable`, with a warm spare",
        "torchrun": "A routed `torchrun --max-restarts`",
    }
    slowest = statistics.median(seconds["torchrun"])
    rows = [
        (title, _range(seconds[name]), f"{slowest / statistics.median(seconds[name]):.1f}")
        for name, title in names.items()
    ]
    return _table(("", "s (range)", "Speed"), rows)


@figure
def microseconds(results: str, name: str) -> str:
    return f"{load(results)['microseconds'][name]:,} µs"


@figure
def collectives() -> str:
    cases = load("collectives")["collectives"]
    rows = [
        (
            f"{case['bytes']:,}",
            case["groups"],
            f"{case['stock_seconds'] * 1e3:.2f}",
            *(f"{ratio['median']:.2f}" for ratio in case["ratio"].values()),
        )
        for case in cases
    ]
    variants = map(str.capitalize, cases[0]["ratio"])
    return _table(("Bytes", "Groups at once", "Stock ms", *variants), rows)


@figure
def plan(key: str) -> str:
    (own,) = load("plan")["plan"]
    return f"{own[key] / 1e6:.1f} MB" if key == "memory_bytes" else f"{own[key] * 1e3:.1f} ms"


@figure
def store() -> str:
    rows = [
        (
            f"{case['world_size']:,}" if name == "native" else "",
            f"`{name}`",
            own["servers"],
            f"{own['seconds']['median']:.2f}",
            f"{own['busiest']['requests']:,}",
            f"{own['busiest']['bytes'] / 1e6:.0f}",
            own["most_job_store_round_trips"],
            own["most_round_trips"],
        )
        for case in load("store")["store"]
        for name, own in case["setups"].items()
    ]
    trips = "Round trips to the job's store", "To all stores"
    return _table(("Ranks", "Set-up", "Stores", "CPU s", "Requests", "MB", *trips), rows)


@figure
def withheld() -> str:
    return ", ".join(
        f"{case['withheld']['seconds']['median']:.2f} s at {case['world_size']:,} ranks"
        for case in load("store")["store"]
    )
