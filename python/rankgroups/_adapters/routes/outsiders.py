"""Answers a non-member's ``new_group`` at once, if one just like it has been found to be ours.

In a large job each rank makes that call for thousands of other ranks' groups.
"""

import weakref
from collections.abc import Callable
from typing import Any, cast

import torch.distributed as dist

from rankgroups import _core
from rankgroups._adapters.routes import group as groups
from rankgroups._adapters.routes import reasons
from rankgroups._calls import world as worlds
from rankgroups._torch import features, patches, registry, replaced
from rankgroups._torch.patching import Dispatch

# A program makes all the groups of one kind, or of a few by turns, before it goes on to the next.
_MOST_KINDS = 8


class Shortcut:
    def __init__(self) -> None:
        #: How many calls it has answered.
        self.count = 0
        self._group: Callable[[], object] = lambda: None
        self._world: Callable[[], Any] = lambda: None
        self._snapshot = _core.Snapshot([], [])
        #: The latest kinds of call. One that is ours has what it adds to the world's two counts.
        self._kinds: list[tuple[object, tuple[bool, bool] | None]] = []

    def answer(self, in_full: Dispatch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Takes the arguments as torch's ``new_group`` passes them on."""
        group = dist.group.WORLD
        if group is None or len(args) != 5 or args[3] is not None or patches.this_thread.unrouted:
            return in_full(args, kwargs)
        # The program may have reconfigured the world, which changes these two.
        indices = _core.indices_of_others(args[0], group.rank(), group.size())
        if indices is None:
            return in_full(args, kwargs)
        is_known = group is self._group() and self._snapshot.is_current()
        if not (is_known or self._start_afresh(group)):
            return in_full(args, kwargs)
        has_torchcomms = features.HAS_TORCHCOMMS and features.uses_torchcomms()
        types = type(args[1]), type(args[2]), type(kwargs.get("group_desc"))
        kind = types, args[1:], kwargs, group.bound_device_id, has_torchcomms
        try:
            for known, counts in self._kinds:  # noqa: B007
                if known == kind:
                    break
            else:
                counts = self._learn(kind, args, kwargs)
        except (RuntimeError, ValueError):
            # Arrays and tensors have no plain equality.
            counts = None
        world = self._world()
        # Members that leave the call to torch would wait for this rank in their split.
        if counts is None or (counts[1] and (world.change() or reasons.world_shares_resources())):
            return in_full(args, kwargs)
        self.count += 1
        if not counts[0]:
            # torch returns at once too, and its versions differ in what they return.
            return cast(Any, patches.new_group.original())(*args, **kwargs)
        world.ordinary_calls += 1
        world.world_splits += counts[1]
        return registry.count_non_member(indices)

    def _start_afresh(self, group: dist.ProcessGroup) -> bool:
        """Returns false if the program has patched torch, since a snapshot would keep the patch."""
        if replaced.any_for_groups():
            return False
        dicts, lists = features.tables()
        # Other threads must not find the old kinds under the new snapshot.
        self._kinds = []
        self._snapshot = _core.Snapshot([*dicts, *replaced.holders_for_groups()], lists)
        self._world = weakref.ref(worlds.current())
        self._group = weakref.ref(group)
        return True

    def _learn(
        self, kind: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[bool, bool] | None:
        kinds, given = self._kinds, patches.new_group.bind(args, kwargs)
        counts = None if given is None else groups.counts_of_outsider(self._world(), given)
        kinds[:] = (kind, counts), *kinds[: _MOST_KINDS - 1]
        return counts
