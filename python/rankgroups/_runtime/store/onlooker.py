"""A connection to a job's store from outside the job. It writes nothing."""

import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import TypeVar

import torch.distributed as dist

from rankgroups import _core
from rankgroups._core import Clock
from rankgroups._runtime.store import calls, dial, network
from rankgroups._runtime.store.endpoint import TcpEndpoint
from rankgroups.errors import Error

Result = TypeVar("Result")

# Where the keys of our own world lie, those of a routed one, and those of our calls in torch's.
_PREFIXES = ("", "default_pg/", "default_pg/0//")


class Onlooker:
    def __init__(self, endpoint: TcpEndpoint, timeout: float) -> None:
        self._endpoint, self._timeout = endpoint, timeout
        self._store = self._by_deadline(self._connect)

    def __str__(self) -> str:
        return str(self._endpoint)

    def survey(self, group: str | None) -> list[_core.Sighting]:
        """The job's calls, or those of the ``connect_group`` of this name."""
        prefixes = _PREFIXES if group is None else [f"rankgroups/between/{group}/"]
        found = [self._by_deadline(partial(self._survey, p, group)) for p in prefixes]
        # A store may also hold what earlier jobs of the other kinds have left.
        return max(found, key=lambda each: max((call.started for call in each), default=0))

    def _survey(self, prefix: str, group: str | None) -> list[_core.Sighting]:
        def read(key: str) -> bytes | None:
            # Peeking at an absent key would wake the ranks that wait for it.
            exists = self._store.check([prefix + key])
            return calls.peek(self._store, prefix + key) if exists else None

        return _core.survey(read, group or "world", time.time())

    def _connect(self) -> dist.Store:
        port, clock = self._endpoint.port, Clock(self._timeout)
        address = dial.first_listening(network.resolve(self._endpoint.host), port, clock)
        return calls.open_stock_store(address, port, False, None, timedelta(seconds=self._timeout))

    def _by_deadline(self, function: Callable[[], Result]) -> Result:
        try:
            return dial.by_deadline(function, Clock(self._timeout))
        except (OSError, dist.DistError, dial.NoAnswer) as error:
            cause = dial.first_line(error) or f"no answer within {self._timeout:g} s"
            cure = (
                "Set the job's TORCH_TCPSTORE_TLS_* variables, or those that match its store."
                if dial.is_tls_refusal(error)
                else "Pass the job's MASTER_ADDR and MASTER_PORT. If those are right, the job has "
                "ended, or its rank 0 has not come."
            )
            raise Error(f"cannot read a store at {self}: {cause.rstrip('.?')}.\n  {cure}") from None
