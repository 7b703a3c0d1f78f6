"""A connection to a job's store from outside the job. It writes nothing."""

import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import TypeVar

import torch.distributed as dist

from rankgroups import _core
from rankgroups._core import Clock
from rankgroups._layout import values
from rankgroups._runtime import background
from rankgroups._runtime.store import calls
from rankgroups._runtime.store.endpoint import TcpEndpoint
from rankgroups.errors import Error

Result = TypeVar("Result")

# Where the keys of our own world lie, those of a routed one, and those of our calls in torch's.
_PREFIXES = ("", "default_pg/", "default_pg/0//")


class StatusClient:
    def __init__(self, endpoint: TcpEndpoint, timeout: float) -> None:
        self._endpoint, self._timeout = endpoint, timeout
        self._store = self._by_deadline(self._connect)

    def __str__(self) -> str:
        return str(self._endpoint)

    def read(self, group: str | None) -> list[_core.CallStatus]:
        """The job's calls, or those of the ``connect_group`` of this name."""
        prefixes = _PREFIXES if group is None else [f"rankgroups/between/{group}/"]
        found = [self._by_deadline(partial(self._calls_under, p, group)) for p in prefixes]
        # A store may also hold what earlier jobs of the other kinds have left.
        return max(found, key=lambda each: max((call.started for call in each), default=0))

    def _calls_under(self, prefix: str, group: str | None) -> list[_core.CallStatus]:
        def value(key: str) -> bytes | None:
            # Peeking at an absent key would wake the ranks that wait for it.
            exists = self._store.check([prefix + key])
            return calls.peek(self._store, prefix + key) if exists else None

        return _core.read_status(value, group or "world", time.time())

    def _connect(self) -> dist.Store:
        host, port, limit = self._endpoint.host, self._endpoint.port, self._timeout
        address = _core.first_listening(host, port, min(limit, _core.seconds("probe_store")))
        return calls.open_tcp_store(address, port, False, None, timedelta(seconds=limit))

    def _by_deadline(self, function: Callable[[], Result]) -> Result:
        try:
            return background.by_deadline(function, Clock(self._timeout))
        except (OSError, dist.DistError, background.NoAnswer) as error:
            cause = values.first_line(error) or f"no answer within {self._timeout:g} s"
            cure = (
                "Set the job's TORCH_TCPSTORE_TLS_* variables, or those that match its store."
                if isinstance(error, dist.DistStoreError) and "TLS" in cause
                else "Pass the job's MASTER_ADDR and MASTER_PORT. If those are right, the job has "
                "ended, or its rank 0 has not come."
            )
            raise Error(f"cannot read a store at {self}: {cause.rstrip('.?')}.\n  {cure}") from None
