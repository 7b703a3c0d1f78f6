"""The process groups that a request comes to."""

import copy
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

import torch

from rankgroups import _core
from rankgroups._calls.request import Override, Request, Routed
from rankgroups._calls.world import WORLD_NAME
from rankgroups._layout import selection
from rankgroups._torch import features

#: Something that blocks until all its members have entered it: a name that they share, what it
#: is, the label and members of the group that it is for, and whether it exchanges NCCL's ids.
Step = tuple[str, str, tuple[str | None, int | Sequence[int]] | None, bool]

_AS_USUAL = Override()
_GLOO = frozenset({"gloo"})


class GroupSpec(NamedTuple):
    """One process group to build."""

    name: str
    description: str
    ranks: Sequence[int]
    #: In torch's notation: "gloo", "nccl" or "cpu:gloo,cuda:nccl"; and the libraries in that.
    backend: str
    libraries: frozenset[str]
    timeout: timedelta
    #: How many groups of the same ranks precede it, and whether its description is the program's.
    number: int = 0
    is_described: bool = True
    #: The device that it is bound to, and connects on at once.
    device: torch.device | None = None
    options: object = None
    #: Whether its NCCL communicator is asked to wait for its first use.
    lazy: bool = False
    #: Whether it may have one with its duplicates.
    shares: bool = False
    #: That of its call, for the members of a lazy group to compare at its first use.
    routed: Routed | None = None

    @property
    def label(self) -> str | None:
        return None if self.description == "undefined" else self.description

    @property
    def handle(self) -> str:
        """What settings know it by: its label, or one that all members derive alike."""
        if self.is_described:
            return selection.WORLD if self.name == WORLD_NAME else self.description
        twin = ":cpu" * self.description.endswith(":cpu")
        return selection.shape_label(self.ranks, self.number) + twin

    @property
    def aliases(self) -> tuple[str, ...]:
        return (handle := self.handle), selection.numbered(handle, self.number), self.description

    def is_in(self, setting: selection.Selection) -> bool:
        return setting.has(*self.aliases) if setting.labels else bool(setting)

    @property
    def members(self) -> int | Sequence[int]:
        """As the Rust core takes them: a world by its size alone."""
        return len(self.ranks) if self.name == WORLD_NAME else self.ranks

    @property
    def title(self) -> str:
        return _core.group_title(self.label, self.ranks)

    def place_in_order(self) -> tuple[object, ...]:
        """The same on all members, so that connecting by it forms no cycle. The world is first."""
        ranks = sorted(self.ranks)
        return self.name != WORLD_NAME, ranks[1 % len(ranks)] - ranks[0], tuple(ranks), self.name

    def step(self, exchanges_ids: bool = False) -> Step:
        what = "the NCCL init" if "nccl" in self.libraries else "the set-up"
        return self.name, what, (self.label, self.members), exchanges_ids


def of_world(request: Request) -> GroupSpec:
    name, ranks = request.name, range(request.world.size)
    description = "default_pg" if name == WORLD_NAME else name
    return _device_group(request, name, description, ranks, (0, True), _AS_USUAL, "world")


def of_group(request: Request, group: _core.PlannedGroup) -> list[GroupSpec]:
    """The device group, then its twin if it has one."""
    name, label, ranks = group.name, group.label, group.ranks
    description = label or request.description
    number = request.world.groups_before(group), bool(label) or request.is_described
    if group.host_only:
        return [_host_group(request, name, description, ranks, number)]
    override = request.overrides.get(label, _AS_USUAL) if request.overrides else _AS_USUAL
    first = _device_group(request, name, description, ranks, number, override, label, ranks)
    if request.mixed:
        return [first]
    return [first, _host_group(request, group.twin or "", f"{description}:cpu", ranks, number)]


def _host_group(
    request: Request, name: str, description: str, ranks: Sequence[int], number: tuple[int, bool]
) -> GroupSpec:
    timeout = request.timeout_for("gloo")
    return GroupSpec(name, description, ranks, "gloo", _GLOO, timeout, *number)


def _device_group(
    request: Request,
    name: str,
    description: str,
    ranks: Sequence[int],
    number: tuple[int, bool],
    override: Override,
    *option_keys: object,
) -> GroupSpec:
    backend, options = override.backend or request.backend, request.pg_options
    if options is not None and isinstance(options, Mapping):
        options = next((options[key] for key in reversed(option_keys) if key in options), None)
    spec = GroupSpec(
        name,
        description,
        ranks,
        backend,
        features.libraries(backend),
        override.timeout or request.timeout_for(backend),
        *number,
        request.device if request.bound else None,
        # The program may change its own object afterwards.
        copy.copy(options)
        if options is not None and features.is_nccl_options(options)
        else options,
        routed=request.routed,
    )
    if not (request.lazy or request.share):
        return spec
    return spec._replace(lazy=spec.is_in(request.lazy), shares=spec.is_in(request.share))
