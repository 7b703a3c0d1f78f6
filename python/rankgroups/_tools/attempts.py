"""Puts the ranks' saved lines together by attempt, and works out who was missing from each."""

from collections import defaultdict
from dataclasses import dataclass, field

from rankgroups._tools import arrivals as saved
from rankgroups._tools.arrivals import Arrival
from rankgroups.errors import LayoutError

_MOST_MISSING = 1 << 20


@dataclass
class Attempt:
    #: In the order of arrival.
    arrivals: list[Arrival]
    #: The ranks at fault. An unknown host has an empty name.
    missing_hosts: dict[str, list[int]] = field(default_factory=dict)
    #: Whether its processes were started by the ranks of another world, as for a checkpoint.
    is_of_helpers: bool = False
    #: The ranks that come in other processes than to the last default group, beside survivors.
    replaced_hosts: dict[str, list[int]] = field(default_factory=dict)

    @property
    def began(self) -> float:
        return self.arrivals[0].arrived

    @property
    def seconds(self) -> float:
        return (
            max(arrival.arrived + (arrival.seconds or 0) for arrival in self.arrivals) - self.began
        )

    @property
    def verdict(self) -> Arrival:
        """An arrival that failed, or else one that did not finish, or else the first."""
        return max(
            self.arrivals, key=lambda arrival: (arrival.error is not None, arrival.outcome != "ok")
        )

    @property
    def error(self) -> str | None:
        """The verdict's, and then the word of a rank that it blames, if that failed otherwise."""
        text, blamed = self.verdict.error, set(self.missing_ranks)
        others = (v for v in self.arrivals if v.rank in blamed and v.error not in (None, text))
        if text and (own := next(others, None)):
            return f"{text}\nrank {own.rank} on {own.host} did make the call, and got: {own.error}"
        return text

    @property
    def missing_ranks(self) -> list[int]:
        return sorted(rank for ranks in self.missing_hosts.values() for rank in ranks)


def load(folder: str) -> tuple[list[Attempt], list[str]]:
    """The attempts, oldest first, and where the lines are that could not be read."""
    arrivals, damaged = saved.load(folder)
    helpers = _helpers(arrivals)
    attempts = _attempts(
        [arrival for arrival in arrivals if (arrival.host, arrival.pid) not in helpers]
    )
    for attempt in _attempts(
        [arrival for arrival in arrivals if (arrival.host, arrival.pid) in helpers]
    ):
        attempt.is_of_helpers = True
        attempts.append(attempt)
    attempts.sort(key=lambda attempt: attempt.began)
    failed = [each for each in attempts if each.verdict.outcome != "ok"]
    if sum(each.verdict.size - len(each.arrivals) for each in failed) > _MOST_MISSING:
        worst = max((each.verdict for each in failed), key=lambda arrival: arrival.size)
        raise LayoutError(
            f"{folder!r} lacks the lines of over {_MOST_MISSING:,} ranks. Process {worst.pid} on "
            f"{worst.host!r} tells of a call of {worst.size:,}; if that is wrong, remove its file"
        )
    hosts: dict[int, str] = {}
    for attempt in attempts:
        # Helpers and groups between jobs number their ranks for themselves.
        is_apart = attempt.is_of_helpers or attempt.verdict.subject.startswith("connect_group")
        _find_the_missing(attempt, {} if is_apart else hosts)
    _find_the_replaced([each for each in attempts if not each.is_of_helpers])
    return attempts, damaged


def last_start(attempts: list[Attempt]) -> list[Attempt]:
    """The job's latest attempt at its world, and the calls that followed."""
    own = [each for each in attempts if not each.is_of_helpers]
    worlds = [index for index, each in enumerate(own) if each.verdict.call == "world"]
    return own[max(worlds, default=0) :]


def _helpers(arrivals: list[Arrival]) -> set[tuple[str, int]]:
    """The processes whose ancestor had a world before they made their first call. One that starts
    its own peers, as Lightning's rank 0 does, has none until they have all come.
    """
    helpers, seen = set(), set()
    since: dict[tuple[str, int], float] = {}
    for arrival in arrivals:
        process, had = (
            (arrival.host, arrival.pid),
            [(arrival.host, pid) for pid in arrival.ancestors],
        )
        if process not in seen and any(
            since.get(p, arrival.arrived) < arrival.arrived for p in had
        ):
            helpers.add(process)
        seen.add(process)
        if arrival.call == "world" and arrival.outcome == "ok":
            since.setdefault(process, arrival.arrived + (arrival.seconds or 0))
    return helpers


