"""Routes torch's own ``new_group`` through ours."""

import reprlib
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from rankgroups._call import pipeline
from rankgroups._torch import registry
from rankgroups.subgroup import new_group

_KEPT_CALLS = 10_000


@dataclass(frozen=True)
class Routing:
    """One call to torch's ``new_group``."""

    ranks: tuple[int, ...] | None
    backend: str
    #: The group's name, if rankgroups built it.
    name: str | None = None
    #: Why the call was left to torch, if it was.
    reason: str | None = None

    @property
    def routed(self) -> bool:
        return self.reason is None


@dataclass(frozen=True)
class RoutingReport:
    installed: bool
    #: The latest calls that concern this rank: for its own groups, and all that were left to torch.
    calls: tuple[Routing, ...]
    #: How many calls were for other ranks' groups, and so cost nothing.
    skipped: int

    def __str__(self) -> str:
        routed = sum(call.routed for call in self.calls)
        lines = [
            f"new_group: {routed} built by rankgroups, {self.skipped} skipped as a non-member, "
            f"{len(self.calls) - routed} left to torch"
        ]
        for call in self.calls:
            ranks = "all ranks" if call.ranks is None else reprlib.repr(call.ranks)
            lines.append(f"  {ranks} {call.backend}: {call.name or f'by torch; {call.reason}'}")
        return "\n".join(lines)


class _Router:
    def __init__(self) -> None:
        self.installed = False
        self.calls: deque[Routing] = deque(maxlen=_KEPT_CALLS)
        self.skipped = 0

    def __call__(self, arguments: dict[str, Any]) -> Any:
        if not dist.is_initialized():
            return NotImplemented
        backend = str(dist.Backend(arguments.get("backend") or dist.get_backend()))
        ranks = arguments.get("ranks")
        if reason := _reason_to_pass(arguments, backend):
            self.calls.append(
                Routing(None if ranks is None else tuple(ranks), backend, None, reason)
            )
            return NotImplemented
        group = new_group(
            ranks,
            arguments.get("timeout"),
            backend,
            arguments.get("backend_options"),
            group_desc=arguments.get("group_desc"),
            device_id=arguments.get("device_id"),
            sort_ranks=arguments.get("sort_ranks", True),
        )
        if isinstance(group, dist.ProcessGroup):
            members = tuple(dist.get_process_group_ranks(group))
            self.calls.append(Routing(members, backend, group.group_name))
            return group
        self.skipped += 1
        return group


def _reason_to_pass(arguments: dict[str, Any], backend: str) -> str | None:
    """Depends only on what is the same on every rank, so that all of them take the same path."""
    if arguments.get("pg_tag"):
        return "torch looks tagged groups up by their tag"
    if registry.delegates_groups():
        return "the default group makes its own subgroups"
    if dist.get_backend() in ("fake", "mpi"):
        return f"a {dist.get_backend()} world has no store to meet in"
    return pipeline.unsupported(backend)


_router = _Router()


def install() -> None:
    """Routes ``torch.distributed.new_group``, however it was imported, through ``new_group``.

    Call it on every rank, before the groups are made. It raises ``NativeUnavailable`` rather than
    fall back: a rank that stayed with torch could not meet peers that did not.
    """
    pipeline.load(["gloo"])
    registry.route_new_group(_router)
    _router.installed = True


def uninstall() -> None:
    """Gives ``new_group`` back to torch. The groups made so far stay usable."""
    registry.route_new_group(None)
    _router.installed = False


def routing_report() -> RoutingReport:
    """What ``install`` has routed, what it has not, and why."""
    return RoutingReport(_router.installed, tuple(_router.calls), _router.skipped)
