"""What launchers and operators say through environment variables."""

import contextlib
import socket
from collections.abc import Sequence
from datetime import timedelta

from rankgroups import _core
from rankgroups._core import getenv
from rankgroups._layout import selection, values
from rankgroups.errors import LayoutError

CONNECT_MODES = ("auto", "eager", "on_demand")

# Each launcher's rank, world size and local rank. mpirun also runs inside a SLURM allocation,
# whose own variables then describe the batch script, so it comes first.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
)
_MOST_PER_HOST = 4096
_LAUNCH_IDS = ("SLURM_JOB_ID", "TORCHELASTIC_RUN_ID")


def _launcher_variable(index: int) -> str:
    """torch's own variable if it is set, else that of the launcher that gave the rank."""
    torchs = _LAUNCHERS[0][index]
    if getenv(torchs):
        return torchs
    launcher = next((names for names in _LAUNCHERS if getenv(names[0])), _LAUNCHERS[0])
    return launcher[index] if getenv(launcher[index]) else torchs


def rank() -> int:
    return required_integer(_launcher_variable(0), "pass rank=")


def world_size() -> int:
    return required_integer(_launcher_variable(1), "pass world_size=")


def local_rank(own: int | None) -> int | None:
    """That of the launcher which gave this process the rank ``own``, or any rank if that is not
    known. A process that a launcher's task has spawned inherits the task's variables.
    """
    for rank_variable, _, variable in _LAUNCHERS:
        given, text = getenv(rank_variable).strip(), getenv(variable)
        # A program that spawns its own ranks may set LOCAL_RANK alone.
        is_in_use = own in (None, int(given)) if given.isdecimal() else variable == "LOCAL_RANK"
        if text and is_in_use:
            return parse_integer(text, variable)
    return None


def local_size(own: int) -> int | None:
    """How many ranks this one's launcher has started on its host, if it says."""
    text = getenv("OMPI_COMM_WORLD_LOCAL_SIZE")
    if text.isdecimal() and getenv("OMPI_COMM_WORLD_RANK") == str(own):
        return int(text)
    return len(neighbours(own)) or None


def neighbours(own: int) -> Sequence[int]:
    """The ranks that this one's launcher has started on its host, if it says."""
    with contextlib.suppress(ValueError):
        if getenv("RANK") == str(own) and (count := getenv("LOCAL_WORLD_SIZE")):
            first = own - int(getenv("LOCAL_RANK"))
            ranks = range(first, first + int(count))
            return ranks if first >= 0 and own in ranks and len(ranks) <= _MOST_PER_HOST else ()
    if getenv("SLURM_PROCID") == str(own) and getenv("RANK") in ("", str(own)):
        with contextlib.suppress(ValueError):
            listed = [int(rank) for rank in getenv("SLURM_GTIDS").split(",")]
            return listed if own in listed and 0 <= min(listed) <= max(listed) < 1 << 24 else ()
    return ()


def required(variable: str, cure: str) -> str:
    if value := getenv(variable):
        return value
    raise LayoutError(f"{variable} is not set; start the job with torchrun, set it, or {cure}")


def required_integer(variable: str, cure: str) -> int:
    return parse_integer(required(variable, cure), variable)


def parse_integer(text: str, what: str) -> int:
    try:
        number = int(text)
    except ValueError:
        raise LayoutError(f"{what} is {text!r}; set it to an integer") from None
    return values.integer(number, what)


def host() -> str:
    """This host's name, fit for peers and for terminals."""
    return values.printable(socket.gethostname())


def job_id() -> str | None:
    return _text("RANKGROUPS_JOB_ID") or None


def launch_ids() -> list[tuple[str, str]]:
    return [(name, value) for name in _LAUNCH_IDS if (value := _text(name))]


def _text(variable: str) -> str:
    """Fit to be sent to peers, whatever bytes the variable holds."""
    return getenv(variable).encode(errors="backslashreplace").decode()


def seconds(variable: str) -> timedelta | None:
    if not (text := getenv(variable).strip()):
        return None
    try:
        return values.duration(float(text), variable)
    except ValueError:
        raise LayoutError(
            f"{variable} is {text!r}; set it to a number of seconds above 0"
        ) from None


def startup_timeout() -> timedelta | None:
    return seconds("RANKGROUPS_STARTUP_TIMEOUT")


def connect() -> str:
    text = getenv("RANKGROUPS_CONNECT").strip()
    return values.choice(text, "RANKGROUPS_CONNECT", CONNECT_MODES) if text else "auto"


def ranks_per_store() -> int:
    variable = "RANKGROUPS_RANKS_PER_STORE"
    if not (text := getenv(variable).strip()):
        return _core.RANKS_PER_STORE
    if (count := parse_integer(text, variable)) < 0:
        raise LayoutError(f"{variable} is {text!r}; set it to a number of ranks, or to 0 for none")
    return min(count, _core.MAX_WORLD_SIZE)


def lazy() -> selection.Selection:
    return selection.from_text(_text("RANKGROUPS_LAZY").strip(), "RANKGROUPS_LAZY")


def share() -> selection.Selection:
    return selection.from_text(_text("RANKGROUPS_SHARE").strip(), "RANKGROUPS_SHARE")


def reports() -> bool:
    return getenv("RANKGROUPS_REPORT") not in ("", "0")


def gloo_interfaces() -> list[str]:
    """Read as torch reads it."""
    names = getenv("GLOO_SOCKET_IFNAME")
    return names.split(",") if len(names) > 1 else []


def is_on(variable: str) -> bool:
    """Read as torch's C++ reads its switches."""
    return getenv(variable).lower() in ("1", "y", "yes", "t", "true")
