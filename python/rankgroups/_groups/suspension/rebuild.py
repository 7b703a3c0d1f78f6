"""Builds new communicators for suspended groups, and hands them over once all are there."""

import contextlib
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import ProcessGroup

import rankgroups
from rankgroups import _core
from rankgroups._calls import arguments, pipeline
from rankgroups._calls.background import NoAnswer, by_deadline
from rankgroups._calls.engines.base import Built
from rankgroups._calls.request import Request
from rankgroups._calls.spec import GroupSpec
from rankgroups._calls.world import World
from rankgroups._core import Clock
from rankgroups._groups import records
from rankgroups._groups.records import Call, KeptAddress
from rankgroups._groups.suspension import agreement, choice, release
from rankgroups._groups.suspension.choice import record
from rankgroups._torch import registry
from rankgroups.errors import Error


class Rebuild:
    """Leaving it drops what has not been handed over, so after a failure nothing has changed."""

    def __init__(self, world: World, clock: Clock) -> None:
        self._world, self._clock = world, clock
        # Another thread's abort may have released this one, and still be closing the groups.
        with world.suspensions.abort_lock:
            self._aborts = world.suspensions.aborts
        self._built: dict[str, Built] = {}

    def __enter__(self) -> "Rebuild":
        return self

    def __exit__(self, *_: object) -> None:
        host, spare = rankgroups._host, [built.group for built in self._built.values()]
        released = list(map(host.release, reversed(spare)))
        self._built.clear()
        with contextlib.suppress(NoAnswer):
            if released:
                by_deadline(lambda: host.close_all(released, True), Clock(_core.seconds("abort")))

    def require_no_abort(self) -> None:
        if self._world.suspensions.aborts != self._aborts:
            raise Error("abort was called during resume; the groups are still suspended")

    def excuse_abort(self) -> None:
        self._aborts = self._world.suspensions.aborts

    def request_again(self, call: Call, margin: float = 0.0) -> Request:
        """As it was first made, so that a new process can be making it for the first time."""
        request = Request(world=self._world, **call.fields)
        request.terms, request.init_timeout = (), None
        request.subject = "resume" if request.makes_world else f"the resume of {request.subject}"
        request.startup_timeout = arguments.time_left(self._clock) + timedelta(seconds=margin)
        return request

    def in_one_batch(self, members: tuple[int, ...] | None, groups: list[ProcessGroup]) -> None:
        world, series = self._world, choice.series("resume", members)
        request = arguments.for_suspension(world, "resume", members, series, self._clock)
        request.engine, request.terms = "native", agreement.terms(members, groups)
        request.is_resume, request.balance = True, agreement.balance(world, members, groups)
        request.number = world.calls.get(series, 0)
        request.key, request.is_local = f"{series}-{request.number}", len(members or ()) == 1
        specs = [
            record(group).spec._replace(device=group.bound_device_id or record(group).spec.device)
            for group in groups
        ]
        with agreement.explained(world, "resume", groups, self._clock):
            verdict = self.build(request, specs)
        store = verdict.further_store or world.connection.store
        key = f"rankgroups/{verdict.epoch:016x}/later/{world.rank}"
        if any(self._built[spec.name].on_demand and "gloo" in spec.libraries for spec in specs):
            world.suspensions.addresses_kept.append(KeptAddress(store, key, groups))

    def build(self, request: Request, specs: Sequence[GroupSpec]) -> _core.Verdict:
        world, watch = self._world, request.watch

        def watch_both() -> None:
            self.require_no_abort()
            if watch is not None:
                watch()

        def commit(epoch: int, built: dict[str, Built]) -> None:
            self._built.update(built)
            for each in built.values():
                if each.assignment:
                    each.assignment.keep(world)
            if request.makes_world:
                world.begin_epoch(epoch)
            elif request.is_resume:
                world.calls[request.series] = request.number + 1

        request.watch = watch_both
        return pipeline.run_named(request, specs, commit)

    def hand_over(self, groups: list[ProcessGroup], with_stores: bool) -> None:
        world = self._world
        rankgroups._host.close_all(release.take_backends(world, groups), True)
        with world.suspensions.backends_lock:
            self.require_no_abort()
            for group in groups:
                own = record(group)
                built = self._built[own.spec.name]
                rankgroups._host.take_over(group, built.group, with_stores)
                del self._built[own.spec.name]
                own.assignment, own.state = built.assignment, "live"
                records.add(world, group, own)
                registry.attach_to_backends(group, str(dist.get_backend(group)))
                rankgroups._host.bar(group, None)
