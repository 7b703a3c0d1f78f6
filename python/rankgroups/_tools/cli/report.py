"""Summarise a RANKGROUPS_REPORT_DIR, and advise on which communicators the job can do without."""

import argparse
import statistics
import time
from dataclasses import asdict
from typing import Any

from rankgroups._layout.values import printable
from rankgroups._tools import advice, attempts, timeline, usage_files
from rankgroups._tools.attempts import Attempt
from rankgroups._tools.cli import advice_text
from rankgroups._tools.cli.common import Output, check_outputs
from rankgroups._tools.tables import counted, host_lines

_SHOWN = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("--plot", metavar="FILE", help="draw the last start-up (.png, .svg, .pdf)")
    parser.add_argument("--trace", metavar="FILE", help="write every attempt as a Perfetto trace")


def run(options: argparse.Namespace) -> Output:
    check_outputs(options.trace, options.plot)
    found, damaged = attempts.load(options.folder)
    helpers = {(v.host, v.pid) for each in found if each.is_of_helpers for v in each.arrivals}
    usage, unread = usage_files.load(options.folder, helpers)
    advised, damaged = advice.advise(usage) if usage else None, damaged + unread
    last = attempts.last_start(found)
    if options.plot:
        timeline.plot(last, options.plot)
    if options.trace:
        timeline.trace(found, options.trace)

    good = [each for each in found if each.verdict.outcome == "ok"]
    notable = [
        each
        for each in found
        if each.verdict.outcome != "ok"
        or not (each.verdict.world or each.is_of_helpers or _is_plain_resume(each))
    ]
    # The first is usually the job's start.
    shown = [*notable[:1], *notable[1:][1 - _SHOWN :]]
    sections = list(map(_text, shown))
    if len(notable) > _SHOWN:
        sections.insert(1, f"{len(notable) - _SHOWN} more attempts; --json lists all")
    if count := sum(not each.verdict.world and _is_plain_resume(each) for each in good):
        sections.append(f"{counted(count, 'resume')} of the default group succeeded.")
    if later := [each for each in good if each.verdict.world and not each.is_of_helpers]:
        slowest = max(later, key=lambda each: each.seconds)
        sections.append(
            f"{counted(len(later), 'later call')} succeeded. The slowest:\n" + _text(slowest)
        )
    if count := sum(each.is_of_helpers and not each.verdict.world for each in good):
        sections.append(
            "Helper processes that the ranks started, as for a checkpoint, made "
            f"{counted(count, 'world')} of their own."
        )
    if advised:
        sections += advice_text.sections(advised)
    if damaged:
        sections.append(
            f"{counted(len(damaged), 'line')} could not be read: {damaged[0]} is cut "
            "short or holds an impossible value."
        )
    missing = sorted({rank for each in last for rank in each.missing_ranks})
    data = {
        "missing_ranks": missing,
        "attempts": list(map(_plain, found)),
        "advice": advised and asdict(advised),
        "damaged_lines": len(damaged),
    }
    return Output("\n\n".join(sections), data)


def _is_plain_resume(attempt: Attempt) -> bool:
    return all(arrival.subject == "resume" for arrival in attempt.arrivals)


def _plain(attempt: Attempt) -> dict[str, Any]:
    verdict = attempt.verdict
    return {
        **{name: getattr(verdict, name) for name in ("subject", "size", "outcome", "error")},
        **{n: getattr(attempt, n) for n in ("began", "seconds", "missing_ranks", "missing_hosts")},
        "replaced_hosts": attempt.replaced_hosts,
        "is_of_helpers": attempt.is_of_helpers,
        "ranks": [
            {
                name: getattr(arrival, name)
                for name in ("rank", "host", "arrived", "outcome", "phases")
            }
            for arrival in attempt.arrivals
        ],
    }


def _text(attempt: Attempt) -> str:
    verdict, (*others, last) = attempt.verdict, attempt.arrivals
    began = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(attempt.began))
    subject = f"{verdict.subject} in helpers" if attempt.is_of_helpers else verdict.subject
    head = f"{began} {subject}: {verdict.outcome}"
    if verdict.seconds is not None:
        head += f" after {attempt.seconds:.1f} s"
    lines = [f"{len(attempt.arrivals)} of {verdict.size} ranks came"]
    if verdict.outcome == "ok" and len(attempt.arrivals) < verdict.size:
        lines = [
            f"the folder has the files of only {len(attempt.arrivals)} of {verdict.size} ranks"
        ]
    if others:
        behind = last.arrived - statistics.median_high(arrival.arrived for arrival in others)
        lines[0] += f"; the last was rank {last.rank} on {last.host}, by {behind:.1f} s"
    lines += host_lines("replaced", attempt.replaced_hosts)
    lines += [*host_lines("missing", attempt.missing_hosts), *(attempt.error or "").splitlines()]
    return "\n  ".join(map(printable, [head, *lines]))
