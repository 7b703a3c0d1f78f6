"""Which device a rank uses, and which backend goes with it."""

import os

import torch
import torch.distributed as dist

from rankgroups import _environment
from rankgroups._torch import features
from rankgroups.errors import LayoutError

Device = torch.device | str | int | None

CPU = torch.device("cpu")


def parse(device: Device) -> torch.device | None:
    try:
        return None if device is None else torch.device(device)
    except (RuntimeError, TypeError):
        raise LayoutError(
            f'device {device!r} is not a device; pass one such as "cpu" or "cuda:0"'
        ) from None


def choose(asked: torch.device | None, rank: int) -> torch.device:
    """Fills in what the caller left out: the accelerator that the program has already chosen, else
    the one at ``LOCAL_RANK``, else the CPU.
    """
    device = asked or torch.accelerator.current_accelerator(check_available=True) or CPU
    if device.type == "cpu":
        return CPU
    if asked is not None and asked.index is not None:
        return asked
    return _already_chosen(device) or torch.device(device.type, _local_index(device, rank))


def _already_chosen(device: torch.device) -> torch.device | None:
    module = torch.get_device_module(device.type)
    if not module.is_initialized():
        return None
    # Asking for a GPU's name initialises the module too, and leaves device 0 current.
    current = torch.device(device.type, module.current_device())
    return current if current.index or features.has_context(current) else None


def _local_index(device: torch.device, rank: int) -> int:
    local, count = _environment.local_rank(), _count(device)
    if local is not None and local < 0:
        raise LayoutError(f"LOCAL_RANK is {local}; set it to a device's index")
    # Some launchers show each process only its own device.
    return rank % (count or 1) if local is None or count == 1 else local


def current_or_local(device_type: str, rank: int) -> torch.device:
    """The device that the program has started to use, else the one at ``LOCAL_RANK``."""
    module = torch.get_device_module(device_type)
    if module.is_initialized():
        return torch.device(device_type, module.current_device())
    return choose(torch.device(device_type), rank)


def has_gpu_driver() -> bool:
    """Asking torch could start the driver, which a forked child cannot use afterwards."""
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")))


def _count(device: torch.device) -> int:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return (
        torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    )


def require(device: torch.device) -> None:
    """NCCL's constructor aborts the process if its GPU is missing."""
    if device.type != "cpu" and (device.index or 0) >= (count := _count(device)):
        raise LayoutError(
            f"device {device} is not there: torch {torch.__version__} sees {count} {device.type} "
            "devices in this process; check the driver, the visible devices and LOCAL_RANK, or "
            'pass device="cpu"'
        )


def select(device: torch.device) -> None:
    """Makes ``device`` the current one of this thread."""
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)


def backend_for(device: torch.device, with_gloo: bool) -> str:
    if device.type == "cpu":
        return "gloo"
    backend = dist.get_default_backend_for_device(device.type)
    return f"cpu:gloo,{device.type}:{backend}" if with_gloo else backend
