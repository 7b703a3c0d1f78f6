"""PyTorch process groups that start fast and never hang without naming a culprit."""

import importlib
from typing import TYPE_CHECKING

from rankgroups._core import PlannedGroup
from rankgroups.errors import (
    Error,
    LayoutError,
    NativeUnavailable,
    PeerFailed,
    PlanMismatch,
    StartupTimeout,
)
from rankgroups.layout import Layout, Mesh
from rankgroups.planning import Plan, group_name, plan
from rankgroups.report import GroupReport, Report, Slowest

if TYPE_CHECKING:
    from rankgroups._extension.loader import NativeBuild
    from rankgroups.between import connect_group
    from rankgroups.comm_group import CommGroup
    from rankgroups.device_mesh import init_device_mesh
    from rankgroups.groups import Groups
    from rankgroups.mstar import (
        DIST_TIMEOUT_ENV,
        GlobalParallelConfig,
        JointGroups,
        WorkerParallelGroups,
        init_worker,
        resolve_dist_timeout,
    )
    from rankgroups.routing import Routing, RoutingReport, install, routing_report, uninstall
    from rankgroups.startup import init_dist, load_native
    from rankgroups.subgroup import new_group

__all__ = [
    "DIST_TIMEOUT_ENV",
    "CommGroup",
    "Error",
    "GlobalParallelConfig",
    "GroupReport",
    "Groups",
    "JointGroups",
    "Layout",
    "LayoutError",
    "Mesh",
    "NativeBuild",
    "NativeUnavailable",
    "PeerFailed",
    "Plan",
    "PlanMismatch",
    "PlannedGroup",
    "Report",
    "Routing",
    "RoutingReport",
    "Slowest",
    "StartupTimeout",
    "WorkerParallelGroups",
    "connect_group",
    "group_name",
    "init_device_mesh",
    "init_dist",
    "init_worker",
    "install",
    "load_native",
    "new_group",
    "plan",
    "resolve_dist_timeout",
    "routing_report",
    "uninstall",
]

# These import torch, so they load on first use: planning must not pay for that.
_NEED_TORCH = {
    "_extension.loader": ("NativeBuild",),
    "between": ("connect_group",),
    "comm_group": ("CommGroup",),
    "device_mesh": ("init_device_mesh",),
    "groups": ("Groups",),
    "mstar.topology": ("GlobalParallelConfig", "JointGroups", "WorkerParallelGroups"),
    "mstar.worker": ("DIST_TIMEOUT_ENV", "init_worker", "resolve_dist_timeout"),
    "routing": ("Routing", "RoutingReport", "install", "routing_report", "uninstall"),
    "startup": ("init_dist", "load_native"),
    "subgroup": ("new_group",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _NEED_TORCH.items():
            if name in names:
                value = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                globals()[name] = value
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
