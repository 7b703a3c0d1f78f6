from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias, final

from rankgroups._runtime.checkin.attempt import Leases
from rankgroups._runtime.checkin.driver import Host
from rankgroups._runtime.engines.base import Addresses, Step

GRACE_SECONDS: float
TICK_SECONDS: float
RANKS_PER_ID: int
MAX_SIMULATED: int
MAX_WORLD_SIZE: int
EAGER_LIMIT: int
PREFETCH_LIMIT: int
RANKS_PER_STORE: int

_Placement: TypeAlias = list[tuple[str, list[tuple[int, int]]]]

@final
class Mesh:
    def __new__(cls, axes: Sequence[tuple[str, int]], ranks: Sequence[int] | None) -> Mesh: ...

@final
class Layout:
    def __new__(
        cls,
        meshes: Sequence[tuple[Mesh, bool]],
        tuples: Sequence[tuple[str | None, Sequence[int], bool]],
    ) -> Layout: ...
    def check(self, world_size: int) -> None: ...
    def smallest_world(self) -> int: ...
    def labels(self) -> list[str]: ...
    def canonical(self) -> list[str]: ...

@final
class Occurrences:
    def commit(self, plan: Plan) -> None: ...

@final
class PlannedGroup:
    @property
    def ranks(self) -> tuple[int, ...]: ...
    @property
    def label(self) -> str | None: ...
    @property
    def host_only(self) -> bool: ...
    @property
    def occurrence(self) -> int: ...
    @property
    def name(self) -> str: ...
    @property
    def twin(self) -> str | None: ...

@final
class Plan:
    def __new__(
        cls, layout: Layout, rank: int | None, mixed: bool, before: Occurrences
    ) -> Plan: ...
    def groups(self) -> list[PlannedGroup]: ...

@final
class Exchange:
    def __new__(
        cls, rank: int, groups: Sequence[int | Sequence[int]], connect: str, prefetch_limit: int
    ) -> Exchange: ...
    def on_demand(self) -> list[bool]: ...
    def reads_later(self) -> bool: ...

@final
class Clock:
    """Counts the seconds for which this process has run since the start of a call."""

    def __new__(cls, timeout: float, speed: float = 1.0) -> Clock: ...
    @property
    def timeout(self) -> float: ...
    @property
    def suspended(self) -> float:
        """The seconds that are not counted, because the process was not running."""
    @property
    def phases(self) -> dict[str, float]: ...
    def restart(self) -> None: ...
    def now(self) -> float: ...
    def remaining(self) -> float: ...
    def watch(self, watched: bool) -> None:
        """While it is watched, it must be read every ``TICK_SECONDS``."""
    def lap(self, phase: str) -> None: ...

@final
class Call:
    """One member's part in a call."""

    def __new__(
        cls,
        key: str,
        world_epoch: int | None,
        subject: str,
        members: int | Sequence[int],
        rank: int,
        layout: Layout,
        settings: Sequence[tuple[str, str]],
        steps: Sequence[Step],
        leases: Leases,
        recurring: bool,
        commits: bool,
        job: str | None,
        launch_ids: Sequence[tuple[str, str]],
        routed: tuple[str, int, bool] | None,
        neighbours: Sequence[int],
        unrouted_key: str | None,
        init_timeout: timedelta | None,
    ) -> Call:
        """The members, or a world of so many, meet under ``key``, in the world of that epoch if
        rankgroups made it. ``rust/core``'s ``Config`` describes the rest.
        """
    @property
    def key(self) -> str: ...
    @property
    def init_seconds(self) -> float: ...
    @property
    def world_epoch(self) -> int | None: ...
    @property
    def subject(self) -> str: ...
    @property
    def rank(self) -> int: ...
    @property
    def recurring(self) -> bool: ...

