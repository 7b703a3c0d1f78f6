"""Warnings from a call that is under way."""

import logging

from rankgroups._runtime import threads

_PATIENCE_SECONDS = 0.1

_logger = logging.getLogger("rankgroups")


def warn(message: str) -> None:
    """On a thread of its own: the program's handlers may block, and peers wait for this rank."""
    threads.start(lambda: _logger.warning("%s", message)).acquire(timeout=_PATIENCE_SECONDS)
