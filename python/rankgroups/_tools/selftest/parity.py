"""Compares each door's groups with stock torch's, rank by rank."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from rankgroups._tools.selftest import collectives, doors
from rankgroups._tools.selftest.facts import who
from rankgroups._tools.selftest.results import Failed, Results
from rankgroups._tools.selftest.turns import Turn, Turns
from rankgroups._tools.sums import check_sum
from rankgroups._torch import features


class Parity:
    def __init__(self, turns: Turns, results: Results) -> None:
        self._turns, self._results = turns, results
        self._names = results.settings.collectives
        #: By rank and topic, what stock torch gave.
        self._expected: list[dict[str, str]] = []

    def record_stock(self) -> str:
        self._expected = self._turns.take(
            lambda turn: dict(self._observe(turn, _build(doors.Door(doors.torchs_calls), turn)))
        )
        return f"recorded {sum(map(len, self._expected))} results"

    def compare(self, door: doors.Door) -> str:
        def main(turn: Turn) -> dict[str, Any]:
            built, expected = _build(door, turn), self._expected[turn.rank]
            seen = list(self._observe(turn, built))
            wrong = [
                f"{topic} is {value}, and {expected.get(topic)} on stock torch"
                for topic, value in seen
                if value != expected.get(topic)
            ]
            return {"count": len(seen), "wrong": wrong, "notes": built.notes}

        outcomes, lines = self._turns.take(main, door.sets_device), []
        for own, outcome in zip(self._turns.ranks, outcomes, strict=True):
            lines += [f"{who([own])}: {line}" for line in outcome["wrong"]]
            for note in outcome["notes"]:
                self._results.note(note)
        if lines:
            raise Failed("\n".join(lines))
        return f"{sum(outcome['count'] for outcome in outcomes)} results equal stock torch's"

    def _observe(self, turn: Turn, built: doors.Built) -> Iterator[tuple[str, str]]:
        tuples = {"world": [list(range(turn.world_size))], **doors.tuples_for(turn.world_size)}
        if turn.device.type != "cpu":
            yield "the current device", str(torch.accelerator.current_device_index())
        for label, group, device in built.groups:
            title = f'"{label}" on {device.type}'
            turn.doing = f"in the first all_reduce of {title}"
            check_sum(group, next(own for own in tuples[label] if turn.rank in own), device)
            yield f"the ranks of {title}", collectives.brief(dist.get_process_group_ranks(group))
            yield f"the group rank in {title}", str(dist.get_rank(group))
            yield f"the backend of {title}", str(features.backend_of(group, device).name())
            for name in self._names:
                turn.doing = f"in {name} of {title}"
                member = collectives.Member(group, device)
                yield f"{name} of {title}", collectives.outcome(name, member)


def _build(door: doors.Door, turn: Turn) -> doors.Built:
    turn.doing = "building its groups"
    return door.build(turn)
