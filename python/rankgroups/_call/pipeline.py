"""One call from plan to registered groups, for every entry point."""

import atexit
import logging
import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch

from rankgroups import _core
from rankgroups._call import exit
from rankgroups._call import world as _world
from rankgroups._call.world import World
from rankgroups._checkin import attempt
from rankgroups._clock import Clock
from rankgroups._engines import nccl
from rankgroups._engines.base import Built, Communicator, Engine, Settings
from rankgroups._extension import loader
from rankgroups._torch import devices, registry
from rankgroups.errors import Error, NativeUnavailable

log = logging.getLogger("rankgroups")

_warned: set[str] = set()

# At import, so that it runs after the exit handlers that the program registers later.
atexit.register(exit.let_workers_settle)


def unsupported(backend: str) -> str | None:
    """Why the native engine does not build this backend, if it does not."""
    served = registry.backend_map(backend)
    if all(name == "gloo" or (kind, name) == ("cuda", "nccl") for kind, name in served.items()):
        return None
    return f"rankgroups builds gloo and NCCL, not {backend}"


def load(backends: Sequence[str]) -> list[str]:
    """Loads, and if need be compiles, the C++ for these backends. Returns any fallbacks."""
    for backend in backends:
        if reason := unsupported(backend):
            raise NativeUnavailable(f'{reason}; use engine="torch"')
    loader.load_host()
    uses_nccl = any("nccl" in registry.backend_map(backend).values() for backend in backends)
    reason = nccl.fallback_reason() if uses_nccl else None
    return [reason] if reason else []


def require_devices(settings: Settings) -> None:
    devices.require(settings.device)
    if any("nccl" in registry.backend_map(backend).values() for backend in settings.backends):
        devices.require(torch.device("cuda"))


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def native_engine(settings: Settings, communicators: Sequence[Communicator]) -> Engine:
    from rankgroups._engines.native import NativeEngine

    return NativeEngine(settings, communicators)


def terms(settings: Settings) -> list[tuple[str, str]]:
    overrides = sorted(settings.backend_by_label.items(), key=str)
    return [
        ("world_size", str(settings.world_size)),
        ("backend", settings.backend + "".join(f", {name} for {key}" for key, name in overrides)),
        ("bound to a device", str(settings.bound)),
        ("mixed", str(settings.single)),
        ("connect", settings.connect),
        ("TORCH_DISTRIBUTED_DEBUG is DETAIL", str(registry.debug_detail())),
    ]


def together(
    call: attempt.Call,
    world: World,
    engine: Engine,
    plan: _core.Plan,
    settings: Settings,
    clock: Clock,
) -> dict[str, Built]:
    """Checks in with the other members, and registers the groups if all of them commit."""
    call = replace(
        call,
        settings=[("engine", engine.name), *terms(settings), *engine.terms],
        leases=world.review_leases(),
    )
    check_in = attempt.CheckIn(call, world.meeting, engine, clock)
    built: dict[str, Built] = {}
    try:
        check_in.run(settings.timeout_for(settings.backend))
    except Error as error:
        # A stranded thread may hold the store's connection, and parting must not wait for it.
        if not error.retryable and world.parting is not None:
            world.parting.detach()
        raise
    finally:
        # Peers count on a commit, so it is honoured even on the way out with Ctrl-C.
        if check_in.epoch is not None:
            world.occurrences.commit(plan)
            world.calls += isinstance(call.members, int)
            built = engine.commit()
            if call.recurring:
                world.connect, world.share_device = settings.connect, settings.share_device
                _world.remember(world, check_in.epoch, engine.reads_store_later)
            elif engine.keeps_address:
                world.lease(check_in.epoch, (made.group for made in built.values()))
            clock.lap("register")
    return built


def alone(world: World, settings: Settings, communicators: Sequence[Communicator]) -> list[Built]:
    """Builds one-rank groups, which have nobody to check in with."""
    engine, meeting = native_engine(settings, communicators), world.meeting
    try:
        engine.prepare(meeting.whereabouts(engine.chooses_address).address)
        engine.connect(meeting.store, meeting.where, attempt.new_epoch(), [])
        return list(engine.commit().values())
    finally:
        engine.cancel()
