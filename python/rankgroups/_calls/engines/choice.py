"""Which engine builds a call's groups, and loading what it needs."""

import warnings
from collections.abc import Sequence

import torch

from rankgroups import _core
from rankgroups._build import loader
from rankgroups._calls.engines import nccl
from rankgroups._calls.requests import Options
from rankgroups._calls.world import World
from rankgroups._torch import devices, features, private
from rankgroups.errors import LayoutError, NativeUnavailable

_warned: set[str] = set()


def unsupported(backend: str) -> str | None:
    """Why the native engine does not build this backend, if it does not."""
    if not _is_ours(backend):
        return f"rankgroups builds gloo and NCCL, not {backend}"
    if name := features.replaced_library(backend):
        return f"the program has registered its own {name} backend"
    return None


@features.cached
def _is_ours(backend: str) -> bool:
    served = features.backend_map(backend).items()
    return all(name == "gloo" or (kind, name) == ("cuda", "nccl") for kind, name in served)


def load(backends: Sequence[str]) -> list[str]:
    """Loads, and if need be compiles, the C++ for these backends. Returns any fallbacks."""
    for backend in backends:
        if reason := unsupported(backend):
            raise NativeUnavailable(f'{reason}; use engine="torch"')
    private.require_native_names()
    loader.load_host()
    reason = nccl.fallback_reason() if features.uses_nccl(*backends) else None
    return [reason] if reason else []


_load_once = features.cached(load)


def choose(world: World, options: Options) -> tuple[str, list[str]]:
    """Returns the engine's name, and the reasons for any fallback."""
    asked, backends, ignored = options.engine, options.backends, []
    devices.require(options.device)
    if features.uses_nccl(*backends):
        devices.require(torch.device("cuda"))
        if options.settings.lazy:
            ignored.append("the torch engine has no lazy communicators")
        if options.settings.share:
            ignored.append("the torch engine shares no communicators")
        if reason := forbids_fresh_inits():
            _require_splits(world, options)
            return "torch", [f"{reason}, so torch splits the groups from the world", *ignored]
    if asked == "torch":
        return asked, ignored
    try:
        return "native", _load_once(backends)
    except NativeUnavailable as error:
        if asked == "native":
            raise
        if reason := next(filter(None, map(unsupported, backends)), None):
            return "torch", [reason]
        warn_once(f"{error}\nUsing the slower torch engine until then.")
        return "torch", [str(error), *ignored]


def forbids_fresh_inits() -> str | None:
    """Why NCCL communicators must be split from the world's, if they must."""
    if not _core.getenv("NCCL_COMM_ID"):
        return None
    return "NCCL_COMM_ID gives every new communicator one address"


def _require_splits(world: World, options: Options) -> None:
    """Only the torch engine splits, and only from a bound NCCL world that has connected."""
    can_split = options.bound and features.uses_nccl(
        world.backend if world.exists else options.backend
    )
    if world.exists and (world.bound_device is None or world.is_lazy):
        can_split = False
    if options.engine == "native" or not can_split:
        raise LayoutError(
            f"NCCL_COMM_ID is {_core.getenv('NCCL_COMM_ID')!r}, so every new communicator has one "
            "address, where groups could reach each other's members; unset it, since the ids pass "
            "through the store anyway"
        )


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)
