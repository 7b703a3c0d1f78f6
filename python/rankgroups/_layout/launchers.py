"""What each launcher's variables say of a process's place in its job.

A process inherits the variables of every launcher above it: mpirun and torchrun run inside SLURM
jobs, and programs spawn ranks of their own. So a launcher's word counts only where it has given
the process the rank that the process uses.
"""

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from rankgroups import _core
from rankgroups._core import getenv
from rankgroups._layout import environment, values
from rankgroups.errors import LayoutError

_MOST_PER_HOST = 4096
# SLURM numbers the steps of a batch script and of salloc's shell from here.
_SPECIAL_STEPS = 0xFFFF_FFF0
# Under the kernel's ephemeral ports, Kubernetes' node ports and torch's two defaults.
_STEP_PORTS = range(20_000, 29_000)


class HostList(NamedTuple):
    """The hosts of a world, by the launcher's names for them."""

    all: list[str]
    own: str


class Launch(NamedTuple):
    """What the launchers say of a world, and of the host of one of its ranks."""

    #: The variables that tell it from other launches, with their values.
    ids: Sequence[tuple[str, str]] = ()
    #: Its ranks on that host.
    neighbours: Sequence[int] = ()
    hosts: HostList | None = None


def _number(variable: str) -> int | None:
    text = getenv(variable).strip()
    return int(text) if text.isdecimal() and len(text) < 20 else None


class Launcher(NamedTuple):
    """Its texts are the names of variables."""

    rank: str
    #: The first that is set counts.
    sizes: tuple[str, ...]
    local_rank: str = ""
    local_size: str = ""
    #: What tells its launches apart, where it has started the whole world.
    launch_id: str = ""
    #: The ranks on the host of this one.
    neighbours: Callable[[int], Sequence[int]] = lambda own: ()
    #: Its hosts, if it has started so many processes.
    hosts: Callable[[int], HostList | None] = lambda count: None

    @property
    def size(self) -> str:
        return next(filter(getenv, self.sizes), "WORLD_SIZE")

    def has_started(self, own: int, size: int) -> bool:
        return _number(self.rank) == own and _number(self.size) == size


