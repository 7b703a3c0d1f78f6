"""The roll call before a lazy NCCL communicator's init, which torch starts by exchanging ids."""

import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from typing import cast

import torch
from torch.distributed import ProcessGroup, Store

from rankgroups._calls.spec import GroupSpec
from rankgroups._torch import features
from rankgroups.errors import Error, StartupTimeout

#: Calls the roll of these members of a lazy communicator, and returns the store that they met in.
#: It also takes the count of their earlier roll calls, and a function that raises to end the wait.
RollCall = Callable[[GroupSpec, tuple[int, ...], int, Callable[[], None]], Store]

_CURE = (
    "The group is lazy. If its members do not all start to use it together, leave it out of "
    "RANKGROUPS_LAZY, or call rankgroups.warm_up first."
)

_tokens = itertools.count()


class FirstUse:
    def __init__(self, spec: GroupSpec, call_the_roll: RollCall) -> None:
        self.spec, self._call_the_roll = spec, call_the_roll
        self._groups: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()
        self._failure: str | None = None
        self._is_aborted = False
        self._roll_calls: Counter[frozenset[int]] = Counter()

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def abort(self) -> None:
        self._is_aborted = True

    def _watch(self) -> None:
        if self._is_aborted:
            raise Error("the group has been aborted; call rankgroups.resume() on its members")

    def callback(self) -> tuple[Callable[[int, str], Store], int]:
        """What the C++ is to call, and the number to call it with."""
        _by_token[token := next(_tokens)] = self
        return _meet, token

    def attach(self, group: ProcessGroup) -> None:
        self._groups.add(group)

    def meet(self, pair: str) -> Store:
        spec, group = self.spec, next(iter(self._groups), None)
        if self._failure is not None:
            # torch has counted the attempt, so this rank's ids would no longer be its peers'.
            raise Error(f"this group's first use has failed, so make a new one: {self._failure}")
        members = [spec.ranks[int(index)] for index in pair.split(":")] if pair else spec.ranks
        # The program may have changed the timeout since.
        timeout = (group and features.timeout_of(group)) or spec.timeout
        number = self._roll_calls[frozenset(members)]
        self._roll_calls[frozenset(members)] += 1
        try:
            return self._call_the_roll(
                spec._replace(timeout=timeout), tuple(members), number, self._watch
            )
        except BaseException as error:
            if spec.lazy and isinstance(error, StartupTimeout):
                error.args = (f"{error}\n  {_CURE}",)
            self._failure = str(error) or type(error).__name__
            raise


# The C++ holds only a number, since it cannot release a Python object wherever torch drops it.
_by_token: weakref.WeakValueDictionary[int, FirstUse] = weakref.WeakValueDictionary()


def _meet(token: int, pair: str) -> Store:
    if (first_use := _by_token.get(token)) is None:
        raise Error("this group has been destroyed, and cannot be used")
    # A first use may come inside a compiled function, whose tracer would follow it here.
    if "torch._dynamo" in sys.modules:
        return cast(Store, torch.compiler.disable(first_use.meet)(pair))
    return first_use.meet(pair)
