"""Prepares the roll call before a lazy NCCL communicator's init, which the C++ then makes."""

import weakref
from collections.abc import Callable
from datetime import timedelta

from rankgroups import _core
from rankgroups._calls import background, journal, verdicts
from rankgroups._calls.requests import CheckIn
from rankgroups._calls.spec import GroupSpec
from rankgroups._calls.world import World
from rankgroups._layout import environment
from rankgroups._torch import features
from rankgroups.errors import StartupTimeout

_CURE = (
    "The group is lazy. If its members do not all start to use it together, leave it out of "
    "RANKGROUPS_LAZY, or call rankgroups.warm_up first."
)


def prepare(
    world: World, spec: GroupSpec, least_timeout: timedelta, is_resume: bool
) -> _core.FirstUse:
    members, made_in, is_on_request = tuple(spec.ranks), weakref.ref(world), spec.lazy
    check_in = CheckIn(
        "",
        f"the first use of {spec.title}",
        members,
        terms=[] if list(members) == sorted(members) else [("the order of ranks", str(members))],
        compared=spec.compared,
        # A call that commits deletes its keys, which would otherwise pile up with each resume.
        all_or_nothing=is_resume,
    )

    def error_for(verdict: _core.Verdict) -> BaseException:
        error = verdicts.error_for(verdict)
        if is_on_request and isinstance(error, StartupTimeout):
            error.args = (f"{error}\n  {_CURE}",)
        return error

    def enter(key: str, ranks: list[int], clock: _core.Clock) -> Callable[..., None]:
        if (own := made_in()) is None:
            return lambda _: None
        call = check_in._replace(key=key, members=tuple(ranks))
        return features.untraced(journal.enter(own, call, clock))

    return _core.FirstUse(
        world,
        check_in,
        least_timeout,
        environment.first_gloo_interface(),
        background.warn,
        features.untraced(error_for),
        features.untraced(enter) if journal.is_kept() else None,
    )
