"""Which device a rank uses, and which backend goes with it."""

import os

import torch
import torch.distributed as dist

from rankgroups._store import endpoint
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
    """Fills in what the caller left out: the accelerator at ``LOCAL_RANK``, else the CPU."""
    device = asked or torch.accelerator.current_accelerator(check_available=True) or CPU
    if device.type == "cpu":
        return CPU
    if asked is not None and asked.index is not None:
        return asked
    local = endpoint.local_rank()
    if local is not None and local < 0:
        raise LayoutError(f"LOCAL_RANK is {local}; set it to a device's index")
    return torch.device(device.type, rank % (_count(device) or 1) if local is None else local)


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
