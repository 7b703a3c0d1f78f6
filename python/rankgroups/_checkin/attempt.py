"""Takes one call through check-in: everything is built on every member, or on none."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from rankgroups import _core
from rankgroups._checkin.driver import Driver, summary
from rankgroups._clock import Clock
from rankgroups._engines.base import Engine
from rankgroups._store.calls import open_stock_store
from rankgroups._store.connection import Meeting
from rankgroups.errors import Error, PeerFailed, PlanMismatch, StartupTimeout

# How long a rank that has already failed tries to tell its peers.
_HERALD_SECONDS = 3.0

# The epoch of each key's last failed check-in. Its leader may still be there, passing the failure
# on to latecomers, and a retry must not be taken for one.
_failed_epochs: dict[str, int | None] = {}

#: A number unique to a rank's world, then the epochs in which the rank has left an address for
#: groups that still live, and for groups since destroyed.
Leases = tuple[int, Sequence[int], Sequence[int]]


@dataclass(frozen=True)
class Call:
    """What the members of a call have in common."""

    #: Where they meet.
    key: str
    subject: str
    #: The world's size, or the ranks of a group.
    members: int | Sequence[int]
    rank: int
    layout: _core.Layout
    #: Whether later jobs meet under the same key.
    recurring: bool
    #: These and the layout must be equal on all members.
    settings: Sequence[tuple[str, str]] = ()
    leases: Leases = (0, (), ())


def new_epoch() -> int:
    # Not from `random`: jobs seed that alike on every rank and every run.
    return int.from_bytes(os.urandom(8), "little")


class CheckIn:
    def __init__(self, call: Call, meeting: Meeting, engine: Engine, clock: Clock) -> None:
        self._call, self._meeting, self._engine, self._clock = call, meeting, engine, clock
        # Whether gloo, NCCL or the store may be holding on to a thread.
        self._tainted = False
        #: Set once the members have committed, even if an interruption follows.
        self.epoch: int | None = None

    def run(self, store_timeout: timedelta) -> None:
        """Returns if the call has committed. Otherwise the engine has been cancelled."""
        try:
            while self.epoch is None:
                self._meeting.open(self._engine.open_store, store_timeout, self._clock)
                self._clock.lap("store")
                self._attempt()
        except BaseException as error:
            if self.epoch is None:
                self._engine.cancel()
            if isinstance(error, Error):
                error.retryable = not self._tainted
            raise

    def _attempt(self) -> None:
        """Returns without an epoch if another attempt is called for."""
        call, meeting, engine = self._call, self._meeting, self._engine
        here = meeting.whereabouts(engine.chooses_address)
        try:
            exchange = engine.prepare(here.address)
        except RuntimeError as error:
            failure = Error(
                f"rank {call.rank} cannot set up gloo on {here.host}: {error}\n"
                "  Run `rankgroups doctor` there to check the interface and the descriptor limit."
            )
            herald(call, meeting, failure, self._clock.remaining())
            raise failure from error
        self._clock.lap("prepare")
        avoid = _failed_epochs.pop(call.key, None)
        machine = _core.CheckIn(call, here, new_epoch(), avoid, self._clock.span, exchange)

        def connect(addresses: list[bytes]) -> None:
            epoch = machine.epoch()
            assert epoch is not None
            self._tainted = True
            self._clock.lap("check-in")
            engine.connect(meeting.store, meeting.where, epoch, addresses)
            self._clock.lap("connect")

        driver = Driver(machine, meeting.store, meeting.where, connect, self._clock)
        try:
            driver.run()
        finally:
            verdict = machine.verdict()
            self._tainted |= driver.abandoned
            if verdict is not None and verdict[0] == "commit":
                self.epoch = machine.epoch()
                self._clock.lap("commit")
            else:
                _failed_epochs[call.key] = machine.epoch()
        if self.epoch is not None:
            return
        if verdict is None:
            self._recover_store(driver.error, joined=machine.epoch() is not None)
        else:
            self._recover(*verdict, was_on_loopback=here.on_loopback)
        engine.cancel()

    def _recover_store(self, error: Exception | None, joined: bool) -> None:
        meeting = self._meeting
        if error is None:
            raise meeting.silent(self._clock)
        # A server that goes before this rank has joined may have been that of rank 0's last world.
        reopens = meeting.rank_0_serves and self._call.recurring and self._call.rank != 0
        if joined or not reopens or not self._clock.remaining():
            raise meeting.lost(str(error).partition("\n")[0]) from error
        meeting.close()

    def _recover(
        self,
        kind: str,
        message: str,
        missing: list[int],
        address: str | None,
        was_on_loopback: bool,
    ) -> None:
        if address is not None and (not was_on_loopback or self._meeting.rebind(address)):
            return
        if kind == "timeout":
            raise StartupTimeout(message, missing)
        raise PlanMismatch(message) if kind == "mismatch" else PeerFailed(message)


def herald(call: Call, meeting: Meeting, error: Exception, seconds: float) -> None:
    """Tells the peers, if they can be reached soon, that this rank will not be joining them."""
    clock = Clock(min(seconds, _HERALD_SECONDS))
    try:
        meeting.open(open_stock_store, timedelta(seconds=_HERALD_SECONDS), clock)
    except Error:
        return
    here, avoid = meeting.whereabouts(False), _failed_epochs.get(call.key)
    machine = _core.CheckIn(call, here, new_epoch(), avoid, clock.span, None)
    machine.abort(summary(error))
    Driver(machine, meeting.store, meeting.where, lambda _: None, clock).run()
    _failed_epochs[call.key] = machine.epoch()
