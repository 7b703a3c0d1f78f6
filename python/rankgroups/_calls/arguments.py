"""Turns the arguments of an entry point into a request."""

from collections.abc import Mapping
from datetime import timedelta
from typing import SupportsIndex

import torch
import torch.distributed as dist

from rankgroups import _core
from rankgroups._calls.request import NO_GROUPS, Request
from rankgroups._calls.store import endpoint
from rankgroups._calls.store.connection import Connection
from rankgroups._calls.world import WORLD_NAME, World, current
from rankgroups._layout import environment, launchers, values
from rankgroups._torch import devices, features
from rankgroups.errors import LayoutError

#: A process's rank, the world's size, and the store or where that is.
Position = tuple[int, int, endpoint.Endpoint | dist.Store]


def for_all_ranks(
    subject: str,
    init_method: str | None = None,
    device: devices.Device = None,
    *,
    rank: SupportsIndex | None = None,
    world_size: SupportsIndex | None = None,
    store: dist.Store | None = None,
    timeout: timedelta | None = None,
    startup_timeout: timedelta | None = None,
) -> Request:
    """A request for no group yet, in the default group or in a new one. Connects to nothing."""
    init_method = _checked(init_method, store)
    asked = devices.parse(device)
    if world := current():
        world.require_unchanged()
        _require_same_store(world, init_method, store)
        backend, chosen, bound = _adopted(world, asked, rank, world_size)
        limit = _startup_timeout(world, timeout, startup_timeout)
        return _in_world(subject, world, backend, chosen, bound, timeout, limit)
    place = endpoint.position(init_method, rank, world_size)
    position = *place, _source(init_method, store, place)
    chosen = devices.choose(asked, position[0])
    backend, bound = devices.backend_for(chosen, with_gloo=False), chosen.type != "cpu"
    request = for_new_world(subject, position, backend, chosen, bound, timeout, startup_timeout)
    request.world.device = chosen
    request.world.init_method = init_method if store is None else None
    return request


def _in_world(
    subject: str,
    world: World,
    backend: str,
    device: torch.device,
    bound: bool,
    timeout: timedelta | None,
    startup_timeout: timedelta,
) -> Request:
    inherited = world.connect, world.share_device, world.lazy, world.share
    request = Request(subject, world, backend, device, bound, timeout, startup_timeout, *inherited)
    # Ranks that have made a world together need no second word about their launchers.
    if world.epoch is None and not world.is_between_jobs:
        request.launch_ids = launchers.launch_ids(world.rank, world.size)
        request.neighbours = launchers.neighbours(world.rank, world.size)
    return request


def _checked(init_method: object, store: object) -> str:
    init_method = "env://" if init_method is None else init_method
    if not isinstance(init_method, str):
        raise LayoutError(f'init_method is {init_method!r}; pass a string such as "env://"')
    if store is not None and not isinstance(store, dist.Store):
        raise LayoutError(f"store is {store!r}; pass a torch.distributed.Store")
    return init_method


def _source(
    init_method: str, store: dist.Store | None, place: tuple[int, int] | None
) -> endpoint.Endpoint | dist.Store:
    if store is not None and init_method != "env://":
        raise LayoutError(f"both store and init_method={init_method!r} are given; pass only one")
    return endpoint.parse(init_method, position=place) if store is None else store


def position_between_jobs(
    init_method: str | None, store: dist.Store | None, rank: object, world_size: object
) -> Position:
    """The rank, size and store of a group between jobs, which no launcher's variables describe."""
    size = values.integer(world_size, "world_size")
    own = _core.check_rank(values.integer(rank, "rank"), size)
    return own, size, _source(_checked(init_method, store), store, None)


def for_new_world(
    subject: str,
    position: Position,
    backend: str,
    device: torch.device,
    bound: bool,
    timeout: timedelta | None,
    startup_timeout: timedelta | None,
    *,
    name: str = WORLD_NAME,
    follows_torch: bool = False,
) -> Request:
    """Under another ``name`` it is a group between jobs, which does not become the default one."""
    rank, size, source = position
    if size > 1 and isinstance(source, endpoint.TcpEndpoint) and source.port == 0:
        raise LayoutError(f"the store's address {source} has port 0; give one that all ranks know")
    chosen = startup_timeout or environment.startup_timeout()
    usual, is_between_jobs = timeout or features.default_timeout(backend), name != WORLD_NAME
    prefix = f"rankgroups/between/{name}" if is_between_jobs else None
    connection = Connection(source, size, usual, prefix, follows_torch)
    world = World(rank, size, connection, chosen or usual, chosen is not None, is_between_jobs)
    if isinstance(source, dist.PrefixStore):
        # Nobody outside the program knows its prefix.
        world.status_command = None
    elif is_between_jobs and world.status_command:
        world.status_command += " " + values.shell_word(f"--group={name}")
    request = _in_world(subject, world, backend, device, bound, timeout, world.startup_timeout)
    request.name, request.makes_world = name, True
    request.host_list = None if is_between_jobs else launchers.host_list(rank, size)
    return request


