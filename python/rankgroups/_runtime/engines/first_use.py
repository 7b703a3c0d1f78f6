"""The roll call before a lazy NCCL communicator's init, which torch starts by exchanging ids."""

import itertools
import sys
import weakref
from collections.abc import Callable
from typing import cast

import torch
from torch.distributed import ProcessGroup, Store

from rankgroups._runtime.communicator import Communicator
from rankgroups._torch import features
from rankgroups.errors import Error

#: Calls the roll of these members of a lazy communicator, and returns the store that they met in.
RollCall = Callable[[Communicator, tuple[int, ...]], Store]

_tokens = itertools.count()


class FirstUse:
    def __init__(self, spec: Communicator, call_the_roll: RollCall) -> None:
        self._spec, self._call_the_roll = spec, call_the_roll
        self._group: Callable[[], ProcessGroup | None] = lambda: None
        self._failure: str | None = None

    def callback(self) -> tuple[Callable[[int, str], Store], int]:
        """What the C++ is to call, and the number to call it with."""
        _by_token[token := next(_tokens)] = self
        return _meet, token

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
            return self._call_the_roll(spec._replace(timeout=timeout), tuple(members))
        except BaseException as error:
            self._failure = str(error) or type(error).__name__
            raise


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
