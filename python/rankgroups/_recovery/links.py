"""A rank's connections to a few of its peers, over which members watch each other and confirm.

The Rust driver serves them on a thread. Here they are opened, and their news is acted on.
"""

import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist
from torch.distributed import ProcessGroup

from rankgroups import _core
from rankgroups._build import loader
from rankgroups._calls import aborts, arguments, background, pipeline
from rankgroups._calls import world as worlds
from rankgroups._calls.aborts import AbortCheck
from rankgroups._calls.requests import Members, RollCall
from rankgroups._calls.world import World
from rankgroups._core import Clock
from rankgroups._groups import ending, records
from rankgroups._layout import environment, values
from rankgroups._torch import features, patches, registry
from rankgroups.errors import Error, PeerFailed

Answer = TypeVar("Answer")

_log = logging.getLogger("rankgroups")


class Watcher:
    """What one call to ``watch`` asks of one set of links."""

    def __init__(self, groups: Iterable[ProcessGroup] | None, timeout: timedelta) -> None:
        self._groups = None if groups is None else weakref.WeakSet(groups)
        self.timeout = timeout
        self.failure: PeerFailed | None = None
        #: What the program was handling already as the watch began.
        self.outer = sys.exc_info()[1]

    def in_flight(self) -> BaseException | None:
        """The exception with which this thread may be leaving the watch."""
        error = sys.exc_info()[1]
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        return None if error is self.outer or is_clean_exit else error

    def groups(self) -> list[ProcessGroup]:
        if self._groups is None:
            return registry.jobs_groups()
        return [group for group in registry.all_groups() if group in self._groups]

    def act(self, failure: PeerFailed) -> None:
        """Runs on a thread of its own."""
        self.failure, groups = failure, self.groups()
        aborts.count(dist.group.WORLD in groups, failure)
        ending.abort(worlds.current(), groups, failure)

    def before_abort(self, groups: list[ProcessGroup], cause: Error | None) -> None:
        """Runs before any groups are aborted."""

    def before_destroy(self) -> bool:
        """Runs before the program destroys its world. Returns whether the watch is to go on."""
        return False


def failure_of(native: _core.Links) -> PeerFailed | None:
    if (found := native.failure) is None:
        return None
    error = PeerFailed(found[0])
    error.rank, error.host, error.pid, error.is_dead = found[1:]
    return error


class Links:
    """Those among one set of members. They stay closed after a failure until ``carry_on``."""

    def __init__(self, world: World, members: Members) -> None:
        self._world, self._members, self._pid = weakref.ref(world), members, os.getpid()
        self._rank = world.rank
        self.native: _core.Links | None = None
        self.watchers: list[Watcher] = []
        #: The latest that were open.
        self.latest: _core.Links | None = None
        #: Held to act on a failure, and to give up the connections that it has come from.
        self._acting = threading.RLock()
        self._has_thread = False

    def covers(self, group: ProcessGroup) -> bool:
        """Whether the group has exactly these members, and is watched if any is."""
        if (world := self._world()) is None or world is not records.world_of(group):
            return False
        if self._members is None:
            has_members = world.is_between_jobs or group is dist.group.WORLD
        else:
            has_members = tuple(sorted(registry.ranks_of(group))) == self._members
        if not (has_members and self.watchers):
            return has_members
        return any(group in each.groups() for each in self.watchers)

    def open(self, subject: str, clock: Clock) -> _core.Links:
        """All members call it. It does nothing if they are open."""
        if self.native is not None:
            return self.native
        self.require_alive()
        world, check = self._world(), AbortCheck(subject)
        assert world is not None
        members = self._members or range(world.size)
        address = world.session.listening_address(environment.first_gloo_interface())
        listener = _core.WatchListener(
            world.rank, world.host, address or _core.torchs_address() or "127.0.0.1"
        )
        series = f"links-{_core.group_name(self._members, 0)}" if self._members else "links"
        store = world.store_for(series)
        peers = [str(members[i]) for i in _core.dialled(members.index(world.rank), len(members))]

        def in_store(request: Callable[[], Answer]) -> Answer:
            try:
                return background.by_deadline(request, clock)
            except (background.NoAnswer, dist.DistError) as error:
                where = world.connection.where
                raise PeerFailed(
                    f"rank {world.rank} lost the store at {where} in {subject}"
                ) from error

        def publish() -> bytes:
            store.set(str(world.rank), listener.address)  # type: ignore[arg-type]
            # The write waits for no answer, and the roll call may go to another store.
            return store.get(str(world.rank))

        in_store(publish)
        left = arguments.time_left(clock)
        pipeline.roll_call(world, RollCall(subject, left, self._members, series), check)
        native = listener.start(in_store(lambda: store.multi_get(peers) if peers else []), clock)
        try:
            native.begin()
            agree(native, clock)
            in_store(lambda: store.delete_key(str(world.rank)))
        except BaseException:
            native.leave()
            raise
        self.native, self.latest, self._has_thread = native, native, False
        weakref.finalize(world, self._leave, native).atexit = False
        return native

    def watch(self, clock: Clock) -> None:
        """Starts to act for the ``watchers``, or takes a change in them."""
        native = self.open("watch", clock)
        native.set_timeout(min(each.timeout for each in self.watchers))
        if not self._has_thread:
            self._has_thread = True
            _core.Background(lambda: self._await_failure(native))

    def carry_on(self, clock: Clock) -> None:
        if self.watchers:
            self.watch(clock)

    def unwatch(self, watcher: Watcher, error: BaseException | None) -> None:
        """With an ``error`` in flight, the peers are told that this rank has failed."""
        if watcher in self.watchers:
            self.watchers.remove(watcher)
            if error is not None:
                # So that a restartable function knows it for its own.
                for other in self.watchers:
                    other.in_flight()
                self.report(error)
            if not self.watchers:
                self.close()
            elif self.native is not None:
                self.native.set_timeout(min(each.timeout for each in self.watchers))

    def report(self, error: BaseException, is_effect: bool = False) -> None:
        """An error that another member may have caused waits longer for that one to say so."""
        if self.native is not None and self._pid == os.getpid():
            text = f"has raised {type(error).__name__}: {values.first_line(error)}"
            self.native.report(text, _core.seconds("together") if is_effect else 0)

    def close(self) -> None:
        """A report that is yet to be announced still will be."""
        with self._acting:
            native, self.native = self.native, None
        if native is not None:
            self._leave(native)

    def require_alive(self) -> None:
        error = self.latest and failure_of(self.latest)
        if error and error.is_dead and error.rank == self._rank:
            error.args = (f"this process has been declared dead, and cannot come back: {error}",)
            error.retryable = False
            raise error

    def _leave(self, native: _core.Links) -> None:
        if self._pid == os.getpid():
            native.leave()

    def _await_failure(self, native: _core.Links) -> bool:
        try:
            while not native.await_end(_core.seconds("heartbeat")):
                self._report_failed_operations(native)
            with self._acting:
                if (failure := failure_of(native)) and self.native is native:
                    try:
                        _log.warning("aborting, since %s", failure, extra={"failure": failure})
                    finally:
                        # The program's handler may raise.
                        for watcher in list(self.watchers):
                            watcher.act(failure)
        except Error as error:
            _log.error("%s", error)
        finally:
            background.forget([threading.get_ident()])
        return False

    def _report_failed_operations(self, native: _core.Links) -> None:
        """An NCCL operation that has timed out raises nowhere, and may hold its GPU for ever."""
        for watcher in list(self.watchers):
            for group in watcher.groups():
                is_on_nccl = features.uses_nccl(registry.backend_of(group))
                is_aborted = records.is_suspended(group) or group in ending.aborted_foreign
                if is_on_nccl and not is_aborted and ending.has_failed(group):
                    report_failed(native, group)


