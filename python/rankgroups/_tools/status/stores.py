"""A job's calls, as its store shows them. Nothing is written there."""

import fcntl
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch.distributed as dist

from rankgroups import _core
from rankgroups._calls import background
from rankgroups._calls.store import calls
from rankgroups._calls.store.endpoint import TcpEndpoint
from rankgroups._core import Clock
from rankgroups._layout import values
from rankgroups._tools.launch import quiet
from rankgroups._tools.status import torchrun
from rankgroups._tools.status.view import SeenCall, View
from rankgroups.errors import Error, LayoutError

Result = TypeVar("Result")

# Where the keys of our own world lie, those of a routed one, and those of our calls in torch's.
_PREFIXES = ("", "default_pg/", "default_pg/0//", "0//")


class TcpSource:
    """The job's own store, or torchrun's rendezvous endpoint, which leads to it."""

    def __init__(
        self, endpoint: TcpEndpoint, timeout: float, group: str | None, run_id: str | None
    ) -> None:
        self._endpoint, self._timeout, self._group, self._run_id = endpoint, timeout, group, run_id
        self._store = self._by_deadline(self._connect)
        self._workers: dict[TcpEndpoint, TcpSource] = {}

    def look(self) -> View:
        if found := self.calls():
            return View(str(self._endpoint), found)
        place = self._by_deadline(partial(torchrun.find, self._store, self._run_id))
        if place is None:
            note = "If this is torchrun's rendezvous endpoint, pass its --rdzv-id."
            return View(str(self._endpoint), note=note)
        if isinstance(place, list):
            return View(str(self._endpoint), waiting_agents=place)
        if (own := place.store) not in self._workers:
            self._workers = {own: TcpSource(own, self._timeout, self._group, None)}
        found = self._workers[own].calls()
        return View(str(own), found if self._group else [_placed(each, place) for each in found])

    def calls(self) -> list[SeenCall]:
        return self._by_deadline(partial(_read, self._store, self._group))

    def _connect(self) -> dist.Store:
        host, port, limit = self._endpoint.host, self._endpoint.port, self._timeout
        address = _core.first_listening(host, port, min(limit, _core.seconds("probe_store")))
        return calls.open_tcp_store(address, port, False, None, timedelta(seconds=limit))

    def _by_deadline(self, function: Callable[[], Result]) -> Result:
        try:
            # torch prints a C++ stack for a store that fails.
            with quiet():
                return background.by_deadline(function, Clock(self._timeout))
        except (OSError, dist.DistError, background.NoAnswer) as error:
            cause = values.first_line(error) or f"no answer within {self._timeout:g} s"
            cure = (
                "Set the job's TORCH_TCPSTORE_TLS_* variables, or those that match its store."
                if isinstance(error, dist.DistStoreError) and "TLS" in cause
                else "Pass the address that the job's waiting ranks have logged. If it is right, "
                "the job has ended, or its rank 0 has not come."
            )
            where = values.printable(str(self._endpoint))
            raise Error(
                f"cannot read a store at {where}: {cause.rstrip('.?')}.\n  {cure}"
            ) from None


def _placed(call: SeenCall, workers: torchrun.Workers) -> SeenCall:
    """Gives the awaited ranks whose host no rank has told that of their agent."""
    awaited = {host: list(ranks) for host, ranks in call.awaited.items() if host or not ranks}
    for rank in call.awaited.get("", ()):
        awaited.setdefault(workers.host_of(rank), []).append(rank)
    return replace(call, awaited={host: sorted(ranks) for host, ranks in awaited.items()})


class FileSource:
    """It reads a copy: a ``FileStore`` counts its users in its file, and the last deletes it."""

    def __init__(self, path: str, timeout: float, group: str | None) -> None:
        self._path, self._timeout, self._group = path, timeout, group

    def look(self) -> View:
        try:
            with tempfile.TemporaryDirectory() as scratch, quiet():
                read = partial(self._read_copy, Path(scratch, "store"))
                return View(self._path, background.by_deadline(read, Clock(self._timeout)))
        except FileNotFoundError:
            cause = "there is no such file. The job has ended, or no rank has come"
        except (OSError, dist.DistError, background.NoAnswer) as error:
            cause = values.first_line(error) or f"no answer within {self._timeout:g} s"
        raise Error(f"cannot read the store in {self._path!r}: {cause}.")

    def _read_copy(self, copy: Path) -> list[SeenCall]:
        with open(self._path, "rb") as file, copy.open("wb") as written:
            fcntl.flock(file, fcntl.LOCK_SH)
            # Every store's first key is its count of users.
            if (start := file.read(32)) and b"refcount/" not in start:
                raise LayoutError(f"{self._path!r} is no FileStore; pass the job's init_method")
            written.write(start)
            shutil.copyfileobj(file, written)
        return _read(dist.FileStore(str(copy), -1), self._group)


def _read(store: dist.Store, group: str | None) -> list[SeenCall]:
    """The job's calls, or those of the ``connect_group`` of this name."""

    def value(prefix: str, key: str) -> bytes | None:
        # Peeking at an absent key would wake the ranks that wait for it.
        return calls.peek(store, prefix + key) if store.check([prefix + key]) else None

    prefixes = _PREFIXES if group is None else [f"rankgroups/between/{group}/"]
    try:
        found = [
            _core.read_status(partial(value, prefix), group or "world", time.time())
            for prefix in prefixes
        ]
    except ValueError as damage:
        raise Error(str(damage)) from None
    # A store may also hold what earlier jobs of the other kinds have left.
    newest = max(found, key=lambda each: max((call.started for call in each), default=0))
    return [
        SeenCall(
            call.subject,
            call.state,
            call.size,
            call.started,
            call.deadline,
            call.error,
            values.by_host(call.arrived),
            values.by_host(call.awaited),
        )
        for call in newest
    ]
