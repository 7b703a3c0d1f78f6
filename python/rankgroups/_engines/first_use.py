"""The roll call before a lazy NCCL communicator's init, which torch starts by exchanging ids."""

import itertools
import sys
import weakref
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from rankgroups._engines.base import Communicator, RollCall
from rankgroups.errors import Error

_tokens = itertools.count()


class FirstUse:
    def __init__(self, spec: Communicator, prefix: str, call_the_roll: RollCall) -> None:
        self._spec, self._prefix, self._call_the_roll = spec, prefix, call_the_roll
        self._token = next(_tokens)

    def store(self, home: Store, index: int, patience: timedelta) -> Store:
        """What the backend is to be constructed with."""
        from rankgroups import _host

        _by_token[self._token] = self
        return _host.lazy_id_store(home, index, patience, _meet, self._token)

    def attach(self, group: ProcessGroup) -> None:
        _by_group[group] = self

    def meet(self, pair: str) -> Store:
        ranks = self._spec.ranks
        members = tuple(ranks[int(index)] for index in pair.split(":")) if pair else tuple(ranks)
        return dist.PrefixStore(self._prefix, self._call_the_roll(self._spec, members))


# The C++ holds only a number, since it cannot release a Python object wherever torch drops it.
_by_token: weakref.WeakValueDictionary[int, FirstUse] = weakref.WeakValueDictionary()
_by_group: weakref.WeakKeyDictionary[ProcessGroup, FirstUse] = weakref.WeakKeyDictionary()


def is_lazy(group: ProcessGroup) -> bool:
    return group in _by_group


def _meet(token: int, pair: str) -> Store:
    if (first_use := _by_token.get(token)) is None:
        raise Error("this group has been destroyed, and cannot be used")
    # A first use may come inside a compiled function, whose tracer would follow it here.
    if "torch._dynamo" in sys.modules:
        return cast(Store, torch.compiler.disable(first_use.meet)(pair))
    return first_use.meet(pair)
