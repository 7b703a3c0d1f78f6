"""What one call is to build, and what it takes over from the world."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import SupportsIndex, cast

import torch
import torch.distributed as dist

from rankgroups import _core
from rankgroups._layout import environment, values
from rankgroups._runtime.engines.base import WORLD_NAME, Settings
from rankgroups._runtime.order import Place
from rankgroups._runtime.store import endpoint
from rankgroups._runtime.store.connection import Connection
from rankgroups._runtime.store.further import FurtherStores
from rankgroups._runtime.world import World, current
from rankgroups._torch import devices, features
from rankgroups.errors import LayoutError


@dataclass
class Request:
    """A door starts from one of the functions below, and fills in the rest."""

    #: For messages.
    subject: str
    layout: _core.Layout
    #: It does not exist yet if the call ``makes_world``.
    world: World
    settings: Settings
    startup_timeout: timedelta
    #: "auto", "native", "torch", or "none" for a roll call.
    engine: str = "auto"
    #: The ranks that make the call, if not all of them do.
    members: tuple[int, ...] | None = None
    #: Members tell their calls apart by counting those of one series. Without one, they go by the
    #: name of the layout's one group.
    series: str | None = "world"
    #: Whether the settings' device becomes the current one.
    selects_device: bool = True
    #: Names and values that members must agree on, besides the settings.
    terms: Sequence[tuple[str, str]] = ()
    #: For a routed group, where its call comes among those over the same ranks.
    place: Place | None = None
    #: For a routed call: followed by a group rank, what a member writes if it is not routed.
    unrouted_key: str | None = None
    #: Whether the call commits on all members or on none, which torch's own calls do not.
    all_or_nothing: bool = True
    makes_world: bool = False
    #: If NCCL's init has a deadline apart from the check-in's, the time that it may take.
    init_timeout: timedelta | None = None

    @property
    def patience(self) -> timedelta:
        """Nothing that connects may give up on a peer sooner."""
        return max(self.startup_timeout, self.init_timeout or timedelta())

    def mark_routed(self, unrouted_key: str | None) -> None:
        """For a call of torch's. Its ``timeout`` bounds only the check-in: torch lets NCCL's init
        take as long as it needs.
        """
        world, settings = self.world, self.settings
        self.unrouted_key, self.selects_device, settings.is_routed = unrouted_key, False, True
        if features.uses_nccl(settings.backend):
            own = world.startup_timeout if world.has_own_startup_timeout else None
            usual = max(features.default_timeout(settings.backend), self.startup_timeout)
            self.init_timeout = environment.startup_timeout() or own or usual

    @property
    def meets_strangers(self) -> bool:
        """Ranks that have made a world together need no second word about their launchers."""
        return self.world.epoch is None and not self.world.is_apart

    def neighbours(self) -> Sequence[int]:
        """The ranks on this one's host, if the peers do not know them yet."""
        return environment.neighbours(self.settings.rank) if self.meets_strangers else ()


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
        settings = _adopted(world, asked, rank, world_size, timeout)
        return Request(
            subject, NO_GROUPS, world, settings, _startup_timeout(world, timeout, startup_timeout)
        )
    own, size, source = _place(init_method, store, rank, world_size)
    chosen = devices.choose(asked, own)
    backend = devices.backend_for(chosen, with_gloo=False)
    settings = Settings(own, size, chosen, chosen.type != "cpu", backend, True, timeout)
    request = for_new_world(subject, source, settings, startup_timeout)
    request.world.device = chosen
    request.world.init_method = init_method if store is None else None
    return request


def _checked(init_method: object, store: object) -> str:
    init_method = "env://" if init_method is None else init_method
    if not isinstance(init_method, str):
        raise LayoutError(f'init_method is {init_method!r}; pass a string such as "env://"')
    if store is not None and not isinstance(store, dist.Store):
        raise LayoutError(f"store is {store!r}; pass a torch.distributed.Store")
    return init_method


def _place(
    init_method: str, store: dist.Store | None, rank: object, world_size: object
) -> tuple[int, int, endpoint.Endpoint | dist.Store]:
    own, size = endpoint.position(init_method, rank, world_size)
    if store is not None and init_method != "env://":
        raise LayoutError(f"both store and init_method={init_method!r} are given; pass only one")
    return own, size, endpoint.parse(init_method) if store is None else store


def place_apart(
    init_method: str | None, store: dist.Store | None, rank: object, world_size: object
) -> tuple[int, int, endpoint.Endpoint | dist.Store]:
    """The rank, size and store of a group between jobs, which no launcher's variables describe."""
    size = values.integer(world_size, "world_size")
    own = _core.check_rank(values.integer(rank, "rank"), size)
    return _place(_checked(init_method, store), store, own, size)


