"""The roll call before a lazy NCCL communicator's init, which torch starts by exchanging ids."""

import itertools
import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import cast

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from rankgroups._runtime.engines.base import Communicator, RollCall
from rankgroups._torch import features
from rankgroups.errors import Error

_tokens = itertools.count()


class FirstUse:
    def __init__(self, spec: Communicator, prefix: str, call_the_roll: RollCall) -> None:
        self._spec, self._prefix, self._call_the_roll = spec, prefix, call_the_roll
        self._token = next(_tokens)
        self._group: Callable[[], ProcessGroup | None] = lambda: None
        self._failure: str | None = None

    def store(self, home: Store, index: int, patience: timedelta) -> Store:
        """What the backend is to be constructed with."""
        from rankgroups import _host

        _by_token[self._token] = self
        return _host.lazy_id_store(home, index, patience, _meet, self._token)

    def attach(self, group: ProcessGroup) -> None:
        self._group, _by_group[group] = weakref.ref(group), self

    def meet(self, pair: str) -> Store:
        spec, group = self._spec, self._group()
        if self._failure is not None:
            # torch has counted the attempt, so this rank's ids would no longer be its peers'.
            raise Error(f"this group's first use has failed, so make a new one: {self._failure}")
        members = [spec.ranks[int(index)] for index in pair.split(":")] if pair else spec.ranks
        # The program may have changed the timeout since.
        timeout = (group and features.timeout_of(group)) or spec.timeout
        try:
            store = self._call_the_roll(spec._replace(timeout=timeout), tuple(members))
        except BaseException as error:
            self._failure = str(error) or type(error).__name__
            raise
        return dist.PrefixStore(self._prefix, store)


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
