"""``resume``: the groups that live are built again from their recipes, behind the same handles."""

import contextlib
import functools
import json
import logging
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from rankgroups import _core
from rankgroups._build.loader import host
from rankgroups._calls import arguments, building
from rankgroups._calls.aborts import AbortCheck
from rankgroups._calls.background import NoAnswer, by_deadline
from rankgroups._calls.engines import nccl
from rankgroups._calls.engines.base import Built
from rankgroups._calls.requests import Holdings, Members, Rebuild
from rankgroups._calls.spec import GroupSpec
from rankgroups._calls.store import calls
from rankgroups._calls.world import World
from rankgroups._core import Clock, Verdict
from rankgroups._groups import ending, making, obstacles, parts, pausing, records
from rankgroups._groups.records import Recipe, Record
from rankgroups._torch import devices, features, leftovers, nccl_features, registry

_log = logging.getLogger("rankgroups")
#: A failed backend of the older class leaves it. A new one that found it would end its process.
_DUMP_REQUEST = "exception_dump"


def resume(world: World, chosen: list[ProcessGroup], clock: Clock) -> list[int]:
    """Returns the ranks that new processes have taken."""
    check = AbortCheck("resume", any_group=True)
    groups = [group for group in records.ours_among(world, chosen) if records.is_suspended(group)]
    failure: Exception | None = None
    try:
        # Another thread's abort may be under way, and torch's own leaves the backends in place.
        ended = [group for group in groups if host.state(group) != "paused"]
        ending.discard(ended, seconds=clock.timeout)
        obstacles.require_none("resume", chosen, obstacles.to_resuming)
    except Exception as error:
        failure = error
    new: list[int] = []
    aborted = {group.group_name for group in groups if host.has_failed(group)}
    for members, own in parts.of(groups):
        try:
            new = _Resume(world, members, own, clock, check).run(failure)
        except Exception as error:
            # The members of the remaining parts hear of it at once.
            failure = error
    if failure is not None:
        raise failure
    if aborted:
        leftovers.drop_interrupted_steps(aborted)
    if new:
        leftovers.forget_peers()
    return new


