"""Turns the arguments of an entry point into a request."""

from collections.abc import Mapping
from datetime import timedelta
from typing import SupportsIndex

import torch
import torch.distributed as dist

from rankgroups import _core
from rankgroups._calls.planning import Request
from rankgroups._calls.requests import NewGroups, NewWorld, Options, Settings
from rankgroups._calls.spec import WORLD_NAME
from rankgroups._calls.store import endpoint
from rankgroups._calls.store.connection import Connection
from rankgroups._calls.world import World, current
from rankgroups._layout import environment, launchers, values
from rankgroups._torch import devices, features, nccl_features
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
) -> tuple[World, Request]:
    """Returns the default group's world or a new one, and a request for no group in it yet."""
    init_method = _checked(init_method, store)
    asked = devices.parse(device)
    if world := current():
        world.require_unchanged()
        _require_same_store(world, init_method, store)
        backend, chosen, bound = _adopted(world, asked, rank, world_size)
        limit = _startup_timeout(world, timeout, startup_timeout)
        options = Options(backend, chosen, bound, timeout, world.settings, selects_device=True)
        return world, NewGroups(subject, limit, options)
    if rank in (None, -1) and "rank=" not in init_method:
        launchers.require_own_rank()
    place = endpoint.position(init_method, rank, world_size)
    position = *place, _source(init_method, store, place)
    chosen = devices.choose(asked, position[0])
    backend, bound = devices.backend_for(chosen, with_gloo=False), chosen.type != "cpu"
    world = new_world(position, backend, timeout, startup_timeout)
    world.device, world.init_method = chosen, init_method if store is None else None
    options = Options(backend, chosen, bound, timeout, world.settings, selects_device=True)
    return world, NewWorld(subject, world.startup_timeout, options)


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


def new_world(
    position: Position,
    backend: str,
    timeout: timedelta | None,
    startup_timeout: timedelta | None,
    *,
    name: str = WORLD_NAME,
    follows_torch: bool = False,
) -> World:
    """Describes a world that is yet to be made. With a ``name`` it is a group between jobs."""
    rank, size, source = position
    if size > 1 and isinstance(source, endpoint.TcpEndpoint) and source.port == 0:
        raise LayoutError(f"the store's address {source} has port 0; give one that all ranks know")
    chosen = startup_timeout or environment.startup_timeout()
    usual, is_between_jobs = timeout or features.default_timeout(backend), name != WORLD_NAME
    prefix = f"rankgroups/between/{name}" if is_between_jobs else None
    connection = Connection(source, size, usual, prefix, follows_torch)
    world = World(rank, size, connection, chosen or usual, chosen is not None, name)
    if isinstance(source, dist.PrefixStore):
        # Nobody outside the program knows its prefix.
        world.status_command = None
    elif is_between_jobs and world.status_command:
        world.status_command += " " + values.shell_word(f"--group={name}")
    return world


def for_members(
    world: World,
    members: tuple[int, ...],
    label: str | None,
    backend: str,
    timeout: timedelta | None,
    device: torch.device | None,
    pg_options: object,
) -> NewGroups:
    """Returns the request for one group, which only its members make."""
    bound = device is not None
    options = Options(
        backend,
        device or devices.CPU,
        bound,
        timeout,
        world.settings,
        True,
        pg_options,
        None,
        "native",
    )
    return NewGroups(
        f"group {_core.group_title(label, members)}",
        _startup_timeout(world, timeout, None),
        options,
        _core.Layout([], [(label, members, False)]),
        members=members,
    )


def time_left(clock: _core.Clock) -> timedelta:
    """Returns the deadline of a call's next step. It is always enough to name a culprit."""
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


def checked(world: World, request: Request) -> Request:
    """Raises for what is wrong with a request on any rank, before any connection. Returns the
    request with its way to connect gloo decided.
    """
    features.notice_changes()
    request.layout.check(world.size)
    if request.options.pg_options is not None:
        _check_pg_options(request.layout, request.options)
    settings = with_connect_mode(request.options.settings, world)
    if settings is request.options.settings:
        return request
    return request._replace(options=request.options._replace(settings=settings))


def _check_pg_options(layout: _core.Layout, asked: Options) -> None:
    given = asked.pg_options
    if isinstance(given, Mapping):
        groups = _core.Plan(layout, None, True, _core.Occurrences()).groups()
        known = {"world", *(group.label for group in groups), *(group.ranks for group in groups)}
        for key in given:
            if key is None or key not in known:
                raise LayoutError(
                    f'pg_options names {key!r}; use "world", or a label or tuple of the layout'
                )
    if features.uses_nccl(*asked.backends):
        for options in given.values() if isinstance(given, Mapping) else [given]:
            if options is not None and not nccl_features.is_nccl_options(options):
                raise LayoutError(f"pg_options holds {options!r}; pass ProcessGroupNCCL.Options")


def with_connect_mode(settings: Settings, world: World) -> Settings:
    mode = _connect_mode(settings.connect, world.size, world.is_between_jobs)
    return settings if mode == settings.connect else settings._replace(connect=mode)


@features.cached
def _connect_mode(asked: str, world_size: int, is_between_jobs: bool) -> str:
    """Decides ``"auto"``. Members of different jobs need not share variables or a torch."""
    if asked != "auto" or is_between_jobs:
        return "eager" if asked == "auto" else asked
    if (mode := environment.connect()) != "auto":
        return mode
    if not features.is_tested_release():
        return "eager" if world_size > _core.EAGER_LIMIT else mode
    return "on_demand" if environment.is_on("TORCH_GLOO_LAZY_INIT") else mode
