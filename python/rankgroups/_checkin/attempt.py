"""Takes one call through check-in: everything is built on every member, or on none."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

from torch.distributed import Store

from rankgroups import _core, _values
from rankgroups._checkin.driver import INTERRUPT_SECONDS, Builder, Driver, summary
from rankgroups._clock import Clock
from rankgroups._core import Request, Verdict
from rankgroups._engines.base import Engine, Step, Venue
from rankgroups._store.connection import Connection, Location
from rankgroups._store.further import FurtherStores, Server
from rankgroups._torch import patches
from rankgroups.errors import Error, PeerFailed, PlanMismatch, StartupTimeout
from rankgroups.report import Slowest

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
    #: Whether the next attempt is the quick check-in, and whether that ends in a commit.
    quick: bool = False
    commits: bool = True
    #: The quick check-in that came before the next attempt.
    quick_attempt: _core.CheckIn | None = None
    job: str | None = None
    #: The ranks on this one's host.
    neighbours: Sequence[int] = ()
    #: Names and values. A difference between members is logged.
    hints: Sequence[tuple[str, str]] = ()
    #: Followed by a group rank, what a member would write if it were not routed.
    unrouted_key: str | None = None
    #: These and the layout must be equal on all members.
    settings: Sequence[tuple[str, str]] = ()
    leases: Leases = (0, (), ())
    steps: Sequence[Step] = ()
    #: For the call that makes a world: one rank in so many serves a further store.
    ranks_per_store: int = 0

    @property
    def place(self) -> tuple[int | None, str]:
        return self.world_epoch, self.key


def new_epoch() -> int:
    # Not from `random`: jobs seed that alike on every rank and every run.
    return int.from_bytes(os.urandom(8), "little")


class CheckIn:
    def __init__(
        self,
        call: Call,
        connection: Connection,
        further: FurtherStores,
        engine: Engine,
        clock: Clock,
    ) -> None:
        self._call, self._connection, self._further = call, connection, further
        self._engine, self._clock = engine, clock
        # Whether gloo, NCCL or the store may be holding on to a thread.
        self._tainted = False
        #: Set once the members have committed, even if an interruption follows.
        self.epoch: int | None = None
        #: Whether an address of this rank then stays in the job's own store.
        self.takes_lease = False
        #: The store of the latest attempt.
        self.met_in = connection
        self.slowest: Slowest | None = None
        self._speaks = True

    def run(self, store_timeout: timedelta) -> None:
        """Returns if the call has committed. Otherwise the engine has been cancelled."""
        try:
            while self.epoch is None:
                self._open(store_timeout)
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
            if not isinstance(error, Exception) and self._call.quick and not self._tainted:
                # A quick check-in cannot say why it has ended.
                self._call.quick = False
                self.announce(error, INTERRUPT_SECONDS)
            if isinstance(error, Error):
                error.retryable = not self._tainted
                if not self._speaks:
                    _abridge(error)
            raise

    def announce(self, error: BaseException, patience: float = _NOTICE_SECONDS) -> None:
        """Tells the peers, if they can be reached soon, that this rank will not be joining them."""
        seconds = self._clock.remaining()
        self._clock = Clock(min(seconds, patience))
        try:
            self._open(timedelta(seconds=seconds + 1))
        except Error:
            return
        while True:
            machine = self._machine(self._location(False, None), None)
            machine.abort(summary(error))
            self._drive(machine, Builder(lambda *_: None, lambda: 0))
            if not self._call.quick:
                return
            self._call.quick, self.met_in = False, self._connection

    def _open(self, store_timeout: timedelta) -> None:
        call = self._call
        self._connection.open(self._engine.open_store, store_timeout, self._clock)
        call.quick &= _failed_epochs.get(call.place) is None
        further = self._further.find(call.key, self._clock) if call.quick else None
        self.met_in = further or self._connection

    def _location(self, chooses_address: bool, beacon: tuple[str, int] | None) -> Location:
        here = self._connection.location(chooses_address, beacon)
        if self.met_in is not self._connection:
            here.store, here.is_further = self.met_in.where, True
        return here

    def _machine(
        self, here: Location, exchange: tuple[_core.Exchange, bytes, bytes] | None
    ) -> _core.CheckIn:
        call, times = self._call, (self._clock.started, self._clock.timeout)
        avoid = _failed_epochs.pop(call.place, None)
        return _core.CheckIn(call, here, new_epoch(), avoid, times, exchange)

    def _drive(self, machine: _core.CheckIn, builder: Builder) -> Exception | None:
        """Returns what stopped the machine short, if anything did."""
        met_in, clock = self.met_in, self._clock
        claimed = met_in.claim(clock.timeout + _STORE_MARGIN_SECONDS)
        driver = Driver(machine, met_in.store, met_in.where, builder, clock, not claimed)
        try:
            driver.run()
        finally:
            self._tainted |= driver.abandoned and met_in is self._connection
            if claimed:
                met_in.release(is_free=driver.left_the_store_free)
            if isinstance(machine.verdict(), Verdict.Commit):
                self.epoch, self.takes_lease = machine.epoch(), machine.takes_lease
                self.slowest = Slowest(*last) if (last := machine.slowest()) else None
                clock.lap("commit")
            elif machine.epoch() is not None:
                _failed_epochs[self._call.place] = machine.epoch()
        return driver.error

    def _attempt(self, beacon: tuple[str, int] | None) -> None:
        """Returns without an epoch if another attempt is called for."""
        call, engine, clock = self._call, self._engine, self._clock
        here = self._location(engine.chooses_address, beacon)
        exchange = self._prepare(here)
        clock.lap("prepare")
        machine = self._machine(here, exchange)

        def connect(store: Store, request: Request.Connect, fetched: list[bytes]) -> None:
            self._tainted = True
            clock.lap("check-in")
            venue = self._venue(machine, store)
            relayed = self._further.relay(request.writes, request.reads)
            engine.connect(venue, request.addresses + fetched + relayed)
            clock.lap("connect")

        error = self._drive(machine, Builder(connect, lambda: engine.step))
        if self.epoch is not None:
            return
        call.quick_attempt = machine if call.quick else None
        call.quick, joined = False, machine.epoch() is not None
        if (verdict := machine.verdict()) is not None:
            self._speaks = machine.speaks()
            self._raise_unless_mended(verdict, here.on_loopback)
            self._speaks = True
        elif here.is_further:
            self._leave_further_store(error, joined)
        else:
            self._reopen_or_raise(error, joined)
        engine.cancel()

    def _prepare(self, here: Location) -> tuple[_core.Exchange, bytes, bytes] | None:
        call, engine = self._call, self._engine
        try:
            exchange = engine.prepare(here.address)
        except RuntimeError as error:
            failure = Error(
                f"rank {call.rank} cannot set up gloo on {here.host}: {error}\n"
                "  Run `rankgroups doctor` there to check the interface and the descriptor limit."
            )
            self.announce(failure)
            raise failure from error
        if call.ranks_per_store:
            address = here.address or self._connection.local_address()
            here.serves = self._further.offer(call.ranks_per_store, address, engine.open_store)
        return exchange

    def _venue(self, machine: _core.CheckIn, store: Store) -> Venue:
        epoch, further, is_world = machine.epoch(), self._further, self._call.recurring
        assert epoch is not None
        if is_world:
            further.servers = [Server(*server) for server in machine.servers()]

        def ids(name: str) -> Store:
            # Only in the call that makes the world is every server known to be alive.
            index = _core.store_for(name, len(further.servers)) if is_world else None
            return store if index is None else further.require(index)

        home = store if self.met_in is self._connection else self._connection.store
        return Venue(store, self.met_in.where, epoch, home, ids)

    def _leave_further_store(self, error: Exception | None, joined: bool) -> None:
        if error is not None and not isinstance(error, RuntimeError | OSError):
            raise error
        self._further.give_up(self._call.key, self._clock)
        if joined:
            raise PeerFailed(
                f"rank {self._call.rank} lost the further store at {self.met_in.where} in "
                f"{self._call.subject}.\n  That rank has exited, is stopped or is cut off. Keep it "
                "running while groups are made, or set RANKGROUPS_RANKS_PER_STORE=0."
            ) from error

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
            case Verdict.NotQuick():
                return
            case Verdict.Rebind(message, address):
                if was_on_loopback and not self._connection.rebind(address):
                    raise PeerFailed(message)
            case Verdict.Timeout(message, missing_ranks, hosts):
                message += self._connection.narrowness() + self._further.losses()
                error = StartupTimeout(message, missing_ranks)
                error.missing_hosts = _values.by_host(hosts)
                raise error
            case Verdict.Mismatch(message):
                raise PlanMismatch(message)
            case Verdict.PeerFailed(message):
                raise PeerFailed(message)
            case _:
                raise TypeError(f"the check-in ended in the unknown verdict {verdict!r}")


def _abridge(error: Error) -> None:
    """The first two lines say what happened and who is at fault."""
    gist = " ".join(line.strip() for line in str(error).splitlines()[:2])
    error.brief = f"{type(error).__name__}: {gist} (The call's lowest live rank prints more.)"
    patches.abridge_errors()
