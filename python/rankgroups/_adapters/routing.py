"""Routes torch's own calls through ours.

It imports no torch at its top, so that it can be used while an import of torch is finishing.
"""

from __future__ import annotations

import functools
import itertools
import multiprocessing.util
import os
import sys
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rankgroups._layout import environment
from rankgroups._torch import patches, patching
from rankgroups.errors import Error

if TYPE_CHECKING:
    from rankgroups._adapters.routed_calls import RoutingReport
    from rankgroups._adapters.routes import Shortcut

_KEPT_CALLS = 10_000
_SWITCH = "RANKGROUPS_INSTALL"
_PATCHES = {
    "init_process_group": patches.init_process_group,
    "new_group": patches.new_group,
    "split_group": patches.split_group,
}


@functools.cache
def _route(function: str) -> Callable[..., Any]:
    """Imports each at its first call, since many programs never split a group."""
    if function == "split_group":
        from rankgroups._adapters.routes.split import split_group

        return split_group
    from rankgroups._adapters import routes

    return routes.new_group if function == "new_group" else routes.init_process_group


class _Router:
    def __init__(self) -> None:
        self.installed = False
        #: By function, the fields of each ``Routing``.
        self.calls: dict[str, deque[tuple[Any, ...]]] = {
            name: deque(maxlen=_KEPT_CALLS) for name in _PATCHES
        }
        self.skipped = 0
        #: It takes over from the first call of a non-member's.
        self.shortcut: Shortcut | None = None
        self._knows_if_it_reports = False
        os.register_at_fork(after_in_child=self._forget_if_it_reports)

    def handler(self, function: str) -> patching.Handler:
        record = functools.partial(self._record, function)

        def handle(arguments: dict[str, Any], stock: Callable[[], Any]) -> Any:
            if patches.this_thread.unrouted:
                return stock()
            try:
                return _route(function)(arguments, stock, record)
            except Error as error:
                from rankgroups._adapters.routes import add_torchs_class

                add_torchs_class(error)
                raise
            finally:
                if not self._knows_if_it_reports:
                    self._report_at_exit()

        return handle

    def _record(self, function: str, *call: Any) -> None:
        if call:
            self.calls[function].append(call)
        else:
            self.skipped += 1
            if self.shortcut is None:
                from rankgroups._adapters.routes import Shortcut

                self.shortcut = Shortcut()
            patches.new_group.put_first(self.shortcut.answer)

    def _forget_if_it_reports(self) -> None:
        self._knows_if_it_reports = False

    def _report_at_exit(self) -> None:
        """All ranks take the same paths, so rank 0 speaks for the job."""
        dist = sys.modules["torch.distributed"]
        if not environment.reports():
            self._knows_if_it_reports = True
        elif dist.is_initialized() and dist.get_rank() == 0:
            self._knows_if_it_reports, size = True, dist.get_world_size()

            def report() -> None:
                sys.stderr.write(
                    f"rankgroups, as rank 0 of {size} saw the job:\n{routing_report().summary()}\n"
                )

            # Unlike atexit, this also runs in a process that multiprocessing has forked.
            multiprocessing.util.Finalize(None, report, exitpriority=0)


_router = _Router()


def switch_on() -> None:
    """What ``RANKGROUPS_INSTALL=1`` does once torch has been imported. It loads nothing yet."""
    for function, patch in _PATCHES.items():
        # A torch that lacks one of the others has no such calls to route.
        if function == "new_group" or patch.original() is not None:
            patch.apply(_router.handler(function))
    _router.installed = True


def install() -> None:
    """Routes ``init_process_group``, ``new_group`` and ``split_group``, however they were imported,
    in this process and in those that it starts.

    Call it on every rank, at the same point. It raises ``NativeUnavailable`` rather than fall
    back: a rank that stayed with torch could not meet peers that did not.
    """
    from rankgroups._adapters import routes

    routes.load()
    switch_on()
    os.environ[_SWITCH] = "1"


def uninstall() -> None:
    """Gives the calls back to torch. The groups made so far stay usable."""
    for patch in _PATCHES.values():
        patch.leave_to_torch()
    os.environ.pop(_SWITCH, None)
    _router.installed = False


def routing_report() -> RoutingReport:
    """What has been routed, what has not, and why."""
    from rankgroups._adapters.routed_calls import Routing, RoutingReport

    worlds, groups, splits = (
        tuple(itertools.starmap(Routing, list(calls))) for calls in _router.calls.values()
    )
    skipped = _router.skipped + (_router.shortcut.count if _router.shortcut else 0)
    return RoutingReport(_router.installed, groups, skipped, worlds[-1] if worlds else None, splits)
