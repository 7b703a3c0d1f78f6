"""Python code on native threads, which the caller does not wait for beyond a deadline."""

import logging
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from rankgroups import _core

Result = TypeVar("Result")

_logger = logging.getLogger("rankgroups")


class NoAnswer(Exception):
    """The function had not returned by the deadline."""


def by_deadline(
    function: Callable[[], Result],
    clock: _core.Clock,
    needs_its_thread: Callable[[Result], bool] = lambda _: False,
) -> Result:
    """Resolvers and a stopped server block without regard to signals or deadlines."""
    results: list[Result] = []
    errors: list[Exception] = []

    def work() -> bool:
        try:
            results.append(function())
        except Exception as error:
            errors.append(error)
        forget([threading.get_ident()])
        return any(map(needs_its_thread, results))

    limit, poll = clock.timeout + _core.seconds("past_deadline"), _core.seconds("signal_poll")
    clock.watch(True)
    try:
        thread = _core.Background(work)
        while not thread.wait(poll) and clock.now() < limit:
            pass
    finally:
        clock.watch(False)
    if not results:
        raise errors.pop() if errors else NoAnswer
    return results[0]


def warn(message: str) -> None:
    """The driver calls this, on a thread of its own."""
    try:
        _logger.warning("%s", message)
    finally:
        forget([threading.get_ident()])


def forget(threads: Iterable[int]) -> None:
    """Logging lists a native thread for good, and a program that joins every listed one fails."""
    names = vars(threading)
    for thread in threads:
        if isinstance(names["_active"].get(thread), names["_DummyThread"]):
            names["_active"].pop(thread, None)