def _torchruns_neighbours(own: int) -> Sequence[int]:
    local, count, node = map(_number, ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"))
    if local is None or count is None or count > _MOST_PER_HOST:
        return ()
    first = own - local
    if local == 0 and count > 1 and node is not None:
        # Under --virtual-local-rank every local rank is 0, and only equal hosts can be worked out.
        if node and count * (_number("GROUP_WORLD_SIZE") or 0) != _number("WORLD_SIZE"):
            return ()
        first = node * count
    return range(first, first + count) if 0 <= first <= own < first + count else ()


def _slurms_neighbours(own: int) -> Sequence[int]:
    with contextlib.suppress(ValueError):
        listed = [int(rank) for rank in getenv("SLURM_GTIDS").split(",")]
        if own in listed and 0 <= min(listed) <= max(listed) < _core.MAX_WORLD_SIZE:
            return listed
    return ()


def _steps_hosts() -> HostList | None:
    names = _core.expand_hosts(values.printable(getenv("SLURM_STEP_NODELIST")))
    index = _number("SLURM_NODEID")
    if index is None or not index < len(names) == _number("SLURM_STEP_NUM_NODES"):
        return None
    return HostList(names, names[index])


def _pods(count: int) -> HostList | None:
    """An indexed job gives each pod the host name ``<job>-<index>``."""
    index, own = _number("JOB_COMPLETION_INDEX"), environment.host()
    if index is None or index >= count or not own.endswith(f"-{index}"):
        return None
    job = own.rpartition("-")[0]
    # A JobSet numbers its Jobs so, and nothing says how many pods each has.
    if re.search(r"-\d{1,4}$", job):
        return None
    return HostList([f"{job}-{each}" for each in range(count)], own)


def _agents_hosts(_count: int) -> HostList | None:
    """Those of the launcher that has started one of torchrun's agents on each."""
    agents = _number("GROUP_WORLD_SIZE") or 0
    return _steps_hosts() if _number("SLURM_STEP_NUM_NODES") == agents else _pods(agents)


def _proxies_hosts(count: int) -> HostList | None:
    """In a SLURM job, MPICH starts a step with one proxy on each host that it uses."""
    proxies = _number("SLURM_STEP_NUM_TASKS") or 0
    is_by_proxy = getenv("MPI_LOCALRANKID") and proxies == _number("SLURM_STEP_NUM_NODES")
    return _steps_hosts() if is_by_proxy and proxies <= count else None


TORCHRUN = Launcher(
    rank="RANK",
    sizes=("WORLD_SIZE",),
    local_rank="LOCAL_RANK",
    neighbours=_torchruns_neighbours,
    hosts=_agents_hosts,
)
OPEN_MPI = Launcher(
    rank="OMPI_COMM_WORLD_RANK",
    sizes=("OMPI_COMM_WORLD_SIZE",),
    local_rank="OMPI_COMM_WORLD_LOCAL_RANK",
    local_size="OMPI_COMM_WORLD_LOCAL_SIZE",
    launch_id="PMIX_NAMESPACE",
)
PMI = Launcher(
    rank="PMI_RANK",
    sizes=("PMI_SIZE",),
    local_rank="MPI_LOCALRANKID",
    local_size="MPI_LOCALNRANKS",
    hosts=_proxies_hosts,
)
CRAY_PMI = Launcher("PMI_RANK", ("PMI_SIZE",), "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE")
PALS = Launcher("PALS_RANKID", ("PMI_SIZE",), "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE")
MVAPICH = Launcher(
    rank="MV2_COMM_WORLD_RANK",
    sizes=("MV2_COMM_WORLD_SIZE",),
    local_rank="MV2_COMM_WORLD_LOCAL_RANK",
    local_size="MV2_COMM_WORLD_LOCAL_SIZE",
)
FLUX = Launcher("FLUX_TASK_RANK", ("FLUX_JOB_SIZE",), "FLUX_TASK_LOCAL_ID")
SRUN = Launcher(
    rank="SLURM_PROCID",
    sizes=("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
    local_rank="SLURM_LOCALID",
    launch_id="SLURM_STEP_ID",
    neighbours=_slurms_neighbours,
    hosts=lambda count: _steps_hosts(),
)
KUBERNETES = Launcher(rank="JOB_COMPLETION_INDEX", sizes=("WORLD_SIZE",), hosts=_pods)

#: Each may run inside those after it.
_LAUNCHERS = (TORCHRUN, OPEN_MPI, PMI, CRAY_PMI, PALS, MVAPICH, FLUX, SRUN, KUBERNETES)
#: These name a job whoever has given the ranks.
_JOB_IDS = ("SLURM_JOB_ID", "TORCHELASTIC_RUN_ID")


def _innermost() -> Launcher | None:
    return next((each for each in _LAUNCHERS if getenv(each.rank)), None)


def _require_step() -> None:
    """A batch script has a task's variables, and salloc's shell some of them."""
    step, tasks = _number("SLURM_STEP_ID"), _number("WORLD_SIZE") or _number("SLURM_NTASKS") or 1
    is_outside = getenv("SLURM_JOB_NODELIST") and (step is None or step >= _SPECIAL_STEPS)
    if is_outside and tasks > 1 and _innermost() in (SRUN, None):
        raise LayoutError(
            f"this process belongs to a SLURM job of {tasks} tasks, but srun has not started it, "
            "so there are no other ranks; put `srun` in front of the command"
        )


def require_own_rank() -> None:
    """Raises if ``RANK`` comes from outside the launcher that has started this process, as under
    mpirun in a pod that sets it. All of that launcher's processes then have the same.
    """
    if (own := _number("RANK")) is None:
        return
    size = _number("WORLD_SIZE") or 0
    for inner in _LAUNCHERS[1:-1]:
        has_others = getenv(inner.rank) and (_number(inner.size) or 0) > 1
        if has_others and not inner.has_started(own, size) and _is_inherited_past(inner):
            raise LayoutError(
                f"RANK is {own} in every process that this launcher has started, since it was set "
                f"outside it, but {inner.rank} is {getenv(inner.rank)}; unset RANK and WORLD_SIZE "
                "before the launcher, or pass rank= and world_size="
            )


def _is_inherited_past(inner: Launcher) -> bool:
    """Whether an ancestor that the launcher has not started has this process's ``RANK`` too."""
    given = {f"{name}={getenv(name)}" for name in ("RANK", "WORLD_SIZE") if getenv(name)}
    with contextlib.suppress(OSError):
        for pid in environment.ancestors():
            variables = set(os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0"))
            if not given <= variables:
                break
            if f"{inner.rank}={getenv(inner.rank)}" not in variables:
                return True
    return False


def rank() -> int:
    _require_step()
    return environment.required_integer((_innermost() or TORCHRUN).rank, "pass rank=")


def world_size() -> int:
    variable = "WORLD_SIZE" if getenv("WORLD_SIZE") else (_innermost() or TORCHRUN).size
    return environment.required_integer(variable, "pass world_size=")


def has_peers() -> bool:
    """Whether this process has the variables of one of several ranks."""
    launcher = _innermost() or TORCHRUN
    return bool(getenv("WORLD_SIZE") or getenv(launcher.size)) and world_size() != 1


def local_rank(own: int | None) -> int | None:
    """That of the launcher which gave this process the rank ``own``, or any rank if that is not
    known.
    """
    for launcher in _LAUNCHERS:
        given = _number(launcher.rank)
        # A program that spawns its own ranks may set LOCAL_RANK alone.
        is_in_use = launcher is TORCHRUN if given is None else own in (None, given)
        if is_in_use and launcher.local_rank and (text := getenv(launcher.local_rank)):
            return environment.parse_integer(text, launcher.local_rank)
    return None


def _of_world(own: int, size: int) -> list[Launcher]:
    return [
        launcher
        for launcher in _LAUNCHERS
        if getenv(launcher.rank) and launcher.has_started(own, size)
    ]


def local_size(own: int, size: int) -> int | None:
    """How many of the world's ranks are on this one's host, if its launcher says."""
    counts = (_number(each.local_size) for each in _of_world(own, size) if each.local_size)
    return next(filter(None, counts), len(launch(own, size).neighbours) or None)


def launch(own: int, size: int) -> Launch:
    launchers = _of_world(own, size)
    names = [*_JOB_IDS, *(each.launch_id for each in launchers if each.launch_id)]
    return Launch(
        [(name, environment.sendable(name)) for name in names if getenv(name)],
        next(filter(None, [each.neighbours(own) for each in launchers]), ()),
        next(filter(None, [each.hosts(size) for each in launchers]), None),
    )


def step_address(own: int, size: int) -> dict[str, str]:
    """What stands in for MASTER_ADDR and MASTER_PORT, if srun has started this world."""
    job, step = _number("SLURM_JOB_ID"), _number("SLURM_STEP_ID")
    if job is None or step is None or not SRUN.has_started(own, size):
        return {}
    # Jobs with consecutive ids, and the steps of one, often share a node.
    found = {"MASTER_PORT": str(_STEP_PORTS[(job * 97 + step) % len(_STEP_PORTS)])}
    # Under every other distribution, rank 0 is on the step's first node.
    if not getenv("SLURM_DISTRIBUTION").startswith("arbitrary") and (hosts := _steps_hosts()):
        found["MASTER_ADDR"] = hosts.all[0]
    return found
