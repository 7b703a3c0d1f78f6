"""How a world's groups were used, for ``RANKGROUPS_REPORT_DIR`` and ``RANKGROUPS_REPORT``.

Both are written when the default group goes, or else at exit.
"""

import itertools
import json
import os
import sys
import time
import weakref
from dataclasses import asdict

from torch.distributed import ProcessGroup

from rankgroups._build.loader import host
from rankgroups._calls import journal
from rankgroups._calls.engines import nccl
from rankgroups._calls.requests import Settings
from rankgroups._calls.world import World
from rankgroups._core import getenv
from rankgroups._groups import records
from rankgroups._groups.records import Record
from rankgroups._groups.saved_usage import FORMAT, VERSION, SavedGroup, SavedNccl, SavedUsage
from rankgroups._layout import environment

_numbers = itertools.count()
_logs: "weakref.WeakKeyDictionary[World, UsageLog]" = weakref.WeakKeyDictionary()


def add(world: World, settings: Settings, group: ProcessGroup, is_summarised: bool) -> None:
    if (log := _logs.get(world)) is None:
        from multiprocessing.util import Finalize

        log = _logs[world] = UsageLog(world)
        # Unlike atexit, this also runs in a process that multiprocessing has forked.
        Finalize(world.group(), log.write, (is_summarised,), exitpriority=0)
    log.named.update(settings.lazy.labels, settings.share.labels)
    if settings.lazy != environment.lazy():
        log.arguments.add("lazy")
    if settings.share != environment.share():
        log.arguments.add("share")
    record = records.of(group)
    log.groups[record.spec.name] = record, host.tally_of(group)


class UsageLog:
    """It holds no group, so that each ends as it otherwise would."""

    def __init__(self, world: World) -> None:
        self._epoch = None if world.first_call is None else world.history.first_epoch
        self._began = time.time()
        self._writer = world.rank, world.size, world.host
        self._share = getenv("RANKGROUPS_SHARE") if environment.share() else None
        self.groups: dict[str, tuple[Record, host.Tally]] = {}
        self.named = {*world.settings.lazy.labels, *world.settings.share.labels}
        self.arguments: set[str] = set()

    def write(self, reports: bool) -> None:
        groups = [_saved(record, tally, self._writer[0]) for record, tally in self.groups.values()]
        epoch = None if self._epoch is None else f"{self._epoch:016x}"
        settings = sorted(self.named), self._share, sorted(self.arguments)
        usage = SavedUsage(epoch, self._began, *self._writer, *settings, groups)
        if reports:
            sys.stderr.write(f"{usage.summary()}\n")
        if journal.is_kept():
            text = json.dumps({"format": FORMAT, "version": VERSION, **asdict(usage)})
            journal.append(usage.host, f"{os.getpid()}-{next(_numbers)}.usage.json", text)


def _saved(record: Record, tally: "host.Tally", rank: int) -> SavedGroup:
    spec, own = record.spec, record.assignment
    ranks, of_nccl = spec.ranks, None
    if own is not None:
        comm, order = own.comm, own.duplicates.order
        of_nccl = SavedNccl(
            operations=tally.on_nccl
            + record.raw_uses
            + max(tally.splits - record.routed_splits, 0),
            transfers=tally.transfers,
            communicator=comm.name,
            inits=comm.native.is_whole + comm.native.pair_count,
            memory=None if own.borrows else comm.native.memory,
            is_lazy_anyway=nccl.is_lazy_anyway(spec),
            was_aborted=tally.was_aborted,
            opened=tally.opened,
            closed=tally.closed or None,
            duplicates=own.duplicates.name,
            order=None if order.has_overlapped else f"{order.digest:016x}",
            raw_uses=record.raw_uses,
        )
    return SavedGroup(
        name=spec.name,
        label=spec.handle,
        number=spec.number,
        description=spec.description,
        size=len(ranks),
        lowest=min(ranks),
        ranks=list(ranks) if journal.lists(ranks, rank) else None,
        backend=spec.backend,
        operations=tally.operations,
        nccl=of_nccl,
    )
