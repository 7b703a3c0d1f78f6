"""The one native call that takes a request to its verdict."""

import os
from collections.abc import Callable

from rankgroups import _core
from rankgroups._calls import background, exit
from rankgroups._calls.engines.base import Engine
from rankgroups._calls.request import Request
from rankgroups._layout import environment, values
from rankgroups._torch import patches
from rankgroups.errors import Error, PeerFailed, PlanMismatch, StartupTimeout

#: By outcome, our class and the one that torch would raise.
_CLASSES: dict[str, tuple[type[Error], str]] = {
    "mismatch": (PlanMismatch, "DistStoreError"),
    "timeout": (StartupTimeout, "DistStoreError"),
    "peer failed": (PeerFailed, "DistStoreError"),
    "no store": (StartupTimeout, "DistNetworkError"),
    "store lost": (PeerFailed, "DistNetworkError"),
    "cannot serve": (Error, "DistNetworkError"),
    "local": (Error, "DistStoreError"),
}


def run(
    request: Request,
    engine: Engine | None,
    clock: _core.Clock,
    commit: Callable[[int], None] = lambda _: None,
) -> _core.Verdict:
    """Calls ``commit`` with the epoch if the members commit, and otherwise cancels the engine. If a
    signal handler raises meanwhile, it does so again.
    """
    request.world.connection.make_ready(request.world.rank, clock)
    interfaces, pid = environment.gloo_interfaces(), os.getpid()
    call = _core.Call(
        request, engine, clock, interfaces[0] if interfaces else None, background.warn
    )
    try:
        # Signal handlers run between waits. The call goes on meanwhile.
        while not call.wait():
            if os.getpid() != pid:
                raise Error(
                    f"this process was forked during {request.subject}, and cannot finish it"
                )
            if request.watch is not None:
                request.watch()
        verdict = _settle(call, engine, commit)
    except BaseException as interruption:
        if os.getpid() != pid:
            exit.never_free(call, engine)
            raise
        call.interrupt(interruption)
        # Peers count on a commit, so it is honoured even on the way out with Ctrl-C.
        _settle(call, engine, commit)
        raise
    if verdict.outcome != "committed":
        raise _error(verdict)
    return verdict


def _settle(
    call: _core.Call, engine: Engine | None, commit: Callable[[int], None]
) -> _core.Verdict:
    verdict = call.finish()
    background.forget(verdict.threads)
    if verdict.outcome == "committed":
        assert verdict.epoch is not None
        commit(verdict.epoch)
    elif engine is not None:
        engine.cancel()
    return verdict


def _error(verdict: _core.Verdict) -> BaseException:
    if verdict.outcome == "raised":
        assert verdict.cause is not None
        return verdict.cause
    ours, torchs = _CLASSES[verdict.outcome]
    if verdict.outcome == "peer failed" and verdict.began_to_connect:
        # Once it is connecting, a rank of torch's hears of it from its backend.
        torchs = "DistBackendError"
    error = ours(verdict.message).like(torchs)
    if isinstance(error, StartupTimeout):
        error.missing_ranks = verdict.missing_ranks
        error.missing_hosts = values.by_host(verdict.hosts)
    error.retryable, error.__cause__ = verdict.is_retryable, verdict.cause
    if not verdict.speaks:
        _abridge(error)
    return error


def _abridge(error: Error) -> None:
    """The first two lines say what happened and who is at fault."""
    gist = " ".join(line.strip() for line in str(error).splitlines()[:2])
    error.brief = f"{type(error).__name__}: {gist} (The call's lowest live rank prints more.)"
    patches.abridge_errors()
