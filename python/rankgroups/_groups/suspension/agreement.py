"""The roll calls of a suspension, in which members compare the groups that each has named."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence

import torch.distributed as dist
from torch.distributed import ProcessGroup

from rankgroups import _core
from rankgroups._calls import arguments, pipeline
from rankgroups._calls.background import NoAnswer, by_deadline
from rankgroups._calls.request import Request
from rankgroups._calls.store.calls import peek
from rankgroups._calls.world import World
from rankgroups._core import Clock
from rankgroups._groups.suspension import choice
from rankgroups._groups.suspension.choice import record, title
from rankgroups.errors import PlanMismatch

Members = tuple[int, ...] | None


def roll_call(
    world: World, call: str, members: Members, clock: Clock, groups: Sequence[ProcessGroup] = ()
) -> Request:
    request = arguments.for_suspension(world, call, members, choice.series(call, members), clock)
    request.terms, request.balance = terms(members, groups), balance(world, members, groups)
    return request


def terms(members: Members, groups: Sequence[ProcessGroup]) -> list[tuple[str, str]]:
    """For a call over one set of ranks, whose members all have the same groups."""
    specs = [record(group).spec for group in groups] if members else []
    return [("group", f"{spec.handle} {spec.name}") for spec in specs]


def balance(world: World, members: Members, groups: Sequence[ProcessGroup]) -> int | None:
    """For a call of all ranks. Each member of a group adds its hash, and the first takes all of
    those away again.
    """
    if members is not None:
        return None
    total = 0
    for spec in (record(group).spec for group in groups):
        digest = int.from_bytes(hashlib.sha256(spec.name.encode()).digest()[:8], "little")
        total += digest * (1 - len(spec.ranks) * (spec.ranks[0] == world.rank))
    return total % (1 << 64)


@contextlib.contextmanager
def explained(
    world: World, call: str, groups: Sequence[ProcessGroup], clock: Clock
) -> Iterator[None]:
    """A balance shows only that ranks disagree. They then find out over which groups."""
    try:
        yield
    except PlanMismatch as error:
        if not str(error).startswith(_core.UNBALANCED):
            raise
        lines = [f"the ranks disagree on which groups {call} takes."]
        with contextlib.suppress(NoAnswer, dist.DistError):
            lines += _disputes(world, groups, clock) or ["The other ranks' errors name the groups."]
        lines.append("Pass a group, or destroy it, on all of its members or on none.")
        raise PlanMismatch("\n  ".join(lines)) from None


def _disputes(world: World, groups: Sequence[ProcessGroup], clock: Clock) -> list[str]:
    request = roll_call(world, "compare", None, clock)
    prefix = f"rankgroups/{world.epoch or 0:016x}/named/{world.calls.get(request.series, 0)}"
    store = dist.PrefixStore(prefix, world.connection.store)

    def sign() -> None:
        for group in groups:
            store.append(record(group).spec.name, f"{world.rank} ")  # type: ignore[attr-defined]
        # Appending waits for no answer.
        store.check(["signed"])

    def read() -> Iterator[str]:
        for group in groups:
            spec = record(group).spec
            signed = map(int, (peek(store, spec.name) or b"").split())
            if others := sorted(set(spec.ranks).difference(signed)):
                yield f"{title(group)}: left out or destroyed by {_core.rank_phrase(others)}."

    by_deadline(sign, clock)
    pipeline.run(request)
    return list(dict.fromkeys(by_deadline(lambda: list(read()), clock)))
