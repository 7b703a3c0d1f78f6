"""What shows that ranks have made their routed calls in different orders.

torch pairs calls by their count, and so stops a job whose ranks count differently. We pair them by
rank set, which lets a non-member skip a call, but could join two groups of one set crosswise.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field


@dataclass
class RankSet:
    """The routed calls so far over one set of ranks."""

    #: Stands for torch's count at each of them. It is the same on all members if torch's job works.
    counts: int = 0
    kinds: Counter[Hashable] = field(default_factory=Counter)

    def add(self, count: int | None, kind: Hashable) -> "Place":
        """``count`` is ``None`` for a call that torch does not name by its count. ``kind`` is what
        tells its group from the set's others.
        """
        self.kinds[kind] += 1
        if count is None:
            return Place(0, kind, self)
        # Unlike that of text, the hash of numbers is the same in every process.
        self.counts = hash((self.counts, count))
        return Place(self.counts, kind, self)


@dataclass(frozen=True)
class Place:
    """One call's place in the order."""

    counts: int
    kind: Hashable
    rank_set: RankSet

    def told(self) -> tuple[int, bool]:
        """The counts, and whether the set has a like group. A lazy one may have got it since."""
        return self.counts, self.rank_set.kinds[self.kind] > 1
