from collections.abc import Callable, Sequence
from typing import TypeAlias, final

from rankgroups._checkin.attempt import Call
from rankgroups._store.connection import Location

RANKS_PER_ID: int
MAX_SIMULATED: int
MAX_WORLD_SIZE: int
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

class Request:
    @final
    class Exists(Request):
        __match_args__ = ("key",)
        key: str

    @final
    class Peek(Request):
        __match_args__ = ("key",)
        key: str

    @final
    class Set(Request):
        __match_args__ = ("key", "value")
        key: str
        value: bytes

    @final
    class Append(Request):
        __match_args__ = ("key", "value")
        key: str
        value: bytes

    @final
    class SetOnce(Request):
        __match_args__ = ("key", "value")
        key: str
        value: bytes

    @final
    class Add(Request):
        __match_args__ = ("key", "amount")
        key: str
        amount: int

    @final
    class Delete(Request):
        __match_args__ = ("key",)
        key: str

    @final
    class Wait(Request):
        __match_args__ = ("key", "until")
        key: str
        until: float

    @final
    class Fetch(Request):
        __match_args__ = ("keys", "until")
        keys: list[str]
        until: float

    @final
    class Connect(Request):
        __match_args__ = ("addresses", "writes", "reads", "until")
        addresses: list[bytes]
        writes: list[tuple[int, str, bytes]]
        reads: list[tuple[int, list[str]]]
        until: float

    @final
    class Probe(Request):
        __match_args__ = ("beacons",)
        beacons: list[tuple[str, int]]

    @final
    class Sleep(Request):
        __match_args__ = ("until",)
        until: float

    @final
    class Log(Request):
        __match_args__ = ("message",)
        message: str

class Reply:
    @final
    class Done(Reply):
        def __new__(cls) -> Reply.Done: ...

    @final
    class Late(Reply):
        def __new__(cls) -> Reply.Late: ...

    @final
    class Connecting(Reply):
        def __new__(cls, step: int) -> Reply.Connecting: ...

    @final
    class Failed(Reply):
        def __new__(cls, reason: str) -> Reply.Failed: ...

    @final
    class Found(Reply):
        def __new__(cls, exists: bool) -> Reply.Found: ...

    @final
    class Sum(Reply):
        def __new__(cls, total: int) -> Reply.Sum: ...

    @final
    class Value(Reply):
        def __new__(cls, value: bytes | None) -> Reply.Value: ...

    @final
    class Probed(Reply):
        def __new__(cls, listening: list[bool | None]) -> Reply.Probed: ...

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
        nonce: int,
        avoid: int | None,
        started_and_timeout: tuple[float, float],
        exchange: tuple[Exchange, bytes, bytes] | None,
    ) -> CheckIn: ...
    def resume(self, running: float, suspended: float, reply: Reply | None) -> Request | None: ...
    def store_is_lost_at(self) -> float: ...
    def abort(self, reason: str) -> None: ...
    def epoch(self) -> int | None: ...
    @property
    def takes_lease(self) -> bool: ...
    def servers(self) -> list[tuple[int, str, str, int]]: ...
    def slowest(self) -> tuple[int, str, float] | None: ...
    def speaks(self) -> bool: ...
    def verdict(self) -> Verdict | None: ...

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
def group_name(ranks: Sequence[int], occurrence: int) -> str: ...
def group_title(label: str | None, ranks: Sequence[int]) -> str: ...
def later_prefix(epoch: int) -> str: ...
def members_only_hang(layout: Layout, world_size: int) -> tuple[list[int], list[int]] | None: ...
def rank_phrase(ascending: Sequence[int]) -> str: ...
def serves_store(rank: int, world_size: int, ranks_per_store: int) -> bool: ...
def survey(read: Callable[[str], bytes | None], world_key: str, now: float) -> list[Sighting]: ...
def store_for(name: str, count: int) -> int | None: ...
