"""Which ranks suspend or resume which groups together."""

import threading

from torch.distributed import ProcessGroup

from rankgroups._calls.requests import Members
from rankgroups._calls.spec import WORLD_NAME
from rankgroups._groups import records

#: Held for a whole suspend or resume. An abort does not wait for it.
one_at_a_time = threading.RLock()


def of(groups: list[ProcessGroup]) -> list[tuple[Members, list[ProcessGroup]]]:
    """With the world among them there is one call, and otherwise one for each set of ranks."""
    by_members: dict[Members, list[ProcessGroup]] = {}
    for group in groups:
        spec = records.of(group).spec
        if spec.name == WORLD_NAME:
            return [(None, groups)]
        by_members.setdefault(tuple(sorted(spec.ranks)), []).append(group)
    return list(by_members.items())
