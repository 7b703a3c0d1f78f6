"""Routes torch's own calls through ours.

It imports no torch at its top, so that it can be used while an import of torch is finishing.
"""

from __future__ import annotations

import functools
import itertools
import multiprocessing.util
import os
import reprlib
import sys
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rankgroups._layout import environment
from rankgroups._torch import patches, patching
from rankgroups.errors import Error

_KEPT_CALLS = 10_000
_SWITCH = "RANKGROUPS_INSTALL"
_PATCHES = {
    "init_process_group": patches.init_process_group,
    "new_group": patches.new_group,
    "split_group": patches.split_group,
}


@dataclass(frozen=True)
class Routing:
    """One call to a function of torch's."""

    ranks: tuple[int, ...] | None
    backend: str
    #: The group's name, if the call was routed.
    name: str | None = None
    #: Why the call was left to torch, if it was.
    reason: str | None = None

    @property
    def routed(self) -> bool:
        return self.reason is None

    def __str__(self) -> str:
        ranks = "all ranks" if self.ranks is None else reprlib.repr(self.ranks)
        return f"{ranks} {self.backend}: {self.name or f'by torch; {self.reason}'}"


@dataclass(frozen=True)
class RoutingReport:
    installed: bool
    #: The latest calls to ``new_group`` that concern this rank: for its own groups, and all that
    #: were left to torch.
    calls: tuple[Routing, ...]
    #: How many calls were for other ranks' groups, and so cost nothing.
    skipped: int
    #: The latest call to ``init_process_group``.
    world: Routing | None = None
    #: The latest calls to ``split_group``.
    splits: tuple[Routing, ...] = ()

    def __str__(self) -> str:
        return self._text(lambda calls: list(map(str, calls)))

    def summary(self) -> str:
        """Counts, and each reason for leaving a call to torch once."""

        def reasons(calls: tuple[Routing, ...]) -> list[str]:
            counts = Counter(call.reason for call in calls if not call.routed)
            return [f"{count} by torch; {reason}" for reason, count in counts.items()]

        return self._text(reasons)

    def _text(self, details: Callable[[tuple[Routing, ...]], list[str]]) -> str:
        routed = sum(call.routed for call in self.calls)
        lines = [
            f"new_group: {routed} built by rankgroups, {self.skipped} skipped as a non-member, "
            f"{len(self.calls) - routed} left to torch",
            *(f"  {line}" for line in details(self.calls)),
        ]
        if self.splits:
            routed = sum(call.routed for call in self.splits)
            lines.append(f"split_group: {routed} routed, {len(self.splits) - routed} left to torch")
            lines += [f"  {line}" for line in details(self.splits)]
        if world := self.world:
            how = "built by rankgroups" if world.routed else f"left to torch; {world.reason}"
            lines.append(f"init_process_group: {world.backend} world {how}")
        return "\n".join(lines)


@functools.cache
def _routes() -> Any:
    from rankgroups._adapters import routes

    return routes


class _Router:
    def __init__(self) -> None:
        self.installed = False
        #: By function, the fields of each ``Routing``.
        self.calls: dict[str, deque[tuple[Any, ...]]] = {
            name: deque(maxlen=_KEPT_CALLS) for name in _PATCHES
        }
        self.skipped = 0
        self._knows_if_it_reports = False
        os.register_at_fork(after_in_child=self._forget_if_it_reports)

    def handler(self, function: str) -> patching.Handler:
        record = functools.partial(self._record, function)

        def handle(arguments: dict[str, Any], stock: Callable[[], Any]) -> Any:
            if patches.this_thread.unrouted:
                return stock()
            try:
                return getattr(_routes(), function)(arguments, stock, record)
            except Error as error:
                _routes().add_torchs_class(error)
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
    worlds, groups, splits = (
        tuple(itertools.starmap(Routing, list(calls))) for calls in _router.calls.values()
    )
    return RoutingReport(
        _router.installed, groups, _router.skipped, worlds[-1] if worlds else None, splits
    )
