"""Look at a running start-up from outside: who has arrived, and who is awaited."""

import argparse
import contextlib
import json
import sys
import time
from typing import TYPE_CHECKING, Any

from rankgroups import _core
from rankgroups._layout import values
from rankgroups._tools.cli.common import Output, positive
from rankgroups._tools.tables import host_lines
from rankgroups.errors import Error, LayoutError

if TYPE_CHECKING:
    from rankgroups._runtime.store.status_client import StatusClient

_SHOWN_CALLS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("address", help="the job's store, as tcp://host:port")
    parser.add_argument("--group", metavar="NAME", help="a connect_group, in place of the job")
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
    from rankgroups._runtime.store import endpoint
    from rankgroups._runtime.store.status_client import StatusClient
    from rankgroups._tools.launch import quiet

    address = options.address if "://" in options.address else f"tcp://{options.address}"
    place = None
    with contextlib.suppress(LayoutError):
        place = endpoint.parse(address)
    if not isinstance(place, endpoint.TcpEndpoint):
        raise LayoutError(f"{options.address!r} is no TCP store; pass tcp://host:port")
    # torch prints a C++ stack for a store that fails.
    with quiet():
        client = StatusClient(place, options.timeout)
    while options.watch:
        output = _look(client, options.group)
        if options.json:
            print(json.dumps(output.data), flush=True)
        else:
            print("\x1b[H\x1b[J" * sys.stdout.isatty() + output.text, end="\n\n", flush=True)
        time.sleep(options.watch)
    return _look(client, options.group)


def _look(client: "StatusClient", group: str | None) -> Output:
    from rankgroups._tools.launch import quiet

    try:
        with quiet():
            calls = list(map(_plain, client.read(group)))
    except ValueError as damage:
        raise Error(str(damage)) from None
    stuck = [call for call in calls if call["state"] in ("gathering", "connecting")]
    # A rank that is awaited in one call because it waits in another is not the cause.
    waiting = {r for call in stuck if call["state"] == "gathering" for r in _all(call["arrived"])}
    awaited: dict[str, set[int]] = {}
    for call in stuck or calls:
        for host, ranks in call["awaited"].items():
            awaited.setdefault(host, set()).update(ranks)
    causes = {host: sorted(ranks - waiting) for host, ranks in awaited.items() if ranks - waiting}
    sections = list(map(_text, calls[:_SHOWN_CALLS])) or [
        f"The store at {client} shows no call of rankgroups. One is listed once its lowest rank "
        "has come, or another has waited for a few seconds."
    ]
    if len(calls) > _SHOWN_CALLS:
        sections.append(f"... and {len(calls) - _SHOWN_CALLS} more calls; --json lists all")
    if len(stuck) > 1:
        ending = host_lines("awaited, and in no call", causes)
        sections.append("\n".join(ending) or "These calls wait for each other: a cycle.")
    data = {"store": str(client), "missing_ranks": _all(causes), "missing_hosts": causes}
    return Output("\n\n".join(sections), data | {"calls": calls})


def _all(by_host: dict[str, list[int]]) -> list[int]:
    return sorted(rank for ranks in by_host.values() for rank in ranks)


def _plain(call: _core.CallStatus) -> dict[str, Any]:
    fields = ("subject", "state", "size", "started", "deadline", "error")
    places = {"arrived": values.by_host(call.arrived), "awaited": values.by_host(call.awaited)}
    return {field: getattr(call, field) for field in fields} | places


def _text(call: dict[str, Any]) -> str:
    now, state = time.time(), call["state"]
    head = f"{values.printable(call['subject'])}: {state}, begun {now - call['started']:.0f} s ago"
    if state in ("gathering", "connecting"):
        left = call["deadline"] - now
        head += f", {left:.0f} s to its deadline" if left > 0 else ", past its deadline"
    lines = [
        *host_lines("awaited", call["awaited"]),
        *host_lines(f"arrived, {len(_all(call['arrived']))} of {call['size']}", call["arrived"]),
        *map(values.printable, (call["error"] or "").splitlines()),
    ]
    return "\n  ".join([head, *lines])
