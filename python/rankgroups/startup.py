"""``init_dist``: the world and this rank's groups, in one call."""

import functools
import importlib
import time
from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta
from typing import SupportsIndex

import torch
import torch.distributed as dist

from rankgroups import _core, _values
from rankgroups._call import pipeline
from rankgroups._call import world as _world
from rankgroups._call.world import World
from rankgroups._checkin import attempt
from rankgroups._clock import Clock
from rankgroups._engines.base import Built, Communicator, Engine, PgOptions, Settings
from rankgroups._engines.stock import StockEngine
from rankgroups._extension import loader
from rankgroups._store import endpoint
from rankgroups._store.connection import Meeting
from rankgroups._torch import devices, registry
from rankgroups.comm_group import CommGroup
from rankgroups.errors import Error, LayoutError, NativeUnavailable
from rankgroups.groups import Groups
from rankgroups.layout import Layout, LayoutLike, as_layout
from rankgroups.report import Report


def load_native() -> loader.NativeBuild:
    """Loads all that ``init_dist`` needs, compiling it if need be, and returns the build's facts.

    It starts no thread, so a process may fork afterwards.
    """
    pipeline.load(["gloo"])
    importlib.import_module("rankgroups._engines.native")
    if dist.is_nccl_available() and devices.has_gpu_driver():
        pipeline.load(["nccl"])
    return loader.load_host()


def init_dist(
    layout: LayoutLike,
    init_method: str = "env://",
    device: devices.Device = None,
    *,
    rank: SupportsIndex | None = None,
    world_size: SupportsIndex | None = None,
    store: dist.Store | None = None,
    timeout: _values.Seconds | None = None,
    startup_timeout: _values.Seconds | None = None,
    engine: str = "auto",
    mixed: bool = False,
    connect: str = "auto",
    share_device: bool = True,
    pg_options: PgOptions = None,
) -> Groups:
    """Initialises torch's default group, or adopts it, and builds this rank's groups.

    Args:
        layout: The same on every rank: a ``Mesh``, a ``Layout`` or a list of rank tuples.
        init_method: ``env://``, ``tcp://host:port`` or ``file:///path``.
        device: By default the accelerator at ``LOCAL_RANK``, else the CPU.
        rank: By default ``RANK``.
        world_size: By default ``WORLD_SIZE``.
        store: A store to meet in, in place of ``init_method``.
        timeout: For collectives; by default torch's for the backend.
        startup_timeout: One deadline for the whole call; by default ``timeout``.
        engine: ``"native"``, ``"torch"``, or ``"auto"`` for the first where it is possible.
        mixed: One group per tuple with both backends, in place of a device group and a gloo twin.
        connect: ``"eager"``, ``"on_demand"``, or ``"auto"`` for on demand in large gloo groups.
        share_device: Whether eager gloo groups share one listener and I/O thread.
        pg_options: NCCL options for all groups, or a mapping to them from a label, a tuple or
            ``"world"``.
    """
    layout = as_layout(layout)
    limit = _values.duration(timeout, "timeout")
    deadline = _values.duration(startup_timeout, "startup_timeout") or limit
    _values.choice(engine, "engine", ("auto", "native", "torch"))
    _values.choice(connect, "connect", ("auto", "eager", "on_demand"))
    world, settings = locate(init_method, device, rank, world_size, store, limit, deadline)
    # XPU has no twins: its device groups double as its cpu groups.
    single = bool(mixed) or settings.device.type == "xpu"
    settings = replace(
        settings,
        backend=devices.backend_for(settings.device, with_gloo=single),
        single=single,
        connect=connect,
        share_device=share_device,
        pg_options=pg_options,
    )
    return start(layout, world, settings, engine, deadline)


def locate(
    init_method: str,
    device: devices.Device,
    rank: SupportsIndex | None = None,
    world_size: SupportsIndex | None = None,
    store: dist.Store | None = None,
    timeout: timedelta | None = None,
    deadline: timedelta | None = None,
) -> tuple[World, Settings]:
    """The world, adopted or yet to be made, and this process's place in it. Connects to nothing."""
    if not isinstance(init_method, str):
        raise LayoutError(f'init_method is {init_method!r}; pass a string such as "env://"')
    asked = devices.parse(device)
    if world := _world.current():
        return world, _adopted(world, asked, rank, world_size, timeout)
    own, size = endpoint.position(init_method, rank, world_size)
    if store is not None and not isinstance(store, dist.Store):
        raise LayoutError(f"store is {store!r}; pass a torch.distributed.Store")
    if store is not None and init_method != "env://":
        raise LayoutError(f"both store and init_method={init_method!r} are given; pass only one")
    source = endpoint.endpoint(init_method) if store is None else store
    if size > 1 and isinstance(source, endpoint.TcpEndpoint) and source.port == 0:
        raise LayoutError(f"the store's address {source} has port 0; give one that all ranks know")
    chosen = devices.choose(asked, own)
    backend = devices.backend_for(chosen, with_gloo=False)
    settings = Settings(own, size, chosen, chosen.type != "cpu", backend, True, timeout)
    return World(
        Meeting(source, own, size), deadline or settings.timeout_for(backend), chosen
    ), settings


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
        if given is not None and _values.integer(given, name) != actual:
            raise _conflict(name, given, actual)
    if (
        device
        and asked
        and (asked.type != device.type or asked.index not in (None, device.index or 0))
    ):
        raise _conflict("device", asked, device)
    if device or asked:
        device = device or devices.choose(asked, own)
        return Settings(own, size, device, device.type != "cpu", backend, True, timeout)
    # Groups of an unbound world stay unbound, as torch's would.
    device = devices.CPU
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator and registry.backend_map(backend).get(accelerator.type, "gloo") != "gloo":
        device = devices.current_or_local(accelerator.type, own)
    return Settings(own, size, device, False, backend, True, timeout)


