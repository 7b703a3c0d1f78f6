"""What shows that ranks have made their routed calls in different orders.

torch pairs calls by their count, and so stops a job whose ranks count differently. We pair them by
rank set, which lets a non-member skip a call, but could join two groups of one set crosswise.
"""

from collections.abc import Hashable
from typing import NamedTuple


class RankSet:
    """The routed calls so far over one set of ranks."""

    def __init__(self) -> None:
        #: Stands for torch's count at each. It is the same on all members if torch's job works.
        self.counts = 0
        self.kinds: dict[Hashable, int] = {}

    def add(self, count: int | None, kind: Hashable) -> "Place":
        """``count`` is ``None`` for a call that torch does not name by its count. ``kind`` is what
        tells its group from the set's others.
        """
        self.kinds[kind] = self.kinds.get(kind, 0) + 1
        if count is None:
            return Place(0, kind, self)
        # Unlike that of text, the hash of numbers is the same in every process.
        self.counts = hash((self.counts, count))
        return Place(self.counts, kind, self)


class Place(NamedTuple):
    """One call's place in the order."""

    counts: int
    kind: Hashable
    rank_set: RankSet

    def told(self) -> tuple[int, bool]:
        """The counts, and whether the set has a like group. A lazy one may have got it since."""
        return self.counts, self.rank_set.kinds[self.kind] > 1
