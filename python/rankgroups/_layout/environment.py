"""What operators say through environment variables."""

import contextlib
import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

from rankgroups import _core
from rankgroups._core import getenv
from rankgroups._layout import selection, values
from rankgroups.errors import LayoutError

CONNECT_MODES = ("auto", "eager", "on_demand")
#: Of the files in ``RANKGROUPS_REPORT_DIR``.
JOURNAL_FORMAT = "rankgroups-report"
JOURNAL_VERSION = 1


def required(variable: str, cure: str, default: str = "") -> str:
    if value := getenv(variable) or default:
        return value
    raise LayoutError(f"{variable} is not set; set it, start the job with torchrun, or {cure}")


def required_integer(variable: str, cure: str, default: str = "") -> int:
    return parse_integer(required(variable, cure, default), variable)


def parse_integer(text: str, what: str) -> int:
    try:
        number = int(text)
    except ValueError:
        raise LayoutError(f"{what} is {text!r}; set it to an integer") from None
    return values.integer(number, what)


def host() -> str:
    """This host's name, fit for peers and for terminals."""
    return values.printable(socket.gethostname())


def ancestors() -> Iterator[int]:
    """Yields their pids, the parent's first."""
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid:
            yield pid
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


def job_id() -> str | None:
    return sendable("RANKGROUPS_JOB_ID") or None


def sendable(variable: str) -> str:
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
    return selection.from_text(sendable("RANKGROUPS_LAZY").strip(), "RANKGROUPS_LAZY")


def share() -> selection.Selection:
    return selection.from_text(sendable("RANKGROUPS_SHARE").strip(), "RANKGROUPS_SHARE")


def reports() -> bool:
    return _is_set("RANKGROUPS_REPORT")


def forbids_compiling() -> bool:
    return _is_set("RANKGROUPS_NO_COMPILE")


def _is_set(variable: str) -> bool:
    return getenv(variable).lower() not in ("", "0", "false", "no", "off")


def gloo_interfaces() -> list[str]:
    """Read as torch reads it."""
    names = getenv("GLOO_SOCKET_IFNAME")
    return names.split(",") if len(names) > 1 else []


def first_gloo_interface() -> str | None:
    return next(iter(gloo_interfaces()), None)


def is_on(variable: str) -> bool:
    """Read as torch's C++ reads its switches."""
    return getenv(variable).lower() in ("1", "y", "yes", "t", "true")
