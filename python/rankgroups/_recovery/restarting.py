"""Runs a function again, in the same process, after a peer has failed."""

import contextlib
import gc
import logging
import math
import os
import re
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
from rankgroups._calls.result import Result as Made
from rankgroups._calls.world import World
from rankgroups._core import Clock
from rankgroups._groups import ending
from rankgroups._layout import values
from rankgroups._recovery import confirming, links, startup
from rankgroups._recovery.interrupts import Interrupt, Target
from rankgroups._torch import features, leftovers, registry
from rankgroups.errors import Error, LayoutError, PeerFailed, StartupTimeout

Result = TypeVar("Result")

_log = logging.getLogger("rankgroups")
#: torch must not end the process, nor abort a kernel before the function has been interrupted.
_OVERRIDES = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0"}
#: gloo's errors have no class of their own, and the checkpointer's hold only their texts.
_FROM_A_GROUP = re.compile(r"gloo/transport/\w+/\w+\.cc|has been aborted(, since|; call)")


class _Attempt(links.Watcher):
    """One run of the function, and the watch on the world that it makes."""

    def __init__(self, timeout: timedelta, target: Target) -> None:
        super().__init__(None, timeout)
        self.target = target
        #: It holds the world, so that the links outlast a destroy.
        self._world: World | None = None
        self._links: links.Links | None = None
        self._has_failed_group = self._is_aborting = False
        #: The exceptions that have been in flight as the function was cleaning up.
        self._seen: list[BaseException] = []

    def make_world(self, world: World, make: Callable[[], Made]) -> Made:
        if self._world is not None:
            raise LayoutError(
                "a restartable function may make only one default group, since a new process's "
                "first would meet the others' second; make each in a function of its own"
            )
        made = make()
        if made.verdict is not None and made.verdict.resumption is not None:
            world.session.close()
            time.sleep(_core.seconds("grace"))
            raise PeerFailed("the other ranks are in a resume, and have yet to start again")
        self._world, self._links = world, links.among(world, None)
        self._links.watchers.append(self)
        # All ranks have only just made the world, so one that does not come is not merely slow.
        self._links.watch(Clock(max(self.timeout.total_seconds(), _core.seconds("connect_store"))))
        return made

    def act(self, failure: PeerFailed) -> None:
        # What an aborted kernel leaves is garbage, so the exception has to come first. On gloo
        # operations raise, which lets the function clean up in peace.
        self._is_aborting, at_once = True, bool(_on_nccl(self.groups()))
        if at_once:
            self.target.interrupt()
        threading.Thread(target=self._insist, args=(at_once,), daemon=True).start()
        super().act(failure)

    def _insist(self, at_once: bool) -> None:
        time.sleep(0 if at_once else _core.seconds("together"))
        self.target.insist()

    def in_flight(self) -> BaseException | None:
        if error := super().in_flight():
            self._seen.append(error)
            self._has_failed_group |= any(map(ending.has_failed, self.groups()))
        return error

    def before_abort(self, groups: list[ProcessGroup], cause: Error | None) -> None:
        """An abort of the program's own, or of another watch's, leaves garbage too."""
        native = self._links.native if self._links else None
        matters = _on_nccl(groups) or not all(map(registry.is_between_jobs, groups))
        if native is None or self._is_aborting or not matters:
            return
        error = self.in_flight() if self.target.is_this_thread else None
        if error is not None and self._links is not None:
            self._links.report(error)
        native.report(f"has aborted groups, since {cause}" if cause else "has aborted its groups")
        if not self.target.is_this_thread:
            self.target.interrupt()
        elif error is None:
            raise Interrupt

    def before_destroy(self) -> bool:
        if self.in_flight() is None:
            self.finish()
            return False
        # The function may yet handle that exception, so its peers are told or asked only when it
        # ends. NCCL's destroy would wait for them.
        on_nccl = _on_nccl(self.groups())
        has_ended = confirming.await_devices(on_nccl, Clock(self.timeout.total_seconds()))
        if not has_ended or any(map(ending.has_failed, on_nccl)):
            ending.announce_abort(on_nccl, None)
        self._is_aborting = True
        ending.abort(self._world, on_nccl, Error("its function is ending"))
        return True

    def finish(self) -> None:
        if self._links is not None and self in self._links.watchers:
            groups = [*self.groups(), *_on_nccl(registry.all_groups())]
            # Another rank may be saving for long, and the watch shows that it lives.
            confirming.confirm(self._links, groups, Clock(math.inf))
            self._links.unwatch(self, None)

    def judge(self, error: BaseException) -> tuple[bool, BaseException]:
        """Tells the peers. Returns whether to start again, and why; or else what to raise."""
        self._has_failed_group |= not self._seen and any(map(ending.has_failed, self.groups()))
        chain, verdict = list(self._chain(error)), None
        own = [each for each in chain if not self._is_from_a_group(each)]
        is_effect = any(self._is_from_a_group(each) for each in chain if each is not error)
        # The interrupt may have cut short the handling of the function's own exception.
        if isinstance(error, Interrupt) and not is_effect:
            error = next((each for each in own if each in self._seen), error)
        is_effect |= self._is_from_a_group(error)
        if self._links is not None:
            self._links.report(error, is_effect)
            self._links.unwatch(self, None)
            if native := self._links.latest:
                native.await_end(_core.seconds("linger"))
                verdict = links.failure_of(native)
            self._links.require_alive()
        for each in own:
            if isinstance(each, KeyboardInterrupt | SystemExit):
                return False, each if isinstance(error, Interrupt) else error
        if is_effect or (verdict and verdict.is_dead):
            return True, verdict or Error(f"{type(error).__name__}: {error}")
        return False, error

    def end(self) -> None:
        """Aborts and destroys what is left of the world."""
        self._world = None
        if world := worlds.current():
            world.store_keeper.cancel()
            with contextlib.suppress(Error):
                ending.abort(world, registry.all_groups(), Error("its function has failed"))
            groups = registry.all_groups()
            dist.destroy_process_group()
            links.destroyed_by_restart.update(groups)

    def _chain(self, error: BaseException | None) -> Iterator[BaseException]:
        seen = {id(self.outer)}
        while error is not None and id(error) not in seen:
            seen.add(id(error))
            yield error
            error = error.__cause__ or error.__context__

    def _is_from_a_group(self, error: BaseException) -> bool:
        if isinstance(error, Error):
            return isinstance(error, PeerFailed | StartupTimeout)
        if type(error) is RuntimeError or type(error).__name__ == "CheckpointException":
            return self._has_failed_group or bool(_FROM_A_GROUP.search(str(error)))
        return isinstance(error, Interrupt | dist.DistError)