def _conflict(name: str, given: object, actual: object) -> LayoutError:
    return LayoutError(
        f"{name}={given} conflicts with the default process group, whose {name} is {actual}; "
        "leave it out, or destroy that group first"
    )


def start(
    layout: Layout, world: World, settings: Settings, engine: str, deadline: timedelta | None
) -> Groups:
    """Builds a layout on every rank of the world, and the world too if there is none."""
    layout._core.check(settings.world_size)
    _check_options(layout, settings)
    makes_world = not dist.is_initialized()
    key = "world" if makes_world else world.key(f"world-{world.calls}")
    call = attempt.Call(
        key, "init_dist", settings.world_size, settings.rank, layout._core, makes_world
    )
    seconds = (deadline or world.startup_timeout).total_seconds()
    try:
        began = time.monotonic()
        try:
            pipeline.require_devices(settings)
            native, fallbacks = _choose_engine(engine, settings)
            devices.select(settings.device)
        except RuntimeError as error:
            attempt.herald(call, world.meeting, error, seconds)
            raise
        clock = Clock(seconds)
        clock.phases["load"] = time.monotonic() - began

        plan = _core.Plan(layout._core, settings.rank, settings.single, world.occurrences)
        planned = [(group, settings.communicators(group)) for group in plan.groups()]
        builder: Engine
        if native:
            now = [spec for group, specs in planned if len(group.ranks) > 1 for spec in specs]
            builder = pipeline.native_engine(settings, [settings.world()] * makes_world + now)
        else:
            everyones = _core.Plan(layout._core, None, settings.single, world.occurrences)
            builder = StockEngine(settings, everyones.groups(), makes_world)
        clock.lap("plan")
        built = pipeline.together(call, world, builder, plan, settings, clock)
    except BaseException:
        if makes_world and world is not _world.current():
            world.meeting.close()
        raise

    report = Report(
        builder.name,
        settings.rank,
        settings.world_size,
        str(settings.device),
        tuple(made.report for made in built.values()),
        clock.phases,
        tuple(fallbacks),
    )
    members = [_comm_group(group, specs, built, settings) for group, specs in planned]
    stand_ins = builder.stand_ins if isinstance(builder, StockEngine) else []
    return Groups(members, report, stand_ins, dist.group.WORLD if makes_world else None)


def _check_options(layout: Layout, settings: Settings) -> None:
    given = settings.pg_options
    if isinstance(given, Mapping):
        groups = _core.Plan(layout._core, None, True, _core.Occurrences()).groups()
        known = {"world", *(group.label for group in groups), *(group.ranks for group in groups)}
        for key in given:
            if key is None or key not in known:
                raise LayoutError(
                    f'pg_options names {key!r}; use "world", or a label or tuple of the layout'
                )
    if settings.device.type == "cuda" and dist.is_nccl_available():
        for options in given.values() if isinstance(given, Mapping) else [given]:
            if options is not None and not registry.is_nccl_options(options):
                raise LayoutError(f"pg_options holds {options!r}; pass ProcessGroupNCCL.Options")


def _choose_engine(engine: str, settings: Settings) -> tuple[bool, list[str]]:
    """Whether to build natively, and the reasons for any fallback."""
    backends = settings.backends
    if engine == "torch":
        return False, []
    if engine == "auto" and (
        reason := next(filter(None, map(pipeline.unsupported, backends)), None)
    ):
        return False, [reason]
    try:
        return True, pipeline.load(backends)
    except NativeUnavailable as error:
        if engine == "native":
            raise
        pipeline.warn_once(f"{error}\nUsing the slower torch engine until then.")
        return False, [str(error)]


def _comm_group(
    group: _core.PlannedGroup,
    specs: list[Communicator],
    built: dict[str, Built],
    settings: Settings,
) -> CommGroup:
    member = CommGroup(settings.rank, group.ranks.index(settings.rank), list(group.ranks))
    member.label = group.label
    if group.name in built:
        handles = [built[spec.name].group for spec in specs]
        member._attach(handles, group.host_only, settings.device)
    else:
        build = functools.partial(_build_alone, _world.identity(), settings, specs)
        member._attach(build, group.host_only, settings.device)
    return member


def _build_alone(
    made_in: _world.Identity, settings: Settings, specs: list[Communicator]
) -> list[dist.ProcessGroup]:
    world = _world.current()
    if world is None or made_in() is not dist.group.WORLD:
        raise Error("this group's world has been destroyed; call init_dist again")
    return [made.group for made in pipeline.alone(world, settings, specs)]
