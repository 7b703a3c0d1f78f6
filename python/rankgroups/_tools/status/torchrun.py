"""What torchrun's agents keep at their rendezvous endpoint. Their workers meet in another store."""

import base64
import contextlib
import io
import json
import pickle
from typing import Any, NamedTuple

import torch.distributed as dist

from rankgroups._calls.store.calls import peek
from rankgroups._calls.store.endpoint import TcpEndpoint
from rankgroups._layout.values import printable, shell_word
from rankgroups.errors import LayoutError

_PREFIX = "torch.rendezvous."
#: What torchrun takes without ``--rdzv-id``.
_DEFAULT_ID = "none"


class _Inert:
    """Stands in for every class that a pickle names, so that reading one runs no code."""

    def __init__(self, *_: object) -> None:
        pass


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Inert


class Workers(NamedTuple):
    store: TcpEndpoint
    #: Each agent's first rank and its host, ascending.
    hosts: list[tuple[int, str]]

    def host_of(self, rank: int) -> str:
        return next((host for first, host in reversed(self.hosts) if first <= rank), "")


def find(store: dist.Store, run_id: str | None) -> Workers | list[str] | None:
    """The workers, or else the hosts whose agents wait for others, or else nothing."""
    name = _PREFIX + (run_id or _only_id(store))
    if not store.check([name]):
        if run_id is not None:
            raise LayoutError(f"no torchrun has --rdzv-id {run_id!r} there; pass the job's own")
        return None
    try:
        state: Any = _Reader(io.BytesIO(base64.b64decode(peek(store, name) or b""))).load()
        if not state.complete:
            return sorted(printable(str(agent.addr)) for agent in state.participants)
        # A round that keeps its rank 0 names no new store.
        for number in range(state.round, -1, -1):
            keys = [f"{name}.{number}/MASTER_{part}" for part in ("ADDR", "PORT")]
            if store.check(keys):
                host, port = (store.get(key).decode() for key in keys)
                return Workers(TcpEndpoint(host, int(port)), _hosts(store, name, state))
    except (pickle.UnpicklingError, ValueError, AttributeError, EOFError, TypeError):
        # The first agent has yet to write its state.
        pass
    return None


def _hosts(store: dist.Store, name: str, state: Any) -> list[tuple[int, str]]:
    """The agents write these keys once all have come, unless they are told to be identical."""
    agents, prefix = state.participants, f"{name}.{state.round}/torchelastic/assigned_ranks"
    keys = [f"{prefix}/{number}" for number in agents.values()]
    if not store.check(keys):
        return []
    firsts = (json.loads(value)[0] for value in store.multi_get(keys))
    return sorted(zip(firsts, (printable(str(agent.addr)) for agent in agents), strict=True))


def _only_id(store: dist.Store) -> str:
    keys: list[str] = []
    # torch 2.9 cannot list keys, as a client or as a server.
    with contextlib.suppress(AttributeError, dist.DistError):
        keys = store.clone().list_keys()
    ids = sorted(key.removeprefix(_PREFIX) for key in keys if key.startswith(_PREFIX))
    # The keys of a round begin with the id too.
    ids = [each for each in ids if not any(each.startswith(f"{o}.") and "/" in each for o in ids)]
    if len(ids) > 1:
        choices = " or ".join(shell_word(f"--rdzv-id={each}") for each in ids[:8])
        raise LayoutError(f"{len(ids)} jobs meet at that endpoint; pass {choices}")
    return ids[0] if ids else _DEFAULT_ID