def _attempts(arrivals: list[Arrival]) -> list[Attempt]:
    """An attempt ends when a rank comes a second time, or when all before have left."""
    attempts: list[Attempt] = []
    restarts: list[tuple[Attempt, Attempt]] = []
    latest: dict[tuple[str | None, str], tuple[Attempt, set[int], float]] = {}
    for arrival in arrivals:
        attempt, ranks, end = latest.get((arrival.world, arrival.call), (Attempt([]), set(), 0.0))
        if arrival.rank in ranks or arrival.arrived > end:
            earlier, attempt = attempt, Attempt([])
            if arrival.rank in ranks:
                restarts.append((earlier, attempt))
            ranks, end = set(), 0.0
            attempts.append(attempt)
        attempt.arrivals.append(arrival)
        ranks.add(arrival.rank)
        # Hosts' clocks differ, so only a failure's end is sure to come before the next arrival.
        stay = arrival.seconds if arrival.error and arrival.seconds is not None else arrival.timeout
        latest[arrival.world, arrival.call] = attempt, ranks, max(end, arrival.arrived + stay)
    for earlier, later in restarts:
        _move_early_comers(earlier, later)
    return sorted(attempts, key=lambda attempt: attempt.began)


def _move_early_comers(earlier: Attempt, restart: Attempt) -> None:
    """A rank that a killed attempt lacked may come first after the restart, and then looks like a
    latecomer to the dead attempt. The restart is taken to lie in the longest gap between arrivals.
    """
    settled = {arrival.rank for arrival in restart.arrivals} | set(restart.verdict.missing_ranks)
    arrivals = earlier.arrivals
    last = max((i for i, arrival in enumerate(arrivals) if arrival.rank in settled), default=0)
    if arrivals[last].seconds is None:
        times = [*(arrival.arrived for arrival in arrivals), restart.began]
        cut = max(range(last + 1, len(times)), key=lambda i: times[i] - times[i - 1])
        earlier.arrivals, restart.arrivals = arrivals[:cut], arrivals[cut:] + restart.arrivals


def _find_the_missing(attempt: Attempt, hosts: dict[int, str]) -> None:
    """``hosts`` gathers those of the job's ranks from attempt to attempt."""
    verdict, arrivals = attempt.verdict, attempt.arrivals
    if silent := _silent_hosts(arrivals):
        hosts.clear()
    hosts.update({rank: arrival.host for arrival in arrivals for rank in arrival.neighbours})
    hosts.update({rank: host for host, own in verdict.missing_hosts.items() for rank in own})
    hosts.update({arrival.rank: arrival.host for arrival in arrivals})
    missing = set(verdict.missing_ranks)
    # Without rank 0 there is no store, so no rank has heard of any other.
    is_unheard = verdict.call == "world" and all(arrival.rank for arrival in arrivals)
    if verdict.outcome != "ok" and (is_unheard or not missing):
        members = next((arrival.members for arrival in arrivals if arrival.members), [])
        everyone = range(verdict.size) if isinstance(members, str) else members
        missing |= set(everyone) - {arrival.rank for arrival in arrivals}
    is_certain = len(silent) == 1 and all(arrival.neighbours for arrival in arrivals)
    by_host = defaultdict(list)
    for rank in sorted(missing):
        by_host[hosts.get(rank, silent[0] if is_certain else "")].append(rank)
    unplaced = silent if "" in by_host else []
    attempt.missing_hosts = {host: [] for host in unplaced} | dict(by_host)


def _find_the_replaced(attempts: list[Attempt]) -> None:
    processes: set[tuple[str, int]] = set()
    for attempt in attempts:
        if attempt.verdict.call == "world" and attempt.verdict.outcome == "ok":
            new = [each for each in attempt.arrivals if (each.host, each.pid) not in processes]
            for arrival in sorted(new, key=lambda each: each.rank):
                if len(new) < len(attempt.arrivals):
                    attempt.replaced_hosts.setdefault(arrival.host, []).append(arrival.rank)
            processes = {(each.host, each.pid) for each in attempt.arrivals}


def _silent_hosts(arrivals: list[Arrival]) -> list[str]:
    """Those that the launcher lists, and from which nobody came."""
    listed = next((arrival.listed_hosts for arrival in arrivals if arrival.listed_hosts), [])
    came = {arrival.listed_as for arrival in arrivals}
    return [host for host in listed if host not in came] if came <= set(listed) else []
