"""Which device a rank uses, and which backend goes with it."""

import os

import torch
import torch.distributed as dist

from rankgroups._layout import launchers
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


def choose(asked: torch.device | None, rank: int, *, is_the_jobs: bool = True) -> torch.device:
    """Fills in what the caller left out: the accelerator that the program has already chosen, else
    the one at the local rank, else the CPU. Unless ``rank`` ``is_the_jobs``, it says nothing of
    which launcher's local rank applies.
    """
    device = asked or torch.accelerator.current_accelerator(check_available=True) or CPU
    if device.type == "cpu":
        return CPU
    if asked is not None and asked.index is not None:
        return asked
    if (chosen := _already_chosen(device)) is not None:
        return chosen
    local, count = launchers.local_rank(rank if is_the_jobs else None), _count(device)
    if local is not None and local < 0:
        raise LayoutError(f"LOCAL_RANK is {local}; set it to a device's index")
    # Some launchers show each process only its own device.
    return torch.device(device.type, rank % (count or 1) if local is None or count == 1 else local)


def chosen_accelerator() -> torch.device | None:
    """The one that this thread has chosen, if any. Asking initialises nothing."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator and _already_chosen(accelerator)


def _already_chosen(device: torch.device) -> torch.device | None:
    module = torch.get_device_module(device.type)
    # Apple's has only one device, and no such function.
    if not getattr(module, "is_initialized", bool)():
        return None
    # Asking for a GPU's name initialises the module too, and leaves device 0 current.
    found = torch.device(device.type, module.current_device())
    return found if found.index or features.has_context(found) else None


def has_gpu_driver() -> bool:
    """Asking torch could start the driver, which a forked child cannot use afterwards."""
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")))


def is_present(device_type: str) -> bool:
    """Whether this is the accelerator's type, and there is one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator is not None and accelerator.type == device_type


def _count(device: torch.device) -> int:
    return torch.accelerator.device_count() if is_present(device.type) else 0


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