class _Resume:
    """The resume of one part's groups."""

    def __init__(
        self,
        world: World,
        members: Members,
        groups: list[ProcessGroup],
        clock: Clock,
        check: AbortCheck,
    ) -> None:
        self._world, self._members, self._groups = world, members, groups
        self._clock, self._check = clock, check
        #: Whether lazy groups that had connected are to connect now.
        self._reconnects = True
        self._spent: list[Record] = []
        self._new: list[int] = []

    def run(self, failure: Exception | None) -> list[int]:
        """Makes the call until its members agree. All see the same verdicts, and so act alike."""
        world, has_aborted_paused = self._world, False
        follows_abort = self._members is None and world.history.was_aborted
        if follows_abort and features.uses_nccl(world.backend) and not nccl_features.uses_nccl2():
            with contextlib.suppress(NoAnswer, dist.DistError):
                store = calls.root_store(world.connection.store)
                by_deadline(lambda: store.delete_key(_DUMP_REQUEST), Clock(0))
        if follows_abort and world.rank != 0 and world.connection.rank_0_serves:
            # Its host may have vanished without closing the connection.
            world.connection.forget()
        while (resumption := self._call(failure)) and not resumption.has_built:
            if resumption.new_ranks:
                self._groups = records.ours_among(world, registry.jobs_groups())
            elif has_aborted_paused:
                # A first use has failed, and has connected only some members.
                self._reconnects = False
            has_aborted_paused = True
            ending.discard(self._groups)
            try:
                obstacles.require_none("resume", self._groups, obstacles.to_resuming)
            except Exception as error:
                failure = error
        pausing.wake(world, self._groups, self._clock, self._check)
        if self._check.has_come:
            ending.abort(world, self._groups)
            self._check()
        if not self._new:
            self._delete_spent_keys()
        return self._new

    def _call(self, failure: Exception | None) -> _core.Resumption | None:
        released = [group for group in self._groups if host.state(group) != "paused"]
        specs = [self._spec_of(group) for group in released]
        follows_suspend = (
            not any(map(host.has_failed, self._groups)) and not self._world.history.replaced
        )
        left = arguments.time_left(self._clock)
        request = Rebuild(left, self._members, specs, self._holdings(), failure, follows_suspend)

        def keep(verdict: Verdict, built: dict[str, Built]) -> None:
            self._take_over(released, verdict, built)
            if self._members is None and verdict.resumption is not None:
                self._finish_world(verdict.resumption)

        return building.rebuild(self._world, request, keep, self._check).resumption

    def _spec_of(self, group: ProcessGroup) -> GroupSpec:
        """Returns what the group was when it gave up its backends."""
        record = records.of(group)
        spec = record.spec._replace(device=group.bound_device_id or record.spec.device)
        if not (record.has_connected and self._reconnects):
            return spec
        spec, device = spec._replace(lazy=False), spec.device
        if record.comm is not None:
            spec = spec._replace(environment=record.comm.native.environment)
            device = record.comm.native.device
        if not nccl.is_lazy(spec):
            return spec
        return spec._replace(
            reconnects_on=device or devices.choose(torch.device("cuda"), self._world.rank)
        )

    def _holdings(self) -> Holdings:
        world, entries, specs, taken = self._world, [], {}, set(self._groups)
        is_world = self._members is None
        for group in (
            records.ours_among(world, registry.jobs_groups()) if is_world else self._groups
        ):
            record = records.of(group)
            spec, has_connected = record.spec, record.has_connected and self._reconnects
            state = f"{host.state(group) == 'paused'} {has_connected}" if group in taken else None
            recipe = Recipe(
                spec.description,
                sorted(spec.libraries),
                spec.number,
                spec.lazy,
                spec.shares,
                has_connected,
            )
            entries.append((spec.name, spec.ranks, state, json.dumps(recipe)))
            specs[spec.name] = spec
        if not is_world:
            return Holdings(entries, specs)
        return Holdings(
            entries, specs, world.history._replace(counts=world.counts()), world.occurrences
        )

    def _take_over(
        self, groups: list[ProcessGroup], verdict: Verdict, built: dict[str, Built]
    ) -> None:
        world = self._world
        address = making.address_of(world, verdict, built)
        with ending.changing:
            for group in groups:
                record = records.of(group)
                if not host.has_backends(group):
                    if record.assignment or record.address:
                        self._spent.append(Record(record.spec, record.assignment, record.address))
                    record.assignment, record.address = built[record.spec.name].assignment, address
                    if not record.is_handle:
                        registry.forget_batch(group)
                    record.is_handle = False
                    host.take_over(group, built[record.spec.name].group)
                records.add(world, group, record)
                registry.attach_to_backends(group)
                making.watch_communicator(world, group)

    def _finish_world(self, resumption: _core.Resumption) -> None:
        world, history = self._world, self._world.history
        world.occurrences.catch_up(resumption)
        self._new = new = list(history.replaced)
        if history.was_aborted:
            world.set_counts(history.counts)
            # The connection to the store may be a new one.
            for group in records.ours_among(world, registry.jobs_groups()):
                if (spec := records.of(group).spec).torchs_name is None:
                    host.set_store(group, world.store_for(spec.name))
                    registry.notice_store(group)
            if world.store_keeper.is_wanted:
                world.store_keeper.arrange(world.group())
        world.history = history._replace(replaced=(), was_aborted=False)
        if new and world.rank == min(set(range(world.size)).difference(new), default=0):
            _log.warning("resumed with a new process as %s", _core.rank_phrase(new))

    def _delete_spent_keys(self) -> None:
        """Deletes what the old backends had in the stores. It is skipped after a death, since such
        a store may have gone without a word.
        """
        in_use = filter(None, map(records.find, registry.all_groups()))
        kept = {own.address[1] for own in in_use if own.address}
        stores = {own.address[1]: own.address[0] for own in self._spent if own.address}
        deletions: list[Callable[[], object]] = [
            functools.partial(stores[key].delete_key, key) for key in stores.keys() - kept
        ]
        comms = {own.comm for own in self._spent if own.comm and not own.comm.native.groups}
        deletions += [comm.native.delete_keys for comm in comms]
        with contextlib.suppress(NoAnswer, dist.DistError):
            if deletions:
                by_deadline(lambda: [delete() for delete in deletions], self._clock)