@final
class Location:
    """What peers are told about this process."""

    host: str
    #: Where gloo listens; empty if GLOO_SOCKET_IFNAME or torch decides.
    address: str
    on_loopback: bool
    #: The store's address, if it was reached over a network.
    store_address: str | None

    def __new__(
        cls,
        host: str,
        pid: int,
        address: str,
        on_loopback: bool,
        store_address: str | None,
        store: str,
        hosts_store: bool,
    ) -> Location: ...

class Verdict:
    @final
    class Commit(Verdict):
        __match_args__ = ()

    @final
    class NotQuick(Verdict):
        __match_args__ = ()

    @final
    class Mismatch(Verdict):
        __match_args__ = ("message",)
        message: str

    @final
    class Timeout(Verdict):
        __match_args__ = ("message", "missing_ranks", "hosts")
        message: str
        missing_ranks: list[int]
        hosts: _Placement

    @final
    class PeerFailed(Verdict):
        __match_args__ = ("message",)
        message: str

    @final
    class Rebind(Verdict):
        __match_args__ = ("message", "address")
        message: str
        address: str | None

@final
class CheckIn:
    def __new__(
        cls,
        call: Call,
        here: Location,
        clock: Clock,
        exchange: Addresses | None,
        beacon_at: str,
        serves: tuple[str, int] | None,
        further_store: str | None,
        nonce: int | None,
        avoid: int | None,
        quick_attempt: CheckIn | None,
    ) -> CheckIn:
        """Without a ``nonce`` it is the quick check-in. It opens a beacon if given an address."""
    def close_beacon(self) -> None: ...
    def has_committed(self) -> bool: ...
    def abort(self, reason: str) -> None: ...
    def epoch(self) -> int | None: ...
    @property
    def takes_lease(self) -> bool: ...
    def servers(self) -> list[tuple[int, str, str, int]]: ...
    def slowest(self) -> tuple[int, str, float] | None: ...
    def speaks(self) -> bool: ...
    def verdict(self) -> Verdict | None: ...

@final
class Driver:
    def __new__(cls, check_in: CheckIn, clock: Clock, store_is_busy: bool) -> Driver: ...
    def look(self) -> tuple[Worker | None, float, float] | None:
        """A worker to start, how long to sleep, and how long the store has been silent."""
    def interrupt(self, host: Host, reason: str) -> None: ...
    def is_winding_down(self) -> bool: ...
    def stop(self, host: Host) -> tuple[BaseException | None, bool, bool]: ...

@final
class Worker:
    def step(
        self, host: Host, returned: object, raised: BaseException | None
    ) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
        """Takes the outcome of the last call, and gives the next function and its arguments."""

@final
class Sighting:
    subject: str
    state: str
    size: int
    started: float
    deadline: float
    arrived: _Placement
    awaited: _Placement
    error: str | None

@final
class Job:
    """Every rank's communicators."""

    def __new__(cls, layout: Layout, world_size: int, gpu: bool, mixed: bool) -> Job: ...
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
class Crowd:
    """The light ranks of one process."""

    def __new__(cls) -> Crowd: ...
    def run(
        self, script: Script, part: object, elapsed: float
    ) -> list[tuple[int, float, str | None, list[int], dict[int, list[int]]]]: ...

def check_rank(rank: int, world_size: int) -> int: ...
def epoch_prefix(epoch: int) -> str: ...
def getenv(name: str) -> str:
    """As the C++ of torch and gloo sees it, which ``os.environ`` need not. Empty if unset."""

def group_name(ranks: Sequence[int], occurrence: int) -> str: ...
def group_title(label: str | None, ranks: Sequence[int]) -> str: ...
def later_prefix(epoch: int) -> str: ...
def members_only_hang(layout: Layout, world_size: int) -> tuple[list[int], list[int]] | None: ...
def rank_phrase(ascending: Sequence[int]) -> str: ...
def serves_store(rank: int, world_size: int, ranks_per_store: int) -> bool: ...
def survey(read: Callable[[str], bytes | None], world_key: str, now: float) -> list[Sighting]: ...
def store_for(name: str, count: int) -> int | None: ...
