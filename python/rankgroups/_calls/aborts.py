"""Lets a call that is waiting notice that ``abort`` has been called."""

import copy

from rankgroups.errors import Error

#: How many aborts there have been, and the cause of the latest if a watch has made it.
_latest: dict[str, tuple[int, Error | None]] = {"any group": (0, None), "the world": (0, None)}


def count(takes_world: bool, cause: Error | None = None) -> None:
    for kind in _latest if takes_world else ["any group"]:
        _latest[kind] = _latest[kind][0] + 1, cause


class AbortCheck:
    """Notices the aborts that come after it is made: those of the world, or of ``any_group``."""

    def __init__(self, subject: str, *, any_group: bool = False) -> None:
        self._subject, self._kind = subject, "any group" if any_group else "the world"
        self._before = _latest[self._kind][0]

    @property
    def has_come(self) -> bool:
        return _latest[self._kind][0] != self._before

    def __call__(self) -> None:
        if self.has_come:
            raise copy.copy(_latest[self._kind][1]) or Error(
                f"abort was called during {self._subject}; call resume on all members"
            )
