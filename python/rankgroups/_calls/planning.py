"""The process groups that a request for new ones comes to."""

import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rankgroups import _core
from rankgroups._calls.requests import NewGroups, NewWorld, Override
from rankgroups._calls.spec import WORLD_NAME, GroupSpec
from rankgroups._calls.world import World
from rankgroups._layout import selection
from rankgroups._torch import features, nccl_features

Request = NewWorld | NewGroups

_AS_USUAL = Override()
_GLOO = frozenset({"gloo"})


class Planned(NamedTuple):
    """One rank's part in a request."""

    plan: _core.Plan
    #: Each of its tuples, with the device group and any twin.
    groups: list[tuple[_core.PlannedGroup, list[GroupSpec]]]
    #: What the native engine builds in the call, in order. That leaves out a layout's groups of
    #: one rank, which are built if the program asks for them.
    at_once: list[GroupSpec]


def plan(world: World, request: Request) -> Planned:
    core = _core.Plan(request.layout, world.rank, request.options.mixed, world.occurrences)
    groups, specs = [], []
    for group in core.groups():
        groups.append((group, own := of_group(request, group)))
        specs += own
    if isinstance(request, NewWorld) or request.members is None:
        specs = [spec for spec in specs if len(spec.ranks) > 1]
    if isinstance(request, NewWorld):
        specs.insert(0, of_world(world, request))
    return Planned(core, groups, specs)


def of_world(world: World, request: Request) -> GroupSpec:
    description = "default_pg" if world.name == WORLD_NAME else world.name
    ranks = range(world.size)
    return _device_group(request, world.name, description, ranks, (0, True), _AS_USUAL, "world")


def of_group(request: Request, group: _core.PlannedGroup) -> list[GroupSpec]:
    """Returns the device group, and then its twin if it has one."""
    name, label, ranks, options = group.name, group.label, group.ranks, request.options
    description, is_described = label or "undefined", bool(label)
    if not label and isinstance(request, NewGroups):
        description, is_described = request.description, request.is_described
    number = group._number, is_described  # noqa: SLF001

    def on_host(name: str, description: str) -> GroupSpec:
        timeout = options.timeout_for("gloo")
        return GroupSpec(name, description, ranks, "gloo", _GLOO, timeout, *number)

    if group.host_only:
        return [on_host(name, description)]
    override = options.overrides.get(label, _AS_USUAL) if options.overrides else _AS_USUAL
    first = _device_group(request, name, description, ranks, number, override, label, ranks)
    return [first] if options.mixed else [first, on_host(group.twin or "", f"{description}:cpu")]


def _device_group(
    request: Request,
    name: str,
    description: str,
    ranks: Sequence[int],
    number: tuple[int, bool],
    override: Override,
    *option_keys: object,
) -> GroupSpec:
    options, settings = request.options, request.options.settings
    backend, given = override.backend or options.backend, options.pg_options
    if given is not None and isinstance(given, Mapping):
        given = next((given[key] for key in reversed(option_keys) if key in given), None)
    if given is not None and nccl_features.is_nccl_options(given):
        # The program may change its own object afterwards.
        given = copy.copy(given)
    spec = GroupSpec(
        name,
        description,
        ranks,
        backend,
        features.libraries(backend),
        override.timeout or options.timeout_for(backend),
        *number,
        options.device if options.bound else None,
        given,
        compared=request.routed.compared if request.routed else None,
    )
    if settings.lazy is settings.share is selection.NONE:
        return spec
    return spec._replace(lazy=spec.is_in(settings.lazy), shares=spec.is_in(settings.share))
