"""The four kinds of call, and the check-in that each comes to."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

import torch

from rankgroups import _core
from rankgroups._calls.spec import Compared, GroupSpec
from rankgroups._layout import selection
from rankgroups._torch import features

NO_GROUPS = _core.Layout([], [])

#: For NCCL: one options object for every group, or one per label or tuple.
PgOptions = object | Mapping[str | tuple[int, ...], object]
#: The ranks that make a call, or ``None`` if all do.
Members = tuple[int, ...] | None
#: Names and values that members must agree on.
Terms = Sequence[tuple[str, str]]


class Settings(NamedTuple):
    """What later calls take over from the one that made the world."""

    connect: str = "auto"
    share_device: bool = True
    #: The NCCL groups that wait for their first use, and those that may share a communicator.
    lazy: selection.Selection = selection.NONE
    share: selection.Selection = selection.NONE


class Override(NamedTuple):
    """What differs for the groups of one label."""

    backend: str | None = None
    timeout: timedelta | None = None


class Options(NamedTuple):
    """How a call's groups are to be built."""

    backend: str
    device: torch.device
    #: Whether device groups are bound to ``device``.
    bound: bool
    #: For collectives.
    timeout: timedelta | None
    settings: Settings
    #: Whether a tuple is one group, rather than a device group and its gloo twin.
    mixed: bool = True
    pg_options: PgOptions = None
    overrides: Mapping[str | None, Override] | None = None
    #: "auto", "native" or "torch".
    engine: str = "auto"
    #: Whether ``device`` becomes the current one.
    selects_device: bool = False

    @property
    def backends(self) -> tuple[str, ...]:
        if not self.overrides:
            return (self.backend,)
        return self.backend, *(each.backend for each in self.overrides.values() if each.backend)

    def timeout_for(self, backend: str) -> timedelta:
        return self.timeout or features.default_timeout(backend)


class Routed(NamedTuple):
    """What a call has only if it is torch's, whose rules then fill in what it leaves out."""

    #: Followed by a group rank, the key that a member writes if it is not routed.
    unrouted_key: str | None = None
    #: How long NCCL's init may take. The start-up timeout then bounds only the check-in.
    init_timeout: timedelta | None = None
    compared: Compared | None = None


class NewWorld(NamedTuple):
    """Makes a world, with the groups of a layout."""

    subject: str
    startup_timeout: timedelta
    options: Options
    layout: _core.Layout = NO_GROUPS
    routed: Routed | None = None


class NewGroups(NamedTuple):
    """Makes groups in a world that exists. If only its members call, the layout has one."""

    subject: str
    startup_timeout: timedelta
    options: Options
    layout: _core.Layout = NO_GROUPS
    routed: Routed | None = None
    members: Members = None
    #: For a group without a label. It is the group's label too if the program has given it.
    description: str = "undefined"
    is_described: bool = False


class History(NamedTuple):
    """What a world keeps from one resume to the next. The Rust core's ``History`` says more."""

    first_epoch: int = 0
    round: int = 0
    least_round: int = 0
    replaced: Sequence[int] = ()
    was_aborted: bool = False
    counts: Sequence[int] = ()


class Holdings(NamedTuple):
    """What a member brings to a suspend or a resume."""

    #: Each group's name, its ranks, its state if the call takes it, and its recipe.
    groups: list[tuple[str, Sequence[int], str | None, str]]
    #: By name, for messages.
    specs: dict[str, GroupSpec]
    history: History = History()
    occurrences: _core.Occurrences | None = None


class RollCall(NamedTuple):
    """Builds nothing. It comes before something that would block for ever without one member."""

    subject: str
    startup_timeout: timedelta
    members: Members
    #: Members tell their calls apart by counting those of one series.
    series: str
    terms: Terms = ()
    routed: Routed | None = None
    holdings: Holdings | None = None
    #: Why this rank cannot take part. It then comes only to tell its peers.
    failure: Exception | None = None


class Rebuild(NamedTuple):
    """Builds groups again under their names. If all ranks call, it makes their world again."""

    startup_timeout: timedelta
    members: Members
    specs: list[GroupSpec]
    holdings: Holdings | None
    failure: Exception | None = None
    #: Whether nothing has failed, so that members may well be doing other work first.
    follows_suspend: bool = False


class CheckIn(NamedTuple):
    """What the Rust driver reads. The core's ``Request`` describes the fields."""

    key: str
    subject: str
    members: Members = None
    layout: _core.Layout = NO_GROUPS
    terms: Terms = ()
    compared: Compared | None = None
    makes_world: bool = False
    holdings: Holdings | None = None
    all_or_nothing: bool = True
    is_local: bool = False
    failure: Exception | None = None
    unrouted_key: str | None = None
    init_timeout: timedelta | None = None
    ranks_per_store: int = 0
    #: Whether a long wait is usual, so that it is logged only from half the deadline on.
    expects_latecomers: bool = False
