"""What one call is to build."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

import torch

from rankgroups import _core
from rankgroups._calls.world import WORLD_NAME, World
from rankgroups._groups.suspension.state import Survivor
from rankgroups._layout import environment
from rankgroups._layout.launchers import HostList
from rankgroups._layout.selection import Selection
from rankgroups._torch import features

NO_GROUPS = _core.Layout([], [])

#: For NCCL: one options object for every group, or one per label or tuple.
PgOptions = object | Mapping[str | tuple[int, ...], object]


class Routed(NamedTuple):
    description: str
    #: ``None`` for a split or a members-only call, and empty in a new process that joins survivors.
    counts: tuple[int, ...] | None


class Override(NamedTuple):
    """What differs for the groups of one label."""

    backend: str | None = None
    timeout: timedelta | None = None


@dataclass(repr=False, eq=False)
class Request:
    """An entry point starts from a function of ``arguments``, and fills in the rest. The Rust
    driver reads the fields that concern the check-in, under these names.
    """

    #: For messages.
    subject: str
    #: It does not exist yet if the call ``makes_world``.
    world: World
    backend: str
    device: torch.device
    #: Whether device groups are bound to ``device``.
    bound: bool
    #: For collectives.
    timeout: timedelta | None
    startup_timeout: timedelta
    connect: str
    share_device: bool
    #: The NCCL groups that wait for their first use, and those that may share a communicator.
    lazy: Selection
    share: Selection

    layout: _core.Layout = NO_GROUPS
    #: Whether a tuple is one group, rather than a device group and its gloo twin.
    mixed: bool = True
    pg_options: PgOptions = None
    overrides: Mapping[str | None, Override] | None = None
    #: Of groups without a label.
    description: str = "undefined"
    #: Whether the program gave that description, which is then their label.
    is_described: bool = False
    #: Of the group of all the ranks. Under any other name it does not become the default group.
    name: str = WORLD_NAME
    #: "auto", "native", "torch", or "none" for a roll call.
    engine: str = "auto"
    #: Whether ``device`` becomes the current one.
    selects_device: bool = True
    #: ``TORCH_DISTRIBUTED_DEBUG=DETAIL``
    checks_collectives: bool = field(default_factory=features.debug_detail)

    makes_world: bool = False
    #: The ranks that make the call, if not all of them do.
    members: tuple[int, ...] | None = None
    #: Members tell their calls apart by counting those of one series. Without one, they go by the
    #: name of the layout's one group.
    series: str | None = "world"
    #: Whether the call commits on all members or on none, which torch's own calls do not.
    all_or_nothing: bool = True
    #: Names and values that members must agree on.
    terms: Sequence[tuple[str, str]] = ()
    #: What the launcher says of the job and of this host, unless the peers know it already.
    launch_ids: Sequence[tuple[str, str]] = ()
    neighbours: Sequence[int] = ()
    host_list: HostList | None = None

    #: Whether the call is torch's, so that torch's rules fill in what it leaves out.
    is_routed: bool = False
    #: For a routed group: its description, and what ``World.counts`` gave before an ordinary
    #: ``new_group``. The members compare both.
    routed: Routed | None = None
    #: For a routed call: followed by a group rank, what a member writes if it is not routed.
    unrouted_key: str | None = None
    #: If NCCL's init has a deadline apart from the check-in's, the time that it may take.
    init_timeout: timedelta | None = None

    #: For a call that makes a suspended world again.
    resumes: Survivor | None = None
    #: For a call in which each rank has other groups: all ranks' add up to 0 if they agree.
    balance: int | None = None
    #: Whether it builds groups again within the world's epoch.
    is_resume: bool = False
    #: Called now and then while the call waits. It raises to end the call.
    watch: Callable[[], None] | None = None

    # The pipeline fills these in.
    #: How many calls of its series came before it.
    number: int = 0
    #: Where the members meet.
    key: str = ""
    #: Whether the groups can be built without a peer, and so without a check-in.
    is_local: bool = False
    #: One rank in so many serves a further store.
    ranks_per_store: int = 0
    #: Why this rank cannot take part. It then comes only to tell its peers.
    failure: Exception | None = None

    @property
    def backends(self) -> tuple[str, ...]:
        if not self.overrides:
            return (self.backend,)
        return self.backend, *(o.backend for o in self.overrides.values() if o.backend)

    @property
    def connect_timeout(self) -> timedelta:
        """Nothing that connects may give up on a peer sooner."""
        return max(self.startup_timeout, self.init_timeout or self.startup_timeout)

    def without_world(self) -> dict[str, Any]:
        """The program's handles must not keep the stores of a world that it has destroyed."""
        fields = vars(self) | {"watch": None}
        del fields["world"]
        return fields

    def timeout_for(self, backend: str) -> timedelta:
        return self.timeout or features.default_timeout(backend)

    def mark_routed(self, unrouted_key: str) -> None:
        """For a call of torch's. Its ``timeout`` bounds only the check-in: torch lets NCCL's init
        take as long as it needs.
        """
        world = self.world
        self.selects_device, self.is_routed = False, True
        self.unrouted_key = None if world.is_routed else unrouted_key
        if features.uses_nccl(self.backend):
            own = world.startup_timeout if world.has_own_startup_timeout else None
            usual = max(features.default_timeout(self.backend), self.startup_timeout)
            self.init_timeout = environment.startup_timeout() or own or usual
