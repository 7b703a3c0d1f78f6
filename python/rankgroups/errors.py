"""The errors that rankgroups raises."""

from collections.abc import Iterable
from typing import TypeVar

_Error = TypeVar("_Error", bound="Error")


class Error(RuntimeError):
    """The base of every rankgroups error.

    ``retryable`` is true if the call left nothing behind, so that this process may make it again.
    """

    retryable: bool = True
    #: What is printed in its place if it is not caught, where another rank prints it in full.
    brief: str | None = None
    #: The class in ``torch.distributed`` that it also has, if the call was routed.
    torch_class: str = "DistStoreError"

    def like(self: _Error, torch_class: str) -> _Error:
        self.torch_class = torch_class
        return self


class LayoutError(Error, ValueError):
    """A layout or another argument is wrong."""


class PlanMismatch(Error):
    """The members of a call disagree on what to build, or on who is who."""


class StartupTimeout(Error):
    """The deadline passed. ``missing_ranks`` are the global ranks at fault, ascending, and
    ``missing_hosts`` has those of them whose host is known, by its name.
    """

    def __init__(self, message: str, missing_ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing_hosts: dict[str, list[int]] = {}
        self.missing_ranks = sorted(missing_ranks)


class PeerFailed(Error):
    """A member, or the store, failed during the call. One that comes from ``watch`` or ``confirm``
    has the ``rank``, ``host`` and ``pid`` at fault, and says whether that process ``is_dead``.
    """

    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    is_dead: bool = False


class NativeUnavailable(Error):
    """The C++ extension cannot be compiled or loaded for this torch, or lacks this device."""
