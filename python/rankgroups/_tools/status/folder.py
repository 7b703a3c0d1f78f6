"""A job's calls, as far as its ranks have written them to a ``RANKGROUPS_REPORT_DIR``."""

from collections import defaultdict

from rankgroups._tools import attempts
from rankgroups._tools.attempts import Attempt
from rankgroups._tools.status.view import Call, View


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


def _call(attempt: Attempt) -> Call:
    verdict, arrived = attempt.verdict, defaultdict(list)
    for visit in sorted(attempt.visits, key=lambda visit: visit.rank):
        arrived[visit.host].append(visit.rank)
    unfinished = "gathering" if attempt.missing_hosts else "connecting"
    return Call(
        verdict.subject,
        {"ok": "done", "unfinished": unfinished}.get(verdict.outcome, "failed"),
        verdict.size,
        attempt.began,
        min(visit.arrived + visit.timeout for visit in attempt.visits),
        attempt.error,
        dict(arrived),
        attempt.missing_hosts,
    )