def report_failed(native: _core.Links, group: ProcessGroup) -> None:
    native.report(f"has had an operation of {records.title(group)} fail or be aborted")


def agree(native: _core.Links, clock: Clock, is_ready: Callable[[], bool] = lambda: True) -> None:
    """Ends a confirmation that has begun. ``is_ready`` may wait for a moment."""
    poll, has_said_so = _core.seconds("signal_poll"), False
    while True:
        if not has_said_so and (has_said_so := is_ready()):
            native.be_ready()
        if native.await_confirmation(poll if has_said_so else 0):
            break
        if clock.now() >= clock.timeout:
            native.give_up()
    if not native.is_confirmed:
        raise failure_of(native) or Error("the watch was stopped during confirm")


_all: weakref.WeakKeyDictionary[World, dict[Members, Links]] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_all.clear)
#: A framework that resets its globals destroys these again.
destroyed_by_restart: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()


def among(world: World, members: Members) -> Links:
    if world not in _all:
        loader.load_host()
        _listen()
    known = _all.setdefault(world, {})
    return known.get(members) or known.setdefault(members, Links(world, members))


def detach_failed(world: World, resumed: Sequence[ProcessGroup]) -> list[Links]:
    """Closes the links that have failed, before a resume that their news must not abort. Returns
    those that are to carry on after it.
    """
    found = [own for own in _all.get(world, {}).values() if any(map(own.covers, resumed))]
    for own in found:
        if own.native is not None and own.native.is_ending:
            own.close()
        own.require_alive()
    return [own for own in found if own.native is None]


def close_all(world: World) -> list[Links]:
    """For after a replacement, since a process that has vanished may not have closed its own."""
    known = _all.get(world, {})
    for own in known.values():
        own.close()
    return [known[members] for members in sorted(known, key=lambda each: each or ())]


def _covering(groups: Iterable[ProcessGroup]) -> list[Links]:
    every = [own for known in list(_all.values()) for own in list(known.values())]
    return [own for own in every if any(map(own.covers, groups))]


def _listen() -> None:
    if _before_abort not in ending.before_abort:
        ending.before_abort.append(_before_abort)
        patches.before_destroying(_before_destroy)
        patches.before_methods(ProcessGroup, _before_torchs_abort, ("abort",))


def _before_torchs_abort(_method: str, group: ProcessGroup) -> None:
    ending.announce_abort([group])


def _watchers() -> list[Watcher]:
    return [each for own in _covering(registry.all_groups()) for each in own.watchers]


def _before_abort(groups: list[ProcessGroup], cause: Error | None) -> None:
    for watcher in _watchers():
        watcher.before_abort(groups, cause)
    for own in _covering(groups):
        if own.native is not None and own.watchers and cause is None:
            own.native.report("has aborted its groups")


def _before_destroy(group: object) -> bool:
    if group in destroyed_by_restart:
        return True
    is_world, every = group is dist.group.WORLD, registry.all_groups()
    ended = [each for each in every if is_world or each is group]
    staying = {watcher for watcher in _watchers() if is_world and watcher.before_destroy()}
    for own in set(_covering(ended)).difference(_covering(set(every).difference(ended))):
        for watcher in set(own.watchers) - staying:
            own.unwatch(watcher, watcher.in_flight())
        if not own.watchers:
            own.close()
    return False
