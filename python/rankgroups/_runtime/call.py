"""The one native call that takes a request to its verdict."""

from collections.abc import Callable

from rankgroups import _core
from rankgroups._layout import environment, values
from rankgroups._runtime import background
from rankgroups._runtime.engines.base import Engine
from rankgroups._runtime.request import Request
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
    """Calls ``commit`` with the epoch if the members commit, and otherwise cancels the engine."""
    request.world.connection.make_ready(request.world.rank, clock)
    interfaces = environment.gloo_interfaces()
    call = _core.Call(
        request, engine, clock, interfaces[0] if interfaces else None, background.warn
    )
    try:
        # Signal handlers run between waits. The call goes on meanwhile.
        while not call.wait():
            pass
    except BaseException as interruption:
        call.interrupt(interruption)
        raise
    finally:
        verdict = call.finish()
        # Peers count on a commit, so it is honoured even on the way out with Ctrl-C.
        if verdict.outcome == "committed":
            assert verdict.epoch is not None
            commit(verdict.epoch)
        elif engine is not None:
            engine.cancel()
        background.forget(verdict.threads)
    if verdict.outcome != "committed":
        raise _error(verdict)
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