def _on_nccl(groups: list[ProcessGroup]) -> list[ProcessGroup]:
    return [group for group in groups if features.uses_nccl(registry.backend_of(group))]


def run(function: Callable[[], Result], attempts: int, timeout: timedelta) -> Result:
    if startup.around_new_world or dist.is_initialized():
        raise LayoutError(
            "a restartable function must make the default process group itself; call it before "
            "init_process_group, and not inside another"
        )
    given = dict(os.environ)
    causes: list[Error] = []
    # Each restart collects the last attempt's garbage, and need not search older objects for it.
    if freezes := not gc.get_freeze_count():
        gc.freeze()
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
        if freezes:
            gc.unfreeze()
        for name in _OVERRIDES:
            os.environ.pop(name, None)
        os.environ.update({name: given[name] for name in _OVERRIDES if name in given})


def _try(function: Callable[[], Result], timeout: timedelta) -> tuple[Result] | Error:
    attempt = _Attempt(timeout, Target(sys._getframe()))  # noqa: SLF001
    try:
        try:
            startup.around_new_world.append(attempt.make_world)
            result = function()
            attempt.finish()
        finally:
            attempt.target.close()
    except BaseException as error:
        # The interrupt may have come just before the first try.
        attempt.target.close()
        startup.around_new_world.clear()
        try:
            starts_again, cause = attempt.judge(error)
        finally:
            attempt.end()
        if starts_again:
            assert isinstance(cause, Error)
            return cause
        if cause is error:
            raise
        raise cause from None
    finally:
        startup.around_new_world.clear()
    return (result,)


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
