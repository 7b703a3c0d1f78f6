from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TypeAlias, final

from torch.distributed import Store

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
    def to_bytes(self) -> bytes: ...
    def canonical(self) -> list[str]: ...

@final
class Occurrences:
    def commit(self, plan: Plan) -> None: ...
    def count_split(self, ranks: Sequence[int]) -> None: ...
    def level(self, resumption: Resumption) -> None: ...
    def catch_up(self, resumption: Resumption) -> None:
        """Takes over the counters that the ranks have agreed on."""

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
    def _number(self) -> int: ...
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

    def __new__(cls, timeout: float) -> Clock: ...
    @property
    def timeout(self) -> float: ...
    @property
    def phases(self) -> dict[str, float]: ...
    def restart(self) -> None: ...
    def now(self) -> float: ...
    def watch(self, watched: bool) -> None:
        """While it is watched, it must be read at every tick."""
    def lap(self, phase: str) -> None: ...

@final
class Session:
    """A world's connections to its stores, and where they show this process to be."""

    def __new__(
        cls,
        world_size: int,
        store_name: str,
        endpoint: object,
        prefix: str | None,
        timeout: timedelta,
        store_host: str | None,
        follows_torch: bool,
        opener: object,
    ) -> Session:
        """``opener`` is the module that opens stores until ``go_native``."""
    def set_store(self, store: Store, kind: str) -> None: ...
    def go_native(self) -> None:
        """From now on the stores are reached through the C++ module."""
    def store(self) -> Store | None: ...
    @property
    def epoch(self) -> int | None: ...
    def begin_epoch(self, epoch: int) -> None: ...
    def servers(self) -> list[tuple[int, str, int]]:
        """Each further store's rank, address and port."""
    def forget_further_stores(self) -> None: ...
    def forget_jobs_store(self) -> None: ...
    def close(self) -> None: ...
    def source(self) -> str:
        """This host's address on the route to the store; empty if there is none."""
    def remote_store(self) -> str | None:
        """The store's address, if it was reached over a network."""
    def rebind(self, address: str) -> None: ...
    def listening_address(self, interface: str | None) -> str: ...

@final
class Call:
    def __new__(
        cls,
        world: object,
        check_in: object,
        engine: object,
        clock: Clock,
        interface: str | None,
        log: Callable[[str], None],
    ) -> Call: ...
    def wait(self) -> bool:
        """Whether the call is over. It returns within a tick."""
    def interrupt(self, error: BaseException) -> None:
        """Gives the call a moment to tell the peers."""
    def finish(self) -> Verdict: ...

@final
class FirstUse:
    """The roll calls before a lazy communicator's inits, for the C++ module to make."""

    def __new__(
        cls,
        world: object,
        check_in: object,
        least_timeout: timedelta,
        interface: str | None,
        log: Callable[[str], None],
        error_for: Callable[[Verdict], BaseException],
        journal: Callable[[str, list[int], Clock], Callable[[BaseException | None], None]] | None,
    ) -> FirstUse: ...

@final
class Resumption:
    history: tuple[int, int, int, list[int], bool, list[int]]
    new_ranks: list[int]
    groups_agree: bool
    #: Whether the members have connected. If not, they have only told each other the rest.
    has_built: bool
    #: By name, this rank's groups that other members have not brought to the call, and who.
    left_out: list[tuple[str, list[int]]]
    #: In a new process: the name, the ranks and the recipe of each of its groups.
    handed: list[tuple[str, list[int], str]]

class Verdict:
    """rust/core's ``Verdict`` and the driver's ``Ending`` describe the fields."""

    #: "committed", or the kind of failure.
    outcome: str
    epoch: int | None
    #: Its rank, its host, and the seconds by which it was behind.
    slowest: tuple[int, str, float] | None
    #: Set if any member has brought groups to suspend or to resume.
    resumption: Resumption | None
    further_store: Store | None
    message: str
    missing_ranks: list[int]
    hosts: _Placement
    cause: BaseException | None
    speaks: bool
    began_to_connect: bool
    is_retryable: bool
    threads: list[int]

@final
class Rendezvous:
    """The job's store, and the prefix of an attempt's keys in it."""

    store: Store
    prefix: str

    def enter(self, step: int) -> None: ...
    def keep_thread(self) -> None: ...

@final
class Background:
    def __new__(cls, function: Callable[[], bool]) -> Background:
        """Calls it on a native thread, which never ends if it returns true."""
    def wait(self, seconds: float) -> bool: ...

@final
class CallStatus:
    subject: str
    state: str
    size: int
    started: float
    deadline: float
    arrived: _Placement
    awaited: _Placement
    error: str | None

@final
class WatchListener:
    #: What the members that dial this one must read from the store.
    address: bytes
    def __new__(cls, rank: int, host: str, address: str) -> WatchListener: ...
    def start(self, addresses: Sequence[bytes], clock: Clock) -> Links: ...

@final
class Links:
    """A member's connections to a few peers. The core's ``Watcher`` describes the methods."""

    is_confirmed: bool
    is_ending: bool
    #: Its text, the rank, host and pid at fault, and whether that process counts as dead.
    failure: tuple[str, int, str, int, bool] | None
    def set_timeout(self, timeout: timedelta | None) -> None: ...
    def begin(self) -> None: ...
    def be_ready(self) -> None: ...
    def give_up(self) -> None: ...
    def report(self, text: str, delay: float = 0) -> None: ...
    def leave(self) -> None: ...
    def await_confirmation(self, seconds: float) -> bool:
        """Also returns true if the links have closed."""
    def await_end(self, seconds: float) -> bool: ...

def dialled(index: int, size: int) -> list[int]: ...
def check_rank(rank: int, world_size: int) -> int: ...
def first_listening(host: str, port: int, seconds: float) -> str: ...
def expand_hosts(list: str) -> list[str]: ...
def indices_of_others(ranks: object, own: int, world_size: int) -> dict[int, int] | None: ...

class Snapshot:
    def __init__(
        self, dicts: list[tuple[dict[str, object], set[str]]], lists: list[list[str]]
    ) -> None: ...
    def is_current(self) -> bool: ...

def are_identical(first: tuple[object, ...], second: tuple[object, ...]) -> bool: ...
def getenv(name: str) -> str:
    """As the C++ of torch and gloo sees it, which ``os.environ`` need not. Empty if unset."""

def group_name(ranks: Sequence[int], occurrence: int) -> str: ...
def group_title(label: str | None, ranks: Sequence[int]) -> str: ...
def ipv4_of(interface: str) -> str | None: ...
def is_loopback(address: str) -> bool: ...
def link(functions: object) -> None: ...
def may_be_one_host(first: str, second: str) -> bool: ...
def rank_phrase(ascending: Sequence[int]) -> str: ...
def read_status(
    read: Callable[[str], bytes | None], world_key: str, now: float
) -> list[CallStatus]: ...
def seconds(name: str) -> float:
    """A length of time from rust/core/src/timing.rs."""

def set_seconds(name: str, seconds: float) -> None:
    """For tests. It holds for the calls that this process makes from now on."""

def source_for(host: str) -> str: ...
def torchs_address() -> str | None: ...
