"""Gives a routed call's error the class that torch would raise, beside its own."""

import functools
from typing import Any, cast

import torch.distributed as dist

from rankgroups.errors import Error


def add_torchs_class(error: Error) -> None:
    torchs = getattr(dist, error.torch_class)
    # A routed call may run inside another, from a signal handler.
    if not isinstance(error, dist.DistError):
        error.__class__ = _both(cast(Any, type(error)), torchs)


@functools.cache
def _both(ours: type[Error], torchs: type[Exception]) -> type[Error]:
    def __reduce__(error: Error) -> tuple[Any, ...]:
        return _unpickled, (ours, error.args, vars(error))

    members = {"__module__": ours.__module__, "__reduce__": __reduce__}
    return type(ours.__name__, (ours, torchs), members)


def _unpickled(ours: type[Error], arguments: tuple[Any, ...], state: dict[str, Any]) -> Error:
    error = ours(*arguments)
    vars(error).update(state)
    add_torchs_class(error)
    return error
