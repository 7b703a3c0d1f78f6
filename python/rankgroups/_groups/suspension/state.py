"""What a world remembers of its suspensions and recoveries."""

import threading
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from rankgroups._groups.records import KeptAddress


class Survivor(NamedTuple):
    """What a rank says as it makes its world again. The Rust core's ``Resumes`` has the fields."""

    has_more: bool
    round: int
    least_round: int
    untold: list[int]


class Suspensions:
    def __init__(self) -> None:
        #: Whether the next resume makes the world again, and whether a group has been aborted.
        self.is_down = self.was_aborted = False
        self.aborts = 0
        #: Whether it has been made again, and whether ever with a new process.
        self.has_resumed = self.has_replaced = False
        self.round = self.least_round = 0
        #: The new ranks of recoveries that have failed since the last resume returned.
        self.untold: list[int] = []
        #: In a new process, what its first resume is to return.
        self.joined_with: list[int] = []
        self.addresses_kept: list[KeptAddress] = []
        #: For a whole suspend or resume; for a whole abort; and for changing groups' backends.
        self.lock, self.abort_lock = threading.RLock(), threading.RLock()
        self.backends_lock = threading.RLock()

    def as_survivor(self, has_more: bool) -> Survivor:
        return Survivor(has_more, self.round, self.least_round, self.untold)
