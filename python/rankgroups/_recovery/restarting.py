"""Runs a function again, in the same process, after a peer has failed."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist
from torch.distributed import ProcessGroup

from rankgroups import _core
from rankgroups._calls import world as worlds
from rankgroups._calls.world import World
from rankgroups._core import Clock
from rankgroups._groups import ending, records
from rankgroups._layout import values
from rankgroups._recovery import confirming, links, startup
from rankgroups._recovery.interrupts import Interrupt, Target
from rankgroups._torch import leftovers, registry
from rankgroups.errors import Error, LayoutError, PeerFailed, StartupTimeout

Result = TypeVar("Result")

_log = logging.getLogger("rankgroups")
#: torch must not end the process, nor abort a kernel before the function has been interrupted.
_OVERRIDES = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}
#: gloo's errors have no class of their own, and the checkpointer's hold only their texts.
_FROM_A_GROUP = ("/gloo/", "has been aborted")


class _Attempt(links.Watcher):
    """One run of the function, and the watch on the world that it makes."""

    def __init__(self, timeout: timedelta, target: Target) -> None:
        super().__init__(None, timeout)
        self.target = target
        self._links: links.Links | None = None

    def watch(self, world: World) -> None:
        self._links = links.among(world, None)
        self._links.watchers.append(self)
        # All ranks have only just made the world, so one that does not come is not merely slow.
        self._links.watch(Clock(max(self.timeout.total_seconds(), _core.seconds("connect_store"))))

    def act(self, failure: PeerFailed) -> None:
        # What an aborted kernel leaves is garbage, so the exception has to come first. On gloo
        # operations raise, which lets the function clean up in peace.
        on_nccl = any(records.comm_of(g) or not records.is_ours(g) for g in self.groups())
        if on_nccl:
            self.target.interrupt()
        threading.Thread(target=self._insist, args=(on_nccl,), daemon=True).start()
        super().act(failure)

    def _insist(self, at_once: bool) -> None:
        time.sleep(0 if at_once else _core.seconds("together"))
        self.target.insist()

    def before_abort(self, groups: list[ProcessGroup]) -> None:
        """The program's own abort leaves garbage too."""
        native = self._links.native if self._links else None
        if native is None or all(map(registry.is_between_jobs, groups)):
            return
        native.report("has aborted its groups")
        if not self.target.is_this_thread:
            self.target.interrupt()
        elif sys.exc_info()[1] is None:
            raise Interrupt

    def before_destroy(self) -> None:
        assert self._links is not None
        if (error := sys.exc_info()[1]) is None:
            self.finish()
        else:
            # Otherwise NCCL would wait for operations that cannot finish.
            self._links.unwatch(self, error)
            ending.abort(worlds.current(), registry.jobs_groups(), Error("this rank has failed"))

    def finish(self) -> None:
        world = worlds.current()
        if world and self._links is not None and self in self._links.watchers:
            clock = Clock(world.startup_timeout.total_seconds())
            confirming.confirm(self._links, registry.jobs_groups(), clock)
            self._links.unwatch(self, None)

    def cause_of(self, error: BaseException) -> Error | None:
        """Tells the peers. Returns why the function is to run again, if it is."""
        verdict = None
        if self._links is not None:
            self._links.unwatch(self, error)
            if native := self._links.latest:
                native.await_end(_core.seconds("linger"))
                verdict = links.failure_of(native)
            self._links.require_alive()
        if any(isinstance(each, KeyboardInterrupt | SystemExit) for each in _chain(error)):
            return None
        if (verdict and verdict.is_dead) or any(map(_is_from_a_group, _chain(error))):
            return verdict or Error(f"{type(error).__name__}: {error}")
        return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _is_from_a_group(error: BaseException) -> bool:
    if isinstance(error, Error):
        return isinstance(error, PeerFailed | StartupTimeout)
    return isinstance(error, Interrupt | dist.DistError) or any(
        text in str(error) for text in _FROM_A_GROUP
    )


def run(function: Callable[[], Result], attempts: int, timeout: timedelta) -> Result:
    if startup.on_new_world or dist.is_initialized():
        raise LayoutError(
            "a restartable function must make the default process group itself; call it before "
            "init_process_group, and not inside another"
        )
    given = dict(os.environ)
    causes: list[Error] = []
    try:
        while True:
            _set_environment(given | _OVERRIDES)
            confirmations = confirming.count
            outcome = _try(function, timeout)
            if not isinstance(outcome, Error):
                return outcome[0]
            causes = [*(causes if confirming.count == confirmations else ()), outcome]
            if len(causes) >= attempts:
                raise _gave_up(causes)
            _log.warning("starting again, since %s", values.first_line(outcome))
            leftovers.forget_world()
    finally:
        for name in _OVERRIDES:
            os.environ.pop(name, None)
        os.environ.update({name: given[name] for name in _OVERRIDES if name in given})


def _try(function: Callable[[], Result], timeout: timedelta) -> tuple[Result] | Error:
    attempt = _Attempt(timeout, Target(sys._getframe()))  # noqa: SLF001
    try:
        try:
            startup.on_new_world.append(attempt.watch)
            result = function()
            attempt.finish()
        finally:
            attempt.target.close()
    except BaseException as error:
        # The interrupt may have come just before the first try.
        attempt.target.close()
        startup.on_new_world.clear()
        try:
            cause = attempt.cause_of(error)
        finally:
            _end_world()
        if cause is not None:
            return cause
        if isinstance(error, Interrupt):
            raise next(
                e for e in _chain(error) if isinstance(e, KeyboardInterrupt | SystemExit)
            ) from None
        raise
    finally:
        startup.on_new_world.clear()
    return (result,)


def _end_world() -> None:
    if world := worlds.current():
        world.store_keeper.cancel()
        with contextlib.suppress(Error):
            ending.abort(world, registry.all_groups(), Error("its restartable function has failed"))
        dist.destroy_process_group()


def _set_environment(wanted: dict[str, str]) -> None:
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted.items() - os.environ.items())


def _gave_up(causes: list[Error]) -> PeerFailed:
    lines = [f"attempt {n}: {cause}".replace("\n", "\n  ") for n, cause in enumerate(causes, 1)]
    headline = f"the function has failed {len(causes)} times since its last confirm."
    error = PeerFailed("\n  ".join([headline, *lines]))
    if isinstance(causes[-1], PeerFailed):
        vars(error).update(vars(causes[-1]))
    return error
