"""A start-up against time, a rank to a row: as a picture, and as a trace for Perfetto."""

import itertools
import json
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rankgroups import _core
from rankgroups._layout.values import printable
from rankgroups._tools.arrivals import Arrival
from rankgroups._tools.attempts import Attempt

_RED = "#d7191c"
# Only the ranks at fault have a strong colour.
_COLOURS = {
    "preparing": "#c6dbef",
    "check-in": "#9ecae1",
    "connect": "#a1d99b",
    "commit": "#bcbddc",
    "waited in vain": "#d9d9d9",
    "late": "#fd8d3c",
    "missing": _RED,
}
_LABELLED_ROWS = 32
_NAMED_CULPRITS = 4
_LATE_SECONDS = 1.0


def _spans(attempt: Attempt, arrival: Arrival) -> Iterator[tuple[str, float, float]]:
    """Each phase with its start and its length."""
    start = arrival.arrived
    for phase, seconds in arrival.phases.items():
        yield phase, start, seconds
        start += seconds
    if arrival.outcome != "ok":
        end = (
            attempt.began + attempt.seconds
            if arrival.seconds is None
            else arrival.arrived + arrival.seconds
        )
        yield "waited in vain", start, max(end - start, 0)


def _culprits(attempt: Attempt) -> Iterator[tuple[int, int, str]]:
    """The first and last of each run of ranks at fault, and its host."""
    for host, ranks in attempt.missing_hosts.items():
        for _, numbered in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]):
            run = [rank for _, rank in numbered]
            yield run[0], run[-1], host or "host unknown"


def _latecomers(attempt: Attempt) -> Iterator[tuple[Arrival, float]]:
    """Those that kept half of the others waiting for most of the call, and since when."""
    usual = statistics.median_low(arrival.arrived for arrival in attempt.arrivals)
    limit = usual + max(_LATE_SECONDS, (attempt.began + attempt.seconds - usual) / 2)
    return ((arrival, usual) for arrival in attempt.arrivals if arrival.arrived > limit)


def trace(attempts: list[Attempt], path: str) -> None:
    """In the JSON trace format, with a process for each host and a thread for each rank."""
    origin, hosts, rows = attempts[0].began, dict[str, int](), set()
    events: list[dict[str, Any]] = []
    at_fault = set()

    def add(name: str, host: str, rank: int, start: float, seconds: float) -> None:
        row = {"pid": hosts.setdefault(host, len(hosts) + 1), "tid": rank + 1}
        rows.add((row["pid"], rank))
        times = {"ts": int((start - origin) * 1e6), "dur": int(seconds * 1e6)}
        events.append({"ph": "X", "name": name, **row, **times})

    for attempt in attempts:
        for arrival in attempt.arrivals:
            spans = list(_spans(attempt, arrival))
            whole = sum(seconds for *_, seconds in spans) + 2e-6
            for span in [(arrival.subject, arrival.arrived, whole), *spans]:
                add(span[0], arrival.host, arrival.rank, *span[1:])
        for first, last, host in _culprits(attempt):
            who = _core.rank_phrase(range(first, last + 1))
            name = f"MISSING: {who}, from {attempt.verdict.subject}"
            add(name, host, first, attempt.began, attempt.seconds)
            at_fault.add(host)
    for host, pid in hosts.items():
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": host}})
        order = {"sort_index": -1 if host in at_fault else pid}
        events.append({"ph": "M", "name": "process_sort_index", "pid": pid, "args": order})
    for pid, rank in sorted(rows):
        args = {"name": f"rank {rank}"}
        events.append({"ph": "M", "name": "thread_name", "pid": pid, "tid": rank + 1, "args": args})
    Path(path).write_text(json.dumps({"traceEvents": events}))


def plot(attempts: list[Attempt], path: str) -> None:
    from matplotlib.collections import PolyCollection
    from matplotlib.figure import Figure

    origin, boxes = attempts[0].began, defaultdict(list)
    hosts: dict[int, str] = {}
    #: By the first rank of a run, its name and what is wrong with it.
    at_fault: dict[int, tuple[str, str]] = {}

    def add(kind: str, first: int, last: int, start: float, seconds: float) -> None:
        left, right, low, high = start - origin, start - origin + seconds, first - 0.4, last + 0.4
        boxes[kind].append([(left, low), (right, low), (right, high), (left, high)])

    for attempt in attempts:
        for arrival in attempt.arrivals:
            hosts[arrival.rank] = arrival.host
            for phase, start, seconds in _spans(attempt, arrival):
                phase = "commit" if phase == "register" else phase
                kind = phase if phase in _COLOURS else "preparing"
                add(kind, arrival.rank, arrival.rank, start, seconds)
        for arrival, since in _latecomers(attempt):
            add("late", arrival.rank, arrival.rank, since, arrival.arrived - since)
            at_fault.setdefault(arrival.rank, (f"rank {arrival.rank} on {arrival.host}", "late"))
        for first, last, host in _culprits(attempt):
            add("missing", first, last, attempt.began, max(attempt.seconds, _LATE_SECONDS))
            at_fault[first] = f"{_core.rank_phrase(range(first, last + 1))} on {host}", "missing"

    rows = sorted(hosts.keys() | at_fault.keys())
    figure = Figure(figsize=(9, min(2.8 + 0.2 * len(rows), 8)), layout="constrained")
    axes = figure.subplots()
    for kind in filter(boxes.__contains__, _COLOURS):
        # The edge keeps a rank visible among thousands.
        width = 2.5 if kind in ("late", "missing") else 0.5
        axes.add_collection(PolyCollection(boxes[kind], color=_COLOURS[kind], lw=width, label=kind))
    worst = sorted(at_fault, key=lambda rank: (at_fault[rank][1] == "late", rank))
    shown = _labelled([*worst, *rows], (rows[-1] - rows[0]) / _LABELLED_ROWS)
    names = {rank: f"rank {rank} on {host}" for rank, host in hosts.items()}
    names |= {rank: name for rank, (name, _) in at_fault.items()}
    axes.set_yticks(shown, [printable(names[rank])[:50] for rank in shown], parse_math=False)
    for rank, label in zip(shown, axes.get_yticklabels(), strict=True):
        if rank in at_fault:
            label.set(color=_RED, fontweight="bold")
    axes.autoscale_view()
    axes.invert_yaxis()
    axes.set_xlabel("seconds, by each host's clock")
    figure.suptitle(printable(attempts[0].verdict.subject)[:80], parse_math=False)
    blamed = [f"{at_fault[rank][1]}: {at_fault[rank][0][:60]}" for rank in worst[:_NAMED_CULPRITS]]
    blamed += ["and more"] * (len(worst) > _NAMED_CULPRITS)
    blamed += [
        f"no rank came from {', '.join(silent[:_NAMED_CULPRITS])[:80]}"
        for attempt in attempts
        if (silent := [host for host, ranks in attempt.missing_hosts.items() if not ranks])
    ]
    heading = "\n".join(map(printable, blamed))
    axes.set_title(heading, color=_RED, fontweight="bold", loc="left", parse_math=False)
    figure.legend(loc="outside lower center", ncols=len(_COLOURS))
    figure.savefig(path, dpi=110)


def _labelled(ranks: list[int], gap: float) -> list[int]:
    """As many as fit, the first ones first."""
    shown: list[int] = []
    for rank in ranks:
        if all(abs(rank - other) > gap for other in shown):
            shown.append(rank)
    return sorted(shown)
