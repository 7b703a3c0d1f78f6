"""What the checks found: as JSON and as text."""

import json
import statistics
import textwrap
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from rankgroups._layout.values import printable
from rankgroups._tools.selftest.facts import Facts, who
from rankgroups._tools.tables import table
from rankgroups.errors import Error

FORMAT = "rankgroups-selftest"
VERSION = 1

_SHOWN_LINES = 12


class Failed(Error):
    """A check did not pass. ``trace`` is the traceback behind it, if there is one."""

    def __init__(self, message: str, trace: str | None = None) -> None:
        super().__init__(message)
        self.trace = trace


@dataclass(frozen=True)
class Settings:
    collectives: list[str]
    rounds: int
    timeout: float


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    seconds: float = 0.0
    traceback: str | None = None


@dataclass
class Results:
    """Rewrites its file after each check, so that a run that is cut short leaves what it found."""

    settings: Settings
    path: Path | None
    ranks: list[Facts] = field(default_factory=list)
    missing_ranks: list[int] = field(default_factory=list)
    mesh: dict[str, int] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: By contender, the slowest rank's seconds in each round.
    startup: dict[str, list[float]] = field(default_factory=dict)
    #: For "separate" and "shared": the most "communicators", "seconds" and "bytes" in each round.
    sharing: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    finished: bool = False

    @property
    def ok(self) -> bool:
        return self.finished and all(check.status != "failed" for check in self.checks)

    def check(self, name: str, function: Callable[[], str]) -> bool:
        """``function`` says what it showed, or raises."""
        start = time.monotonic()
        try:
            detail = function()
        except Error as error:
            trace = error.trace if isinstance(error, Failed) else None
            self.add(Check(name, "failed", str(error), time.monotonic() - start, trace))
            return False
        self.add(Check(name, "passed", detail, time.monotonic() - start))
        return True

    def add(self, check: Check) -> None:
        self.checks.append(check)
        self.save()

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def save(self) -> None:
        if self.path is None:
            return
        try:
            self.path.write_text(json.dumps(self.data(), indent=1) + "\n")
        except OSError as error:
            raise Error(
                f"cannot write {str(self.path)!r}: {error.strerror}; give another --output"
            ) from None

    def data(self) -> dict[str, Any]:
        fields = {name: value for name, value in asdict(self).items() if name != "path"}
        return {"format": FORMAT, "version": VERSION, "ok": self.ok, **fields}

    def text(self) -> str:
        failed = [check for check in self.checks if check.status == "failed"]
        rows = [
            (check.name, check.status, "see below" if check in failed else check.detail)
            for check in self.checks
        ]
        verdict = f"{len(failed)} of {len(rows)} checks failed" if failed else "No check failed"
        sections = [
            self._heading(),
            table(("check", "status", "detail"), rows),
            self._times(),
            "\n".join(f"Note: {printable(note)}" for note in self.notes),
            *map(_failure, failed),
            f"{verdict}." + f" The results are in {printable(str(self.path))}." * bool(self.path),
        ]
        return "\n\n".join(filter(None, sections))

    def _heading(self) -> str:
        if not self.ranks:
            return ""
        first = self.ranks[0]
        return (
            f"rankgroups {first.versions['rankgroups']} and torch {first.versions['torch']} on "
            f"{printable(first.model)}: {who(self.ranks)}"
        )

    def _times(self) -> str:
        medians = {name: statistics.median(own) for name, own in self.startup.items()}
        if not medians:
            return ""
        baseline = next(iter(medians.values()))
        rows = [
            (
                name,
                f"{medians[name] * 1e3:.0f} ({min(own) * 1e3:.0f}-{max(own) * 1e3:.0f})",
                f"{medians[name] / baseline:.2f}",
            )
            for name, own in self.startup.items()
        ]
        axes = ",".join(f"{axis}={size}" for axis, size in self.mesh.items())
        return table((f"start-up of {axes}", "ms (range)", "x the first"), rows)


def _failure(check: Check) -> str:
    lines = [printable(line) for line in check.detail.split("\n")]
    if len(lines) > _SHOWN_LINES:
        lines[_SHOWN_LINES:] = [f"... and {len(lines) - _SHOWN_LINES} more lines in the file"]
    return f"{check.name} failed:\n" + textwrap.indent("\n".join(lines), "  ")
