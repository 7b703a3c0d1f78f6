"""Plain-text tables."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence

from rankgroups import _core
from rankgroups._layout.values import printable

_SHOWN_HOSTS = 8


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def ranks_text(ranks: Sequence[int]) -> str:
    short = reprlib.Repr()
    short.maxtuple = 8
    return short.repr(tuple(ranks))


def host_lines(title: str, by_host: Mapping[str, Sequence[int]]) -> list[str]:
    """Ascending ranks under a title, a host to a line. An unknown host has an empty name."""
    hosts = sorted(by_host, key=lambda host: (bool(host), by_host[host]))
    lines = [
        f"  {printable(host) or 'host unknown'}: "
        + (_core.rank_phrase(by_host[host]) if by_host[host] else "no rank has come")
        for host in hosts[:_SHOWN_HOSTS]
    ]
    if len(hosts) > len(lines):
        lines.append(f"  and {len(hosts) - len(lines):,} more hosts; --json lists all")
    return [f"{title}:", *lines] if lines else []


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
