"""``init_dist``: the world and this rank's groups, in one call."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import SupportsIndex

import torch
import torch.distributed as dist

from rankgroups._api.groups import Groups, from_result
from rankgroups._build import loader
from rankgroups._calls import arguments
from rankgroups._calls.engines import choice
from rankgroups._calls.requests import PgOptions
from rankgroups._layout import environment, selection, values
from rankgroups._layout.layout import LayoutLike, as_layout, core_of, sized
from rankgroups._recovery import startup
from rankgroups._torch import devices


@dataclass(frozen=True)
class NativeBuild:
    """The facts of a loaded C++ module."""

    path: str
    fingerprint: str
    torch_version: str


def load_native() -> NativeBuild:
    """Loads all that ``init_dist`` needs, compiling it if need be, and returns the build's facts.

    It starts no thread, so a process may fork afterwards.
    """
    choice.load(["gloo"])
    if dist.is_nccl_available() and devices.has_gpu_driver():
        choice.load(["nccl"])
    path = loader.load_host()
    return NativeBuild(str(path), path.stem.partition("-")[2], str(torch.__version__))


def init_dist(
    layout: LayoutLike,
    init_method: str = "env://",
    device: devices.Device = None,
    *,
    rank: SupportsIndex | None = None,
    world_size: SupportsIndex | None = None,
    store: dist.Store | None = None,
    timeout: values.Seconds | None = None,
    startup_timeout: values.Seconds | None = None,
    engine: str = "auto",
    mixed: bool = False,
    connect: str = "auto",
    share_device: bool = True,
    pg_options: PgOptions = None,
    lazy: bool | Collection[str] | None = None,
    share: bool | Collection[str] | None = None,
) -> Groups:
    """Initialises torch's default group, or adopts it, and builds this rank's groups.

    Args:
        layout: The same on every rank: a ``Mesh``, a ``Layout`` or a list of rank tuples.
        init_method: ``env://``, ``tcp://host:port`` or ``file:///path``.
        device: By default the accelerator already chosen, or that at ``LOCAL_RANK``, else the CPU.
        rank: By default ``RANK``, or else that of mpirun, srun or Kubernetes.
        world_size: By default ``WORLD_SIZE``, likewise.
        store: A store to meet in, in place of ``init_method``.
        timeout: For collectives; by default torch's for the backend.
        startup_timeout: One deadline for the whole call; by default ``timeout``.
        engine: ``"native"``, ``"torch"``, or ``"auto"`` for the first where it is possible.
        mixed: One group per tuple with both backends, in place of a device group and a gloo twin.
        connect: ``"eager"``, ``"on_demand"``, or ``"auto"`` for on demand in large gloo groups.
        share_device: Whether eager gloo groups share one listener and I/O thread.
        pg_options: NCCL options for all groups, or a mapping to them from a label, a tuple or
            ``"world"``.
        lazy: NCCL communicators to initialise at first use: ``True`` for all, or those of these
            labels and ``"world"``; ``"-label"`` leaves one out. By default ``RANKGROUPS_LAZY``, or
            else none.
        share: NCCL groups that may have one communicator with others just like them, given as for
            ``lazy``. All members must then use them in one order. By default ``RANKGROUPS_SHARE``,
            or else none.
    """
    layout = as_layout(layout)
    values.choice(engine, "engine", ("auto", "native", "torch"))
    values.choice(connect, "connect", environment.CONNECT_MODES)
    world, request = arguments.for_all_ranks(
        "init_dist",
        init_method,
        device,
        rank=rank,
        world_size=world_size,
        store=store,
        timeout=values.duration(timeout, "timeout"),
        startup_timeout=values.duration(startup_timeout, "startup_timeout"),
    )
    core, chosen = core_of(sized(layout, world.size)), request.options.device
    settings = world.settings._replace(connect=connect, share_device=share_device)
    if lazy is not None:
        settings = settings._replace(lazy=selection.from_argument(lazy, "lazy", core.labels()))
    if share is not None:
        settings = settings._replace(share=selection.from_argument(share, "share", core.labels()))
    # XPU has no twins: its device groups double as its cpu groups.
    mixed = bool(mixed) or chosen.type == "xpu"
    options = request.options._replace(
        backend=devices.backend_for(chosen, with_gloo=mixed),
        settings=settings,
        mixed=mixed,
        pg_options=pg_options,
        engine=engine,
    )
    request = request._replace(layout=core, options=options)
    return from_result(world, request, startup.make(world, request))
