"""Compares each entry point's groups with stock torch's, rank by rank."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from rankgroups._tools.selftest import collectives, entry_points
from rankgroups._tools.selftest.facts import who
from rankgroups._tools.selftest.results import Failed, Results
from rankgroups._tools.selftest.trials import Trial, Trials
from rankgroups._tools.sums import check_sum
from rankgroups._torch import features


class Parity:
    def __init__(self, trials: Trials, results: Results) -> None:
        self._trials, self._results = trials, results
        self._names = results.settings.collectives
        #: By rank and topic, what stock torch gave.
        self._expected: list[dict[str, str]] = []

    def record_stock(self) -> str:
        self._expected = self._trials.run(
            lambda trial: dict(
                self._observe(
                    trial, _build(entry_points.EntryPoint(entry_points.torchs_calls), trial)
                )
            )
        )
        return f"recorded {sum(map(len, self._expected))} results"

    def compare(self, entry_point: entry_points.EntryPoint) -> str:
        def main(trial: Trial) -> dict[str, Any]:
            built, expected = _build(entry_point, trial), self._expected[trial.rank]
            seen = list(self._observe(trial, built))
            wrong = [
                f"{topic} is {value}, and {expected.get(topic)} on stock torch"
                for topic, value in seen
                if value != expected.get(topic)
            ]
            return {"count": len(seen), "wrong": wrong, "notes": built.notes}

        outcomes, lines = self._trials.run(main, entry_point.sets_device), []
        for own, outcome in zip(self._trials.ranks, outcomes, strict=True):
            lines += [f"{who([own])}: {line}" for line in outcome["wrong"]]
            for note in outcome["notes"]:
                self._results.note(note)
        if lines:
            raise Failed("\n".join(lines))
        return f"{sum(outcome['count'] for outcome in outcomes)} results equal stock torch's"

    def _observe(self, trial: Trial, built: entry_points.Built) -> Iterator[tuple[str, str]]:
        tuples = {
            "world": [list(range(trial.world_size))],
            **entry_points.tuples_for(trial.world_size),
        }
        if trial.device.type != "cpu":
            yield "the current device", str(torch.accelerator.current_device_index())
        for label, group, device in built.groups:
            title = f'"{label}" on {device.type}'
            trial.doing = f"in the first all_reduce of {title}"
            check_sum(group, next(own for own in tuples[label] if trial.rank in own), device)
            yield f"the ranks of {title}", collectives.brief(dist.get_process_group_ranks(group))
            yield f"the group rank in {title}", str(dist.get_rank(group))
            yield f"the backend of {title}", str(features.backend_of(group, device).name())
            for name in self._names:
                trial.doing = f"in {name} of {title}"
                member = collectives.Member(group, device)
                yield f"{name} of {title}", collectives.outcome(name, member)


def _build(entry_point: entry_points.EntryPoint, trial: Trial) -> entry_points.Built:
    trial.doing = "building its groups"
    return entry_point.build(trial)