def apart(
    source: endpoint.Endpoint | dist.Store, settings: Settings, startup_timeout: timedelta | None
) -> Request:
    """A request for a world that does not become the default one. Its members come from different
    jobs, so it takes no setting from their environments that they would have to agree on.
    """
    asked = for_new_world(f'connect_group "{settings.name}"', source, settings, startup_timeout)
    asked.engine, asked.selects_device, asked.world.job = "native", False, None
    asked.world.is_apart = True
    settings.lazy = settings.checks_collectives = False
    return asked


def for_new_world(
    subject: str,
    source: endpoint.Endpoint | dist.Store,
    settings: Settings,
    startup_timeout: timedelta | None,
) -> Request:
    if settings.world_size > 1 and isinstance(source, endpoint.TcpEndpoint) and source.port == 0:
        raise LayoutError(f"the store's address {source} has port 0; give one that all ranks know")
    chosen = startup_timeout or environment.startup_timeout()
    prefix = None if settings.name == WORLD_NAME else f"rankgroups/between/{settings.name}"
    connection = Connection(source, settings.rank, settings.world_size, prefix)
    further = FurtherStores(settings.rank, settings.world_size)
    limit = chosen or settings.timeout_for(settings.backend)
    world = World(
        settings.rank, settings.world_size, connection, further, limit, chosen is not None
    )
    settings.lazy = world.lazy
    return Request(subject, NO_GROUPS, world, settings, world.startup_timeout, makes_world=True)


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
    layout = _core.Layout([], [(label, members, False)])
    settings = Settings(
        world.rank,
        world.size,
        device or devices.CPU,
        device is not None,
        backend,
        True,
        timeout,
        world.connect,
        world.share_device,
        pg_options,
        world.lazy,
    )
    subject = f"group {_core.group_title(label, members)}"
    limit = _startup_timeout(world, timeout, None)
    return Request(subject, layout, world, settings, limit, "native", members, None, False)


def for_roll_call(
    world: World, subject: str, members: tuple[int, ...], backend: str, series: str
) -> Request:
    """A request for nothing, before something that would block for ever without one member."""
    asked = for_members(world, members, None, backend, None, None, None)
    asked.subject, asked.layout, asked.engine = subject, NO_GROUPS, "none"
    asked.series, asked.all_or_nothing = series, False
    return asked


NO_GROUPS = _core.Layout([], [])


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
    timeout: timedelta | None,
) -> Settings:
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
    return Settings(
        own,
        size,
        device,
        bound,
        backend,
        True,
        timeout,
        world.connect,
        world.share_device,
        lazy=world.lazy,
    )


def _conflict(name: str, given: object, kind: str, actual: object) -> LayoutError:
    return LayoutError(
        f"{name}={given} conflicts with the default process group, whose {kind} is {actual}; "
        "leave it out, or destroy that group first"
    )


def check(request: Request) -> None:
    """Raises for what is wrong with a request on any rank, before any connection."""
    layout, settings = request.layout, request.settings
    layout.check(settings.world_size)
    if (given := settings.pg_options) is None:
        return
    if isinstance(given, Mapping):
        groups = _core.Plan(layout, None, True, _core.Occurrences()).groups()
        known = {"world", *(group.label for group in groups), *(group.ranks for group in groups)}
        for key in given:
            if key is None or key not in known:
                raise LayoutError(
                    f'pg_options names {key!r}; use "world", or a label or tuple of the layout'
                )
    if features.uses_nccl(*settings.backends):
        for options in given.values() if isinstance(given, Mapping) else [given]:
            if options is not None and not features.is_nccl_options(options):
                raise LayoutError(f"pg_options holds {options!r}; pass ProcessGroupNCCL.Options")


def lazy_labels(lazy: object, layout: _core.Layout) -> bool | frozenset[str]:
    if isinstance(lazy, bool):
        return lazy
    labels = list(cast(Iterable[object], lazy)) if values.is_collection(lazy) else [None]
    if not all(isinstance(label, str) for label in labels):
        raise LayoutError(f'lazy is {lazy!r}; pass True, or a list of labels such as ["world"]')
    if unknown := set(labels) - {"world", *layout.labels()}:
        raise LayoutError(f'lazy names {unknown.pop()!r}; use "world", or a label of the layout')
    return frozenset(map(str, labels))


def connect_mode(asked: str, world: World) -> str:
    """What ``"auto"`` comes to. Members of different jobs need not share variables or a torch."""
    if asked != "auto" or world.is_apart:
        return "eager" if asked == "auto" else asked
    if (mode := environment.connect()) != "auto":
        return mode
    if not features.is_tested_release():
        return "eager" if world.size > _core.EAGER_LIMIT else mode
    return "on_demand" if environment.is_on("TORCH_GLOO_LAZY_INIT") else mode
