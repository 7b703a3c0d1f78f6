"""What the pipeline and the driver ask of an engine."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch.distributed import ProcessGroup

from rankgroups import _core
from rankgroups._calls.requests import Terms
from rankgroups._calls.sharing import Assignment
from rankgroups._calls.spec import GroupSpec, Step


class Built(NamedTuple):
    group: ProcessGroup
    spec: GroupSpec
    #: Whether it connects at first use, and whether the extension constructed all its backends.
    on_demand: bool
    by_extension: bool
    assignment: Assignment | None = None
    #: How its call has exchanged gloo's addresses, under the native engine.
    exchange: _core.Exchange | None = None


def common_terms(engine: str, checks_collectives: bool) -> list[tuple[str, str]]:
    return [("engine", engine), ("TORCH_DISTRIBUTED_DEBUG is DETAIL", f"{checks_collectives}")]


class Engine(Protocol):
    """Builds one call's groups. The call ends in ``commit`` or in ``cancel``."""

    name: str
    #: What else the members must agree on.
    terms: Terms
    #: What connecting goes through.
    steps: Sequence[Step]
    #: Whose addresses this rank needs.
    exchange: _core.Exchange | None
    #: The C++ object that the driver calls. Without one it calls this engine's method
    #: ``connect(rendezvous)``, on a thread of its own.
    builder: object
    #: Groups that only keep torch's counters level, and must live as long as the others.
    placeholders: Sequence[ProcessGroup]

    def commit(self) -> dict[str, Built]:
        """Returns the groups by planned name, however often it is called."""

    def release(self) -> None:
        """Lets go of the committed groups, which must not live as long as the engine may."""

    def cancel(self) -> None: ...
