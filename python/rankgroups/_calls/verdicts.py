"""The error for each way in which a call can fail."""

from rankgroups import _core
from rankgroups._calls.requests import Holdings
from rankgroups._layout import values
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


def error_for(verdict: _core.Verdict) -> BaseException:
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


def disagreement(subject: str, holdings: Holdings, resumption: _core.Resumption) -> PlanMismatch:
    """Returns the error of members that have brought different groups to a call."""
    how = "left out or destroyed" if subject == "resume" else "left out, aborted or destroyed"
    disputes = [
        f"{holdings.specs[name].title}: {how} by {_core.rank_phrase(ranks)}."
        for name, ranks in resumption.left_out
    ]
    lines = [
        f"the ranks disagree on which groups {subject} takes.",
        *dict.fromkeys(disputes or ["The other ranks' errors name the groups."]),
        "Pass a group, or destroy it, on all of its members or on none.",
    ]
    return PlanMismatch("\n  ".join(lines))
