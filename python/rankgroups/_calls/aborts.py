"""Lets a call that is waiting notice that ``abort`` has been called."""

from rankgroups.errors import Error

_counts = {"any group": 0, "the world": 0}


def count(takes_world: bool) -> None:
    _counts["any group"] += 1
    _counts["the world"] += takes_world


class AbortCheck:
    """Notices the aborts that come after it is made: those of the world, or of ``any_group``."""

    def __init__(self, subject: str, *, any_group: bool = False) -> None:
        self._subject, self._kind = subject, "any group" if any_group else "the world"
        self._before = _counts[self._kind]

    @property
    def has_come(self) -> bool:
        return _counts[self._kind] != self._before

    def __call__(self) -> None:
        if self.has_come:
            raise Error(f"abort was called during {self._subject}; call resume on all members")
