"""A start-up against time, a rank to a row: as a picture, and as a trace for Perfetto."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rankgroups._layout.values import printable
from rankgroups._tools.attempts import Attempt, Visit

_COLOURS = {
    "preparing": "#9ecae1",
    "check-in": "#fdae6b",
    "connect": "#31a354",
    "commit": "#756bb1",
    "waited in vain": "#de2d26",
    "missing": "#252525",
}
_LABELLED_ROWS = 32


def _spans(attempt: Attempt, visit: Visit) -> Iterator[tuple[str, float, float]]:
    """Each phase with its start and its length."""
    start = visit.arrived
    for phase, seconds in visit.phases.items():
        yield phase, start, seconds
        start += seconds
    if visit.outcome != "ok":
        end = (
            attempt.began + attempt.seconds
            if visit.seconds is None
            else visit.arrived + visit.seconds
        )
        yield "waited in vain", start, max(end - start, 0)


def _absences(attempt: Attempt) -> Iterator[tuple[int, str]]:
    present = {visit.rank for visit in attempt.visits}
    for host, ranks in attempt.missing_hosts.items():
        yield from ((rank, host or "host unknown") for rank in ranks if rank not in present)


def trace(attempts: list[Attempt], path: str) -> None:
    """In the JSON trace format, with a process for each host and a thread for each rank."""
    origin, hosts, rows = attempts[0].began, dict[str, int](), set()
    events: list[dict[str, Any]] = []

    def add(name: str, host: str, rank: int, start: float, seconds: float) -> None:
        row = {"pid": hosts.setdefault(host, len(hosts) + 1), "tid": rank + 1}
        rows.add((row["pid"], rank))
        times = {"ts": int((start - origin) * 1e6), "dur": int(seconds * 1e6)}
        events.append({"ph": "X", "name": name, **row, **times})

    for attempt in attempts:
        for visit in attempt.visits:
            spans = list(_spans(attempt, visit))
            whole = sum(seconds for *_, seconds in spans) + 2e-6
            for span in [(visit.subject, visit.arrived, whole), *spans]:
                add(span[0], visit.host, visit.rank, *span[1:])
        for rank, host in _absences(attempt):
            add(
                f"missing from {attempt.verdict.subject}",
                host,
                rank,
                attempt.began,
                attempt.seconds,
            )
    for host, pid in hosts.items():
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": host}})
    for pid, rank in sorted(rows):
        name = {"name": f"rank {rank}"}
        events.append({"ph": "M", "name": "thread_name", "pid": pid, "tid": rank + 1, "args": name})
    Path(path).write_text(json.dumps({"traceEvents": events}))


def plot(attempts: list[Attempt], path: str) -> None:
    from matplotlib.collections import PolyCollection
    from matplotlib.figure import Figure

    origin, hosts, boxes = attempts[0].began, {}, defaultdict(list)

    def add(kind: str, rank: int, start: float, seconds: float) -> None:
        left, right, low, high = start - origin, start - origin + seconds, rank - 0.4, rank + 0.4
        boxes[kind].append([(left, low), (right, low), (right, high), (left, high)])

    for attempt in attempts:
        for visit in attempt.visits:
            hosts[visit.rank] = visit.host
            for phase, start, seconds in _spans(attempt, visit):
                phase = "commit" if phase == "register" else phase
                add(phase if phase in _COLOURS else "preparing", visit.rank, start, seconds)
        for rank, host in _absences(attempt):
            hosts.setdefault(rank, host)
            add("missing", rank, attempt.began, attempt.seconds)
    figure = Figure(figsize=(9, min(2.5 + 0.2 * len(hosts), 8)), layout="constrained")
    axes = figure.subplots()
    for kind in filter(boxes.__contains__, _COLOURS):
        # The edge keeps a rank visible among thousands.
        axes.add_collection(PolyCollection(boxes[kind], color=_COLOURS[kind], lw=0.5, label=kind))
    shown = sorted(hosts)[:: len(hosts) // _LABELLED_ROWS + 1]
    labels = [f"{rank} on {printable(hosts[rank])[:40]}" for rank in shown]
    axes.set_yticks(shown, labels, parse_math=False)
    axes.autoscale_view()
    axes.invert_yaxis()
    axes.set(xlabel="seconds, by each host's clock", ylabel="rank")
    axes.set_title(printable(attempts[0].verdict.subject)[:80], parse_math=False)
    figure.legend(loc="outside lower center", ncols=len(_COLOURS))
    figure.savefig(path, dpi=110)
