"""Seeded random programs, each step of which comes with the states that it must leave."""

import copy
import random
from dataclasses import dataclass, field

SIZE = 4
#: Under NCCL a group's label says whether it is lazy, and whether it shares.
LABELS = ("plain", "lazy", "shared", "lazy-shared")


@dataclass
class Group:
    ranks: tuple
    label: str
    #: "live", "paused", "ended" (by torch's own call) or "released".
    state: str = "live"
    #: ``None`` where the model does not say.
    has_connected: bool | None = True


@dataclass
class Step:
    action: str
    #: By number. The world is 0.
    groups: list
    #: The member that does something other than the rest.
    odd: int
    on_thread: bool
    after: dict = field(default_factory=dict)


class Program:
    def __init__(self, seed, on_nccl, can_pause):
        self.seed, self.on_nccl, self._rng = seed, on_nccl, (rng := random.Random(seed))
        self.is_routed, self.connect = rng.random() < 0.6, rng.choice(["eager", "on_demand"])
        self.has_lazy_world = on_nccl and rng.random() < 0.3
        self._groups = {0: Group(tuple(range(SIZE)), "world", "live", not self.has_lazy_world)}
        self._sets = [tuple(sorted(rng.sample(range(SIZE), rng.randint(1, SIZE)))) for _ in "abc"]
        weights = {"make": 10, "sum": 10, "send": 4, "batch": 3, "destroy": 3, "suspend": 6}
        weights |= {"pause": 4 * can_pause, "resume": 10, "abort": 3, "block": 3, "abort alone": 1}
        weights |= {"torch abort": 1, "torch shutdown": 1, "replace": 1.5, "stay away": 0.1}
        self.steps = []
        while len(self.steps) < 24:
            self._try(rng.choices(list(weights), list(weights.values()))[0], self._some())
        for action in ("abort", "resume", "sum"):
            self._try(action, list(self._groups))

    def _some(self):
        share = self._rng.choice([0.3, 0.6, 1])
        return [number for number in self._groups if self._rng.random() < share]

    def _sharers(self, group):
        if not (self.on_nccl and "shared" in group.label):
            return [group]
        return [g for g in self._groups.values() if g.ranks == group.ranks and "shared" in g.label]

    def _joins_a_paused_one(self, group):
        """It would get a communicator of its own, and the model has only one for all sharers."""
        states = {each.state for each in self._sharers(group)}
        return "paused" in states and "live" not in states

    def _try(self, action, numbers):
        """Adds the step if it can be taken."""
        rng, groups = self._rng, self._groups
        if action == "make":
            new = Group(rng.choice(self._sets), rng.choice(LABELS))
            if self._joins_a_paused_one(new):
                return
            if self.on_nccl and new.label != "plain":
                new.has_connected = False if new.label == "lazy" else None
            groups[(numbers := [len(self.steps) + 1])[0]] = new
        elif action in ("send", "batch", "block", "stay away"):
            numbers = [n for n in numbers if groups[n].state == "live" and groups[n].ranks[1:]][-1:]
        elif action in ("destroy", "torch abort", "torch shutdown"):
            numbers = [
                n for n in numbers if n and (action == "destroy" or groups[n].state == "live")
            ]
            numbers = numbers[-1:]
        elif action == "abort alone":
            numbers = [n for n in numbers if groups[n].state == "released"]
        elif action == "sum":
            # A gloo group that torch has ended goes on working, as on stock torch.
            numbers = [n for n in numbers if self.on_nccl or groups[n].state != "ended"]
        elif action == "replace":
            numbers = list(groups)
        elif action == "resume":
            built = [groups[n] for n in numbers if groups[n].state in ("ended", "released")]
            if any(map(self._joins_a_paused_one, built)):
                return
        if numbers:
            odd = rng.choice(groups[numbers[0]].ranks)
            for number in numbers:
                self._apply(action, number)
            self.steps.append(Step(action, numbers, odd, rng.random() < 0.3, copy.deepcopy(groups)))

    def _apply(self, action, number):
        group = self._groups[number]
        holders = [each for each in self._sharers(group) if each.state in ("live", "paused")]
        if action == "destroy":
            del self._groups[number]
        elif action in ("sum", "batch") and group.state == "live":
            # After a send, a batch may go through the pairs alone.
            is_known = group.has_connected is not None or (action, group.label) == ("sum", "lazy")
            group.has_connected = True if is_known else None
        elif action == "send":
            group.has_connected = group.has_connected or None
        elif action == "suspend":
            group.state = "released"
        elif action == "pause" and group.state == "live":
            group.state = "paused"
        elif action in ("resume", "replace"):
            group.state = "live"
            # Nobody remembers a group whose only member has died.
            if action == "replace" and len(group.ranks) == 1 and group.label == "lazy":
                group.has_connected = None
        elif action in ("abort", "block"):
            for each in (group, *(holders if group.state in ("live", "paused") else ())):
                each.state = "released"
        elif action in ("torch abort", "torch shutdown"):
            for each in holders if action == "torch abort" else [group]:
                each.state = "ended"
