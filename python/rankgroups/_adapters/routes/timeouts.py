"""How long a routed call waits for its members."""

from datetime import timedelta

from rankgroups._calls.world import World
from rankgroups._layout import environment
from rankgroups._torch import features


def for_init(world: World, backend: str, startup_timeout: timedelta) -> timedelta | None:
    """Returns NCCL's own deadline, since torch lets its init take as long as it needs."""
    if not features.uses_nccl(backend):
        return None
    own = world.startup_timeout if world.has_own_startup_timeout else None
    usual = max(features.default_timeout(backend), startup_timeout)
    return environment.startup_timeout() or own or usual


def for_members(world: World, timeout: timedelta | None, backend: str) -> timedelta:
    """Under torch, only a gloo group that connects at once gives up after the call's ``timeout``.
    Without one it has the backend's default, however short the world's.
    """
    usual = world.startup_timeout
    if not world.has_own_startup_timeout:
        usual = max(usual, features.default_timeout(backend))
    if timeout is None:
        return usual
    is_bounded = not (features.uses_nccl(backend) or environment.is_on("TORCH_GLOO_LAZY_INIT"))
    return environment.startup_timeout() or (timeout if is_bounded else max(timeout, usual))
