"""``restartable``: a program whose start-up can run twice survives the loss of a rank."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar, overload

from rankgroups._adapters import routing
from rankgroups._api.recovery import silence
from rankgroups._layout import values
from rankgroups._recovery import restarting
from rankgroups.errors import LayoutError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@overload
def restartable(function: Callable[Arguments, Result], /) -> Callable[Arguments, Result]: ...
@overload
def restartable(
    *, attempts: int = 3, watch: values.Seconds = 60
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]: ...
def restartable(
    function: Callable[..., object] | None = None,
    /,
    *,
    attempts: int = 3,
    watch: values.Seconds = 60,
) -> Callable[..., object]:
    """Runs a function again in the same process after a peer has failed. A new process that takes
    the failed one's rank just runs the program.

    The function makes the default group, and restores its own state. Routing is switched on.

    Args:
        attempts: How many failures since the last ``confirm`` make it give up.
        watch: For how long a rank may be silent before it counts as dead.
    """
    if type(attempts) is not int or attempts < 1:
        raise LayoutError(f"attempts is {attempts!r}; pass a whole number from 1 up")
    timeout = silence(watch, "watch")
    if function is None:
        return functools.partial(restartable, attempts=attempts, watch=watch)
    if not callable(function):
        raise LayoutError(f"restartable got {function!r}; pass attempts= and watch= by name")

    @functools.wraps(function)
    def run(*args: object, **kwargs: object) -> object:
        routing.install()
        return restarting.run(functools.partial(function, *args, **kwargs), attempts, timeout)

    return run
