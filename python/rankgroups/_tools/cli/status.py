"""Look at a running start-up from outside: who has arrived, and who is awaited."""

import argparse
import contextlib
import json
import os
import sys
import time
from dataclasses import asdict

from rankgroups._layout.values import printable
from rankgroups._tools.cli.common import Output, positive
from rankgroups._tools.status.folder import Folder
from rankgroups._tools.status.view import SeenCall, Source, View, ranks_in
from rankgroups._tools.tables import host_lines
from rankgroups.errors import Error, LayoutError

_SHOWN_CALLS = 8
_OVER = (
    "Start-up is over: no rank has waited for a group for more than a few seconds.\n"
    "If the job stays stuck and this does not change, it is in a collective or in its own code.\n"
    "For that, use torch's flight recorder: run with TORCH_FR_BUFFER_SIZE=2000 and "
    "TORCH_NCCL_DUMP_ON_TIMEOUT=1, and read the dumps with torchfrtrace."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "address",
        help="the job's store (tcp://host:port or file:///path), torchrun's --rdzv-endpoint, or "
        "the job's RANKGROUPS_REPORT_DIR",
    )
    parser.add_argument("--group", metavar="NAME", help="a connect_group, in place of the job")
    parser.add_argument("--rdzv-id", metavar="ID", help="torchrun's, if it cannot be found out")
    parser.add_argument(
        "--watch",
        type=positive,
        nargs="?",
        const=2.0,
        metavar="SECONDS",
        help="look again and again",
    )
    parser.add_argument("--timeout", type=positive, default=10, help="seconds (default: 10)")


def run(options: argparse.Namespace) -> Output:
    source = _awaited_source(options) if options.watch else _source(options)
    while options.watch:
        output = _output(source.look())
        if options.json:
            print(json.dumps(output.data), flush=True)
        else:
            print("\x1b[H\x1b[J" * sys.stdout.isatty() + output.text, end="\n\n", flush=True)
        time.sleep(options.watch)
    return _output(source.look())


def _awaited_source(options: argparse.Namespace) -> Source:
    """A job that has just been submitted has no store and no folder yet."""
    told = ""
    while True:
        try:
            (source := _source(options)).look()
        except Error as error:
            if told != (told := f"rankgroups status: waiting, because {error}"):
                print(told, file=sys.stderr, flush=True)
            time.sleep(options.watch)
        else:
            return source


def _source(options: argparse.Namespace) -> Source:
    address: str = options.address
    if os.path.isdir(address):
        if options.group is not None:
            raise LayoutError("--group needs the group's store; a folder shows every call anyway")
        return Folder(address)

    from rankgroups._calls.store import endpoint
    from rankgroups._tools.status.stores import FileSource, TcpSource

    if os.path.isfile(address):
        return FileSource(address, options.timeout, options.group)
    place = None
    with contextlib.suppress(LayoutError):
        url = address if "://" in address else f"tcp://{address}"
        place = endpoint.parse(url, folder_may_come=True)
    if isinstance(place, endpoint.FileEndpoint):
        return FileSource(place.path, options.timeout, options.group)
    if isinstance(place, endpoint.TcpEndpoint):
        return TcpSource(place, options.timeout, options.group, options.rdzv_id)
    raise LayoutError(
        f"{address!r} is no store and no folder; pass tcp://host:port, file:///path or the job's "
        "RANKGROUPS_REPORT_DIR"
    )


def _output(view: View) -> Output:
    causes, calls = view.causes(), view.calls
    sections = list(map(_text, calls[:_SHOWN_CALLS])) or [_nothing(view)]
    if len(calls) > _SHOWN_CALLS:
        sections.append(f"... and {len(calls) - _SHOWN_CALLS} more calls; --json lists all")
    if sum(call.is_stuck for call in calls) > 1:
        ending = host_lines("awaited, and in no call", causes)
        sections.append("\n".join(ending) or "These calls wait for each other: a cycle.")
    if view.is_over:
        sections.append(_OVER)
    sections += filter(None, [view.note])
    data = {
        "store": view.where,
        "is_over": view.is_over,
        "missing_ranks": ranks_in(causes),
        "missing_hosts": causes,
        "waiting_agents": view.waiting_agents,
        "calls": list(map(asdict, calls)),
    }
    return Output("\n\n".join(sections), data)


def _nothing(view: View) -> str:
    if agents := view.waiting_agents:
        return (
            "torchrun has started no rank yet, because it waits for more hosts. "
            f"So far it has: {', '.join(agents)}"
        )
    return (
        f"The store at {printable(view.where)} shows no call of rankgroups. One is listed once its "
        "lowest rank has come, or another has waited for a few seconds."
    )


def _text(call: SeenCall) -> str:
    now = time.time()
    head = f"{printable(call.subject)}: {call.state}, begun {now - call.started:.0f} s ago"
    if call.is_stuck:
        left = call.deadline - now
        head += f", {left:.0f} s to its deadline" if left > 0 else ", past its deadline"
    lines = [
        *host_lines("awaited", call.awaited),
        *host_lines(f"arrived, {len(ranks_in(call.arrived))} of {call.size}", call.arrived),
        *map(printable, (call.error or "").splitlines()),
    ]
    return "\n  ".join([head, *lines])
