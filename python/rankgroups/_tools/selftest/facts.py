"""What each rank runs on, and where ranks differ."""

import hashlib
import importlib.metadata
import platform
import socket
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from rankgroups import _core
from rankgroups._build.cache import INSTALLED
from rankgroups._layout.values import printable
from rankgroups._tools import launch
from rankgroups._torch import devices
from rankgroups.errors import LayoutError

_SHOWN_HOSTS = 4


@dataclass(frozen=True)
class Facts:
    rank: int
    host: str
    device: str
    model: str
    #: Tells a host's devices apart, whichever of them a process can see.
    device_id: str
    versions: dict[str, str]

    @property
    def kind(self) -> str:
        return self.device.partition(":")[0]


@dataclass(frozen=True)
class Survey:
    """What this process can see."""

    kind: str
    #: Each accelerator's model and id.
    accelerators: list[tuple[str, str]]
    versions: dict[str, str]

    def for_rank(self, rank: int, local_rank: int, local_size: int | None) -> Facts:
        """Where a host's ``local_size`` is known, each of its ranks takes the next one's device: a
        fault in placement hides where a rank and its device are one number.
        """
        host = socket.gethostname()
        if not self.accelerators:
            return Facts(rank, host, "cpu", f"{platform.machine()} CPU", "", self.versions)
        index = (local_rank + 1) % local_size if local_size else local_rank
        index %= len(self.accelerators)
        return Facts(rank, host, f"{self.kind}:{index}", *self.accelerators[index], self.versions)


def survey(device: str, timeout: float) -> Survey:
    """In a child, because a process that has started a GPU's driver cannot fork ranks."""
    try:
        found = launch.run_forked(lambda: _survey(device), timeout)
    except launch.RankFailed as error:
        raise launch.RankFailed(
            f"torch cannot list the devices of {printable(socket.gethostname())}; check the "
            f"driver, or pass --device cpu. The process that asked, as {error}"
        ) from None
    if found.kind != "cpu" and not found.accelerators:
        raise LayoutError(
            f"--device is {device}, but torch {torch.__version__} sees no such device on "
            f"{printable(socket.gethostname())}; check the driver, or pass --device cpu"
        )
    return found


def _survey(device: str) -> Survey:
    present = torch.accelerator.current_accelerator(check_available=True) or devices.CPU
    kind = present.type if device == "auto" else device
    versions = {
        "rankgroups": importlib.metadata.version("rankgroups"),
        "sources": _sources(),
        "torch": str(torch.__version__),
        "Python": platform.python_version(),
    }
    if kind == "cpu" or kind != present.type:
        return Survey(kind, [], versions)
    module = torch.get_device_module(kind)
    each = list(map(module.get_device_properties, range(module.device_count())))
    ids = [str(getattr(own, "uuid", "")) for own in each]
    if len(set(ids)) < len(ids) or "" in ids:
        ids = [str(index) for index in range(len(each))]
    if kind == "cuda":
        versions["ROCm" if torch.version.hip else "CUDA"] = str(
            torch.version.hip or torch.version.cuda
        )
        if dist.is_nccl_available():
            versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return Survey(kind, list(zip((own.name for own in each), ids, strict=True)), versions)


def _sources() -> str:
    """Two installations may have one version number and differ all the same."""
    digest = hashlib.sha256()
    for path in sorted(INSTALLED.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def who(ranks: Sequence[Facts]) -> str:
    hosts = [printable(host) for host in dict.fromkeys(own.host for own in ranks)]
    if len(hosts) > _SHOWN_HOSTS:
        hosts[_SHOWN_HOSTS:] = [f"and {len(hosts) - _SHOWN_HOSTS} more hosts"]
    return f"{_core.rank_phrase([own.rank for own in ranks])} on {', '.join(hosts)}"


def by_value(pairs: Iterable[tuple[Facts, str]]) -> dict[str, list[Facts]]:
    """The rarest value first, since that is usually the one at fault."""
    holders = defaultdict(list)
    for own, value in pairs:
        holders[value].append(own)
    return dict(sorted(holders.items(), key=lambda item: len(item[1])))


def difference(topic: str, pairs: Iterable[tuple[Facts, object]]) -> str | None:
    holders = by_value((own, printable(str(value))) for own, value in pairs)
    parts = (f"{text} for {who(own)}" for text, own in holders.items())
    return f"{topic} differs: {'; '.join(parts)}" if len(holders) > 1 else None


def share_a_device(ranks: Sequence[Facts]) -> bool:
    places = [(own.host, own.device_id) for own in ranks if own.kind != "cpu"]
    return len(set(places)) < len(places)
