from typing import final

RANKS_PER_ID: int
MAX_SIMULATED: int

@final
class Job:
    """Every rank's communicators."""

    def __new__(cls, layout: bytes, world_size: int, gpu: bool, mixed: bool) -> Job: ...
    def resources(self, connect: str) -> list[tuple[str, list[int]]]:
        """Every kind of cost, with its value on every rank."""

@final
class Script:
    """What each rank of a job asks of the stores, in one way to start it."""

    def __new__(
        cls,
        job: Job,
        setup: str,
        *,
        ranks_per_store: int,
        connect: str = "auto",
        twins: bool = True,
        nccl: tuple[bool, int] | None = None,
    ) -> Script:
        """``nccl`` is whether the class is nccl2, and how many ranks there are to an id."""
    @property
    def world_size(self) -> int: ...
    def servers(self) -> list[int]: ...
    def simulate(self) -> list[tuple[str, list[int]]]:
        """Every kind of cost, with its value on every rank."""

@final
class SimulatedRanks:
    """The simulated ranks of one process."""

    def __new__(cls) -> SimulatedRanks: ...
    def run(
        self, script: Script, part: object, elapsed: float
    ) -> list[tuple[int, float, str | None, list[int], dict[int, list[int]]]]: ...

def members_only_hang(layout: bytes, world_size: int) -> tuple[list[int], list[int]] | None: ...
