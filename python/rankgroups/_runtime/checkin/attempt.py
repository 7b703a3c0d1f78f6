"""Takes one call through check-in: everything is built on every member, or on none."""

import os
from collections.abc import Sequence
from datetime import timedelta

from torch.distributed import Store

from rankgroups import _core
from rankgroups._core import Call, Clock, Location, Verdict
from rankgroups._layout import values
from rankgroups._runtime.checkin import driver
from rankgroups._runtime.engines.base import Addresses, Engine, Venue
from rankgroups._runtime.store.connection import Connection
from rankgroups._runtime.store.further import FurtherStores, Reads, Server, Writes
from rankgroups._torch import devices, patches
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
        ranks_per_store: int = 0,
    ) -> None:
        """In the call that makes a world, one rank in ``ranks_per_store`` serves a further one."""
        self._call, self._connection, self._further = call, connection, further
        self._engine, self._clock, self._ranks_per_store = engine, clock, ranks_per_store
        self._place = call.world_epoch, call.key
        # Whether the next attempt is the quick check-in, and the quick one that came before it.
        self._quick = call.world_epoch is not None and _failed_epochs.get(self._place) is None
        self._quick_attempt: _core.CheckIn | None = None
        # Whether gloo, NCCL or the store may be holding on to a thread.
        self._tainted = False
        #: The attempt in which the members have committed, even if an interruption follows.
        self.committed: _core.CheckIn | None = None
        #: The store of the latest attempt.
        self.met_in = connection
        self._speaks, self._has_rebound = True, False
        self._own_error: Exception | None = None

    def run(self, store_timeout: timedelta) -> None:
        """Returns if the call has committed. Otherwise the engine has been cancelled."""
        try:
            while self.committed is None:
                self._open(store_timeout)
                self._connection.require_methods()
                self._clock.lap("store")
                self._attempt()
        except BaseException as error:
            if self.committed is None:
                self._engine.cancel()
            if not isinstance(error, Exception) and self._quick and not self._tainted:
                # A quick check-in cannot say why it has ended.
                self._quick = False
                self.announce(error, _core.GRACE_SECONDS)
            if isinstance(error, Error):
                if self._own_error is not None and error.__cause__ is None:
                    error.__cause__ = self._own_error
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
            machine = self._machine(self._connection.location(False))
            machine.abort(driver.summary(error))
            self._drive(machine, lambda *_: None)
            if not self._quick:
                return
            self._quick, self.met_in = False, self._connection

    def _open(self, store_timeout: timedelta) -> None:
        self._connection.open(self._engine.open_store, store_timeout, self._clock)
        further = self._further.find(self._call.key, self._clock) if self._quick else None
        self.met_in = further or self._connection

    def _machine(
        self,
        here: Location,
        addresses: Addresses | None = None,
        beacon_at: str = "",
        serves: tuple[str, int] | None = None,
    ) -> _core.CheckIn:
        return _core.CheckIn(
            call=self._call,
            here=here,
            clock=self._clock,
            exchange=addresses,
            beacon_at=beacon_at,
            serves=serves,
            further_store=None if self.met_in is self._connection else self.met_in.where,
            nonce=None if self._quick else new_epoch(),
            avoid=_failed_epochs.pop(self._place, None),
            quick_attempt=self._quick_attempt,
        )

    def _drive(self, machine: _core.CheckIn, build: driver.Build) -> BaseException | None:
        """Returns what stopped the machine short, if anything did."""
        met_in, clock = self.met_in, self._clock
        claimed = met_in.claim(clock.timeout + self._call.init_seconds + _STORE_MARGIN_SECONDS)
        decider = _core.Driver(machine, clock, not claimed)
        host = driver.Host(decider, met_in, self._engine, build, self._connection.threads)
        try:
            host.run(met_in.where)
        finally:
            error, abandoned, store_is_free = host.stop()
            machine.close_beacon()
            self._own_error = host.connect_error
            self._tainted |= abandoned and met_in is self._connection
            if claimed:
                met_in.release(store_is_free)
            if machine.has_committed():
                self.committed = machine
                clock.lap("commit")
            elif machine.epoch() is not None:
                _failed_epochs[self._place] = machine.epoch()
        return error

    def _attempt(self) -> None:
        """Returns without a commit if another attempt is called for."""
        engine, clock, connection = self._engine, self._clock, self._connection
        here = connection.location(engine.chooses_address)
        addresses, serves = self._prepare(here), None
        address = connection.listening_address()
        if self._ranks_per_store and connection.can_be_matched:
            serves = self._further.offer(self._ranks_per_store, address, engine.open_store)
        machine = self._machine(here, addresses, address, serves)
        # Each thread has a current device of its own.
        callers_device = devices.current() if engine.starts_threads else devices.CPU
        clock.lap("prepare")

        def build(store: Store, peers: list[bytes], writes: Writes, reads: Reads) -> None:
            self._tainted = True
            clock.lap("check-in")
            venue = self._venue(machine, store)
            if writes or reads:
                peers += self._further.relay(writes, reads)
            devices.select(callers_device)
            engine.connect(venue, peers)
            clock.lap("connect")

        error = self._drive(machine, build)
        if self.committed is not None:
            return
        self._quick_attempt = machine if self._quick else None
        self._quick, joined = False, machine.epoch() is not None
        if (verdict := machine.verdict()) is not None:
            self._speaks = machine.speaks()
            self._raise_unless_mended(verdict, here.on_loopback)
            self._speaks = True
        elif self.met_in is not connection:
            self._leave_further_store(error, joined)
        else:
            self._reopen_or_raise(error, joined)
        engine.cancel()

    def _prepare(self, here: Location) -> Addresses | None:
        try:
            return self._engine.prepare(here.address)
        except RuntimeError as error:
            failure = Error(
                f"rank {self._call.rank} cannot set up gloo on {here.host}: {error}\n"
                "  Run `rankgroups doctor` there to check the interface and the descriptor limit."
            )
            self.announce(failure)
            raise failure from error

    def _venue(self, machine: _core.CheckIn, store: Store) -> Venue:
        epoch, further, where = machine.epoch(), self._further, self.met_in.where
        assert epoch is not None
        home = store if self.met_in is self._connection else self._connection.store
        if not self._call.recurring:
            return Venue(store, where, epoch, home, None)
        # Only in the call that makes the world is every server known to be alive.
        further.servers = [Server(*server) for server in machine.servers()]
        return Venue(store, where, epoch, home, further if further.servers else None)

    def _leave_further_store(self, error: BaseException | None, joined: bool) -> None:
        if error is not None and not isinstance(error, RuntimeError | OSError):
            raise error
        self._further.give_up(self._call.key, self._clock)
        if joined:
            raise PeerFailed(
                f"rank {self._call.rank} lost the further store at {self.met_in.where} in "
                f"{self._call.subject}.\n  That rank has exited, is stopped or is cut off. Keep it "
                "running while groups are made, or set RANKGROUPS_RANKS_PER_STORE=0."
            ) from error

    def _reopen_or_raise(self, error: BaseException | None, joined: bool) -> None:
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
                if self._has_rebound:
                    raise PlanMismatch(message)
                self._has_rebound = True
                if not self._connection.rebind(address) and was_on_loopback:
                    raise PeerFailed(message)
            case Verdict.Timeout(message, missing_ranks, hosts):
                if self._call.recurring:
                    message += self._connection.narrowness()
                timeout = StartupTimeout(message + self._further.losses(), missing_ranks)
                timeout.missing_hosts = values.by_host(hosts)
                raise timeout
            case Verdict.Mismatch(message):
                raise PlanMismatch(message)
            case Verdict.PeerFailed(message):
                # Once it is connecting, a rank of torch's hears of it from its backend.
                error = PeerFailed(message)
                raise error.like("DistBackendError") if self._tainted else error
            case _:
                raise TypeError(f"the check-in ended in the unknown verdict {verdict!r}")


def _abridge(error: Error) -> None:
    """The first two lines say what happened and who is at fault."""
    gist = " ".join(line.strip() for line in str(error).splitlines()[:2])
    error.brief = f"{type(error).__name__}: {gist} (The call's lowest live rank prints more.)"
    patches.abridge_errors()
