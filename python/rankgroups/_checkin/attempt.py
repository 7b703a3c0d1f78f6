"""Takes one call through check-in: everything is built on every member, or on none."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from torch.distributed import Store

from rankgroups import _core
from rankgroups._checkin.driver import Builder, Driver, summary
from rankgroups._clock import Clock
from rankgroups._core import Verdict
from rankgroups._engines.base import Engine, Step
from rankgroups._store import calls
from rankgroups._store.connection import Connection
from rankgroups.errors import Error, PeerFailed, PlanMismatch, StartupTimeout

# How long a rank that has already failed tries to tell its peers.
_NOTICE_SECONDS = 3.0
# The store's own timeout must not end a wait before the call's deadline does.
_STORE_MARGIN_SECONDS = 60.0

# The epoch of each call's last failed check-in. Its leader may still be there, passing the failure
# on to latecomers, and a retry must not be taken for one.
_failed_epochs: dict[tuple[int | None, str], int | None] = {}

#: A number unique to a rank's world, then the epochs in which the rank has left an address for
#: groups that still live, and for groups since destroyed.
Leases = tuple[int, Sequence[int], Sequence[int]]


@dataclass
class Call:
    """What the members of a call have in common."""

    #: Where they meet: under this key, in the world of this epoch if rankgroups made it.
    key: str
    world_epoch: int | None
    subject: str
    #: The world's size, or the ranks of a group.
    members: int | Sequence[int]
    rank: int
    layout: _core.Layout
    #: Whether later jobs meet under the same key.
    recurring: bool
    job: str | None = None
    #: Names and values. A difference between members is logged.
    hints: Sequence[tuple[str, str]] = ()
    #: Followed by a group rank, what a member would write if it were not routed.
    unrouted_key: str | None = None
    #: These and the layout must be equal on all members.
    settings: Sequence[tuple[str, str]] = ()
    leases: Leases = (0, (), ())
    steps: Sequence[Step] = ()

    @property
    def place(self) -> tuple[int | None, str]:
        return self.world_epoch, self.key


def new_epoch() -> int:
    # Not from `random`: jobs seed that alike on every rank and every run.
    return int.from_bytes(os.urandom(8), "little")


class CheckIn:
    def __init__(self, call: Call, connection: Connection, engine: Engine, clock: Clock) -> None:
        self._call, self._connection, self._engine, self._clock = call, connection, engine, clock
        # Whether gloo, NCCL or the store may be holding on to a thread.
        self._tainted = False
        #: Set once the members have committed, even if an interruption follows.
        self.epoch: int | None = None

    def run(self, store_timeout: timedelta) -> None:
        """Returns if the call has committed. Otherwise the engine has been cancelled."""
        try:
            while self.epoch is None:
                self._connection.open(self._engine.open_store, store_timeout, self._clock)
                self._connection.require_methods()
                self._clock.lap("store")
                beacon = self._connection.beacon()
                try:
                    self._attempt(None if beacon is None else beacon.getsockname()[:2])
                finally:
                    if beacon is not None:
                        beacon.close()
        except BaseException as error:
            if self.epoch is None:
                self._engine.cancel()
            if isinstance(error, Error):
                error.retryable = not self._tainted
            raise

    def _attempt(self, beacon: tuple[str, int] | None) -> None:
        """Returns without an epoch if another attempt is called for."""
        call, connection, engine, clock = self._call, self._connection, self._engine, self._clock
        here = connection.location(engine.chooses_address, beacon)
        try:
            exchange = engine.prepare(here.address)
        except RuntimeError as error:
            failure = Error(
                f"rank {call.rank} cannot set up gloo on {here.host}: {error}\n"
                "  Run `rankgroups doctor` there to check the interface and the descriptor limit."
            )
            announce_failure(call, connection, failure, clock.remaining())
            raise failure from error
        clock.lap("prepare")
        avoid = _failed_epochs.pop(call.place, None)
        machine = _core.CheckIn(
            call, here, new_epoch(), avoid, (clock.started, clock.timeout), exchange
        )

        def connect(store: Store, addresses: list[bytes]) -> None:
            epoch = machine.epoch()
            assert epoch is not None
            self._tainted = True
            clock.lap("check-in")
            engine.connect(store, connection.where, epoch, addresses)
            clock.lap("connect")

        claimed = connection.claim(clock.timeout + _STORE_MARGIN_SECONDS)
        builder = Builder(connect, lambda: engine.step)
        driver = Driver(machine, connection.store, connection.where, builder, clock, not claimed)
        try:
            driver.run()
        finally:
            verdict = machine.verdict()
            self._tainted |= driver.abandoned
            if claimed:
                connection.release(is_free=driver.left_the_store_free)
            if isinstance(verdict, Verdict.Commit):
                self.epoch = machine.epoch()
                clock.lap("commit")
            else:
                _failed_epochs[call.place] = machine.epoch()
        if verdict is None:
            self._reopen_or_raise(driver.error, joined=machine.epoch() is not None)
        else:
            self._raise_unless_mended(verdict, here.on_loopback)
        if self.epoch is None:
            engine.cancel()

    def _reopen_or_raise(self, error: Exception | None, joined: bool) -> None:
        connection = self._connection
        if error is None:
            raise connection.silent(self._clock)
        if not isinstance(error, RuntimeError | OSError):
            raise error
        # A server that goes before this rank has joined may have been that of rank 0's last world.
        reopens = connection.rank_0_serves and self._call.recurring and self._call.rank != 0
        if joined or not reopens or not self._clock.remaining():
            raise connection.lost(str(error).partition("\n")[0]) from error
        connection.close()

    def _raise_unless_mended(self, verdict: Verdict, was_on_loopback: bool) -> None:
        match verdict:
            case Verdict.Commit():
                return
            case Verdict.Rebind(message, address):
                if was_on_loopback and not self._connection.rebind(address):
                    raise PeerFailed(message)
            case Verdict.Timeout(message, missing_ranks):
                raise StartupTimeout(message + self._connection.narrowness(), missing_ranks)
            case Verdict.Mismatch(message):
                raise PlanMismatch(message)
            case Verdict.PeerFailed(message):
                raise PeerFailed(message)
            case _:
                raise TypeError(f"the check-in ended in the unknown verdict {verdict!r}")


def announce_failure(call: Call, connection: Connection, error: Exception, seconds: float) -> None:
    """Tells the peers, if they can be reached soon, that this rank will not be joining them."""
    clock = Clock(min(seconds, _NOTICE_SECONDS))
    try:
        connection.open(calls.open_stock_store, timedelta(seconds=seconds + 1), clock)
    except Error:
        return
    here, avoid = connection.location(False), _failed_epochs.get(call.place)
    machine = _core.CheckIn(call, here, new_epoch(), avoid, (clock.started, clock.timeout), None)
    machine.abort(summary(error))
    claimed, nothing = connection.claim(0), Builder(lambda *_: None, lambda: 0)
    driver = Driver(machine, connection.store, connection.where, nothing, clock, not claimed)
    try:
        driver.run()
    finally:
        if claimed:
            connection.release(is_free=driver.left_the_store_free)
    _failed_epochs[call.place] = machine.epoch()
