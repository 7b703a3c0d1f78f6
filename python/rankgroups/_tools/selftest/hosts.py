"""The checks that need no group: who is there, what each runs, and whether it is ready."""

import functools
from collections.abc import Callable
from dataclasses import asdict

from rankgroups._api.startup import load_native
from rankgroups._calls.engines import choice
from rankgroups._tools import launch
from rankgroups._tools.selftest import facts
from rankgroups._tools.selftest.facts import Facts, who
from rankgroups._tools.selftest.jobs import Absent, Job
from rankgroups._tools.selftest.results import Failed, Results
from rankgroups.errors import Error

#: Gives the findings of ``rankgroups doctor``.
Doctor = Callable[[], list[dict[str, str]]]

_COMPILE_SECONDS = 600.0
# Ranks that differ in these still work together.
_HARMLESS = ("Python", "the model")


def call_the_roll(job: Job, results: Results) -> str:
    try:
        answers = job.gather("roll", asdict, results.settings.timeout)
    except Absent as error:
        results.ranks = [Facts(**answer) for answer in error.answers]
        results.missing_ranks = error.missing_ranks
        raise
    job.ranks = results.ranks = [Facts(**answer) for answer in answers]
    return f"all {job.world_size} ranks answered"


def compare_versions(job: Job, results: Results) -> str:
    ranks, own = results.ranks, {**asdict(results.settings), "world size": job.world_size}
    settings = job.gather("settings", lambda _: own, results.settings.timeout)
    values = [
        {"the kind of device": each.kind, **each.versions, "the model": each.model, **theirs}
        for each, theirs in zip(ranks, settings, strict=True)
    ]
    problems = []
    for topic in dict.fromkeys(topic for each in values for topic in each):
        text = facts.difference(topic, [(each, values[each.rank].get(topic)) for each in ranks])
        if text and topic in _HARMLESS:
            results.note(text)
        elif text:
            problems.append(text)
    if problems:
        cure = "Give every rank the same packages, kind of device and arguments."
        raise Failed("\n".join([cure, *problems]))
    shown = (f"{name} {text}" for name, text in ranks[0].versions.items() if name != "sources")
    return ", ".join(shown)


def check_installation(job: Job, results: Results, doctor: Doctor) -> str:
    """Compiles what is missing, here, so that every trial's processes inherit it."""

    @functools.cache
    def problems(kind: str) -> list[str]:
        try:
            load_native()
            choice.load(["nccl"] * (kind == "cuda"))
            findings = launch.run_forked(doctor, results.settings.timeout)
        except Error as error:
            return [str(error)]
        # Without its own NCCL module rankgroups uses torch's class, and later checks note that.
        return [
            f"{finding['topic']}: {finding['detail']}"
            for finding in findings
            if finding["status"] == "problem" and finding["topic"] != "nccl module"
        ]

    timeout = results.settings.timeout + _COMPILE_SECONDS
    answers = job.gather("installation", lambda own: problems(own.kind), timeout)
    pairs = [(own, text) for own in results.ranks for text in answers[own.rank]]
    if pairs:
        raise Failed("\n".join(f"{who(own)}: {t}" for t, own in facts.by_value(pairs).items()))
    return "the C++ loads, and doctor finds no problem"
