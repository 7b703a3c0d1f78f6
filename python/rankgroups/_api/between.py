"""``connect_group``: one group for the processes of separately launched jobs."""

import copy
import re
import weakref
from typing import Any, SupportsIndex

import torch
import torch.distributed as dist

from rankgroups._build.loader import host
from rankgroups._calls import arguments, unchecked
from rankgroups._calls.engines import choice
from rankgroups._calls.requests import NewWorld, Options
from rankgroups._groups import making
from rankgroups._layout import values
from rankgroups._torch import devices, features, registry
from rankgroups.errors import LayoutError

# A key of the store holds the name twice, and may have 8 KiB.
_LONGEST_NAME = 1000

_latest: weakref.WeakValueDictionary[str, dist.ProcessGroup] = weakref.WeakValueDictionary()


def connect_group(
    name: str,
    init_method: str | None = None,
    *,
    rank: SupportsIndex,
    world_size: SupportsIndex,
    backend: str | None = None,
    device: devices.Device = None,
    store: dist.Store | None = None,
    timeout: values.Seconds | None = None,
    startup_timeout: values.Seconds | None = None,
    pg_options: object = None,
    check_in: bool = True,
) -> dist.ProcessGroup:
    """Connects a group that has nothing to do with the default one, which need not exist.

    Args:
        name: The same on every member, and unlike that of any other group in the process.
        init_method: Where rank 0 serves the store, as ``tcp://host:port``; or as for ``init_dist``.
        rank: This process's rank in the group. Collectives' ``src`` and ``dst`` count the same way.
        world_size: The size of the group.
        backend: ``"gloo"``, ``"nccl"`` or ``"cpu:gloo,cuda:nccl"``; by default the device's.
        device: By default the default group's, or else as for ``init_dist``.
        store: A store to meet in, in place of ``init_method``.
        timeout: For collectives; by default torch's for the backend.
        startup_timeout: One deadline for the whole call; by default ``timeout``.
        pg_options: NCCL options.
        check_in: ``False`` to meet peers that run SGLang's ``init_custom_process_group``.
    """
    _require_free(name)
    default = dist.group.WORLD
    asked_device = devices.parse(device)
    if asked_device is None and default is not None:
        asked_device = default.bound_device_id
    position = arguments.position_between_jobs(init_method, store, rank, world_size)
    spelt, chosen = _backend_and_device(backend, asked_device, position[0])
    # Without a check-in it must connect when its peers do, and torch's do so only if bound.
    bound = chosen.type != "cpu" and (bool(check_in) or asked_device is not None)
    limits = (
        values.duration(timeout, "timeout"),
        values.duration(startup_timeout, "startup_timeout"),
    )
    world = arguments.new_world(position, spelt, *limits, name=name)
    given = _eager(pg_options) if check_in else pg_options
    options = Options(
        spelt, chosen, bound, limits[0], world.settings, pg_options=given, engine="native"
    )
    request = NewWorld(f'connect_group "{name}"', world.startup_timeout, options)
    if (earlier := _latest.pop(name, None)) is not None:
        # gloo keeps a destroyed group's sockets open while any variable holds it, and peers in a
        # collective would wait for this process until their timeout.
        host.cut_gloo(earlier, "the group has been connected again")
    if check_in:
        _latest[name] = group = making.make(world, request).first
    else:
        _latest[name] = group = unchecked.run(world, request, store or init_method or "env://")
    return group


def _eager(options: Any) -> object:
    """A first use calls the roll in the default group, which these members do not share."""
    if getattr(options, "lazy_init", False):
        options = copy.copy(options)
        options.lazy_init = False
    return options


def _require_free(name: object) -> None:
    if not isinstance(name, str) or not name.isprintable() or name.isdecimal() or not name:
        raise LayoutError(
            f'name is {name!r}; pass a text such as "weights", and no number: torch uses those'
        )
    if len(name) > _LONGEST_NAME:
        raise LayoutError(f"name has {len(name):,} characters; use at most {_LONGEST_NAME:,}")
    if re.fullmatch(r"rg_[0-9a-f]{32}_\d+", name):
        raise LayoutError(f"name is {name!r}, as rankgroups names subgroups; choose another")
    if any(group.group_name == name for group in registry.all_groups()):
        raise LayoutError(
            f"this process already has a group named {name!r}; pass that to "
            "destroy_process_group first, or choose another name"
        )


def _backend_and_device(
    backend: str | None, asked: torch.device | None, rank: int
) -> tuple[str, torch.device]:
    if backend is None:
        device = _choose(asked, rank)
        return devices.backend_for(device, with_gloo=False), device
    try:
        spelt = str(dist.Backend(backend))
        is_ours = not choice.unsupported(spelt)
    except (ValueError, AssertionError):
        is_ours = False
    if not is_ours:
        raise LayoutError(f'backend is {backend!r}; use "gloo", "nccl" or "cpu:gloo,cuda:nccl"')
    if not features.uses_nccl(spelt):
        return spelt, devices.CPU
    if asked is not None and asked.type != "cuda":
        raise LayoutError(f"backend {backend!r} cannot run on {asked}; pass a cuda device")
    return spelt, _choose(asked or torch.device("cuda"), rank)


def _choose(asked: torch.device | None, rank: int) -> torch.device:
    """A rank in this group says less about the process's place than its rank in its own job."""
    if dist.is_initialized():
        return devices.choose(asked, dist.get_rank())
    return devices.choose(asked, rank, is_the_jobs=False)
