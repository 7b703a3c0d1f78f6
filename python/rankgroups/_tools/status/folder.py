"""A job's calls, as far as its ranks have written them to a ``RANKGROUPS_REPORT_DIR``."""

from collections import defaultdict

from rankgroups._tools import attempts
from rankgroups._tools.attempts import Attempt
from rankgroups._tools.status.view import SeenCall, View


class Folder:
    def __init__(self, path: str) -> None:
        self._path = path

    def look(self) -> View:
        first, *later = attempts.last_start(attempts.load(self._path)[0])
        # A failure that a later attempt at the same call has made good is of no interest.
        latest = {(each.verdict.world, each.verdict.call): each for each in later}
        unsettled = [each for each in latest.values() if each.verdict.outcome != "ok"]
        calls = [_call(each) for each in (first, *unsettled)]
        note = "A folder does not show whether these processes are still running."
        return View(self._path, calls, note=note * any(call.is_stuck for call in calls))


def _call(attempt: Attempt) -> SeenCall:
    verdict, arrived = attempt.verdict, defaultdict(list)
    for arrival in sorted(attempt.arrivals, key=lambda arrival: arrival.rank):
        arrived[arrival.host].append(arrival.rank)
    unfinished = "gathering" if attempt.missing_hosts else "connecting"
    return SeenCall(
        verdict.subject,
        {"ok": "done", "unfinished": unfinished}.get(verdict.outcome, "failed"),
        verdict.size,
        attempt.began,
        min(arrival.arrived + arrival.timeout for arrival in attempt.arrivals),
        attempt.error,
        dict(arrived),
        attempt.missing_hosts,
    )