def for_members(
    world: World,
    members: tuple[int, ...],
    label: str | None,
    backend: str,
    timeout: timedelta | None,
    device: torch.device | None,
    pg_options: object,
) -> Request:
    """A request for one group of the default group's ranks, which only its members make."""
    subject = f"group {_core.group_title(label, members)}"
    limit, bound = _startup_timeout(world, timeout, None), device is not None
    request = _in_world(subject, world, backend, device or devices.CPU, bound, timeout, limit)
    request.layout, request.pg_options = _core.Layout([], [(label, members, False)]), pg_options
    request.members, request.series = members, None
    request.engine, request.selects_device = "native", False
    return request


def for_roll_call(
    world: World, subject: str, members: tuple[int, ...], backend: str, series: str
) -> Request:
    """A request for nothing, before something that would block for ever without one member."""
    request = for_members(world, members, None, backend, None, None, None)
    request.subject, request.layout, request.engine = subject, NO_GROUPS, "none"
    request.series, request.all_or_nothing = series, False
    return request


def for_suspension(
    world: World, subject: str, members: tuple[int, ...] | None, series: str, clock: _core.Clock
) -> Request:
    """A roll call, or the start of a request for groups that exist. ``None`` is for all ranks."""
    request = _in_world(subject, world, "gloo", devices.CPU, False, None, time_left(clock))
    request.members, request.series, request.engine = members, series, "none"
    request.connect, request.is_routed = connect_mode(world.connect, world), world.is_routed
    request.selects_device = False
    return request


def time_left(clock: _core.Clock) -> timedelta:
    """For a further step under one deadline, which gets the time to name a culprit at least."""
    return timedelta(seconds=max(round(clock.timeout - clock.now(), 1), _core.seconds("grace")))


def _startup_timeout(world: World, timeout: timedelta | None, given: timedelta | None) -> timedelta:
    return (
        given or (timeout and (environment.startup_timeout() or timeout)) or world.startup_timeout
    )


def _require_same_store(world: World, init_method: str, store: dist.Store | None) -> None:
    """A later call meets the ranks of the default group, wherever it says to meet."""
    if store is None and init_method in (
        "env://",
        world.init_method,
        features.default_init_method(),
    ):
        return
    if not world.connection.leads_to(endpoint.parse(init_method) if store is None else store):
        name, given = ("init_method", repr(init_method)) if store is None else ("store", store)
        raise _conflict(name, given, "store", world.connection.where)


def _adopted(
    world: World,
    asked: torch.device | None,
    rank: SupportsIndex | None,
    world_size: SupportsIndex | None,
) -> tuple[str, torch.device, bool]:
    """The backend, the device, and whether groups are bound to it."""
    group = dist.group.WORLD
    assert group is not None
    own, size, backend = group.rank(), group.size(), dist.get_backend()
    device = world.device or group.bound_device_id
    for name, given, actual in (("rank", rank, own), ("world_size", world_size, size)):
        if given is not None and values.integer(given, name) not in (actual, -1):
            raise _conflict(name, given, name, actual)
    if (
        device
        and asked
        and (asked.type != device.type or asked.index not in (None, device.index or 0))
    ):
        raise _conflict("device", asked, "device", device)
    if device or asked:
        device = device or devices.choose(asked, own)
        bound = device.type != "cpu"
    else:
        # Groups of an unbound world stay unbound, as torch's would.
        device, bound = devices.CPU, False
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator and features.backend_map(backend).get(accelerator.type, "gloo") != "gloo":
            device = devices.choose(torch.device(accelerator.type), own)
    return backend, device, bound


def _conflict(name: str, given: object, kind: str, actual: object) -> LayoutError:
    return LayoutError(
        f"{name}={given} conflicts with the default process group, whose {kind} is {actual}; "
        "leave it out, or destroy that group first"
    )


def check(request: Request) -> None:
    """Raises for what is wrong with a request on any rank, before any connection."""
    layout = request.layout
    layout.check(request.world.size)
    if (given := request.pg_options) is None:
        return
    if isinstance(given, Mapping):
        groups = _core.Plan(layout, None, True, _core.Occurrences()).groups()
        known = {"world", *(group.label for group in groups), *(group.ranks for group in groups)}
        for key in given:
            if key is None or key not in known:
                raise LayoutError(
                    f'pg_options names {key!r}; use "world", or a label or tuple of the layout'
                )
    if features.uses_nccl(*request.backends):
        for options in given.values() if isinstance(given, Mapping) else [given]:
            if options is not None and not features.is_nccl_options(options):
                raise LayoutError(f"pg_options holds {options!r}; pass ProcessGroupNCCL.Options")


def connect_mode(asked: str, world: World) -> str:
    """What ``"auto"`` comes to. Members of different jobs need not share variables or a torch."""
    if asked != "auto" or world.is_between_jobs:
        return "eager" if asked == "auto" else asked
    if (mode := environment.connect()) != "auto":
        return mode
    if not features.is_tested_release():
        return "eager" if world.size > _core.EAGER_LIMIT else mode
    return "on_demand" if environment.is_on("TORCH_GLOO_LAZY_INIT") else mode
