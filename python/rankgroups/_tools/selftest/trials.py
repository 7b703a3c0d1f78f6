"""Runs one function on every rank in fresh processes, and says who failed first, or hung where."""

import functools
import itertools
import os
import re
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from rankgroups._calls.store.calls import peek
from rankgroups._tools import launch
from rankgroups._tools.bench.trial import Gate
from rankgroups._tools.selftest import facts
from rankgroups._tools.selftest.facts import Facts, who
from rankgroups._tools.selftest.jobs import Job
from rankgroups._tools.selftest.results import Failed
from rankgroups._torch import devices

# After this much longer the runner ends a rank that cannot even answer.
_GRACE_SECONDS = 10.0
_POLL_SECONDS = 0.5
_GATES = 2


@dataclass
class Trial:
    """One rank's part."""

    rank: int
    world_size: int
    device: torch.device
    #: Holds no key of another trial.
    store: dist.Store
    #: It may be passed once.
    gate: Gate
    #: What stock torch needs in ``GLOO_SOCKET_IFNAME``, where rankgroups finds its own way.
    torchs_interface: str | None = None
    #: What to report if the trial ends now.
    doing: str = "starting its device"


class Trials:
    def __init__(self, job: Job, ranks: list[Facts], timeout: float, interface: str | None) -> None:
        self.ranks, self._timeout, self._interface = ranks, timeout, interface
        self._runner, self._numbers = job.runner(timeout + _GRACE_SECONDS), itertools.count()
        # Unique among the runs that one store has seen.
        self._id = job.gather("trials", lambda _: os.urandom(8).hex(), timeout)[0]

    def run(self, function: Callable[[Trial], Any], sets_device: bool = True) -> list[Any]:
        """Every rank's result, which must be fit for JSON. Raises ``Failed``.

        If it ``sets_device``, ``LOCAL_RANK`` names another. Otherwise only that names the rank's.
        """
        function = functools.partial(_perform, function, sets_device)
        prefix = f"rankgroups/selftest/{self._id}/{next(self._numbers)}"
        try:
            outcomes = self._runner.run(
                len(self.ranks), lambda gate: self._watch(function, prefix, gate), _GATES
            )
        except launch.RankFailed as error:
            named = re.sub(r"^rank (\d+)", lambda m: who([self.ranks[int(m[1])]]), str(error))
            raise Failed(named) from None
        if not any("cause" in outcome for outcome in outcomes):
            return [outcome["result"] for outcome in outcomes]
        cause, _, trace = next(o["cause"] for o in outcomes if "cause" in o).partition("\0")
        doings = facts.by_value(zip(self.ranks, (o["doing"] for o in outcomes), strict=True))
        lines = [cause, *(f"{who(own)}: {doing}" for doing, own in doings.items())]
        raise Failed("\n".join(lines), trace or None)

    def _watch(self, function: Callable[[Trial], Any], prefix: str, gate: Gate) -> dict[str, Any]:
        """The first failure in the job is the cause. The others are its effects."""
        own = self.ranks[int(os.environ["RANK"])]
        self._set_environment(own)
        watcher = dist.PrefixStore(f"{prefix}/watch", _connect())
        store = dist.PrefixStore(prefix, _connect())
        trial = Trial(
            own.rank, len(self.ranks), torch.device(own.device), store, gate, self._interface
        )
        results: list[Any] = []

        def work() -> None:
            try:
                results.append(function(trial))
            except Exception as error:
                cause = f"{who([own])} raised {type(error).__name__}: {str(error).strip()}"
                watcher.compare_set("cause", "", f"{cause}\0{traceback.format_exc()}")

        thread = threading.Thread(target=work, daemon=True)
        deadline = time.monotonic() + self._timeout
        thread.start()
        while True:
            thread.join(_POLL_SECONDS)
            if results:
                return {"result": results[0], "doing": "finished"}
            if time.monotonic() > deadline:
                watcher.compare_set("cause", "", f"it did not finish within {self._timeout:g} s")
            if cause := peek(watcher, "cause"):
                return {"cause": cause.decode(errors="replace"), "doing": trial.doing}

    def _set_environment(self, own: Facts) -> None:
        # rankgroups names a culprit at its deadline, so that must come before the trial's.
        os.environ["RANKGROUPS_STARTUP_TIMEOUT"] = str(0.75 * self._timeout)
        if own.kind == "cuda" and facts.share_a_device(self.ranks):
            # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
            os.environ["NCCL_HOSTID"] = f"rankgroups-selftest-{own.rank}"
            if len({each.host for each in self.ranks}) == 1:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
                os.environ.setdefault("NCCL_IB_DISABLE", "1")


def _connect() -> dist.Store:
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


def _perform(function: Callable[[Trial], Any], sets_device: bool, trial: Trial) -> Any:
    if trial.device.type != "cpu":
        local_rank = (trial.device.index + sets_device) % torch.accelerator.device_count()
        os.environ["LOCAL_RANK"] = str(local_rank)
    if sets_device:
        devices.select(trial.device)
        # Makes the device's context, which is no part of any start-up.
        torch.ones(1).to(trial.device).cpu()
    result = function(trial)
    trial.doing = "waiting for the others"
    trial.gate()
    trial.doing = "destroying its groups"
    dist.destroy_process_group()
    return result
