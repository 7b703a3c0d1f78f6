"""Plain-text tables."""

import reprlib
from collections.abc import Iterable, Sequence

from rankgroups._values import printable


def ranks_text(ranks: Sequence[int]) -> str:
    short = reprlib.Repr()
    short.maxtuple = 8
    return short.repr(tuple(ranks))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
