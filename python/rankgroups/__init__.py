"""PyTorch process groups that start fast and never hang without naming a culprit."""

import importlib
from typing import TYPE_CHECKING

from rankgroups.errors import (
    Error,
    LayoutError,
    NativeUnavailable,
    PeerFailed,
    PlanMismatch,
    StartupTimeout,
)

if TYPE_CHECKING:
    from rankgroups._adapters.device_mesh import init_device_mesh
    from rankgroups._adapters.mstar.topology import (
        GlobalParallelConfig,
        JointGroups,
        WorkerParallelGroups,
    )
    from rankgroups._adapters.mstar.worker import (
        DIST_TIMEOUT_ENV,
        init_worker,
        resolve_dist_timeout,
    )
    from rankgroups._adapters.restartable import restartable
    from rankgroups._adapters.routed_calls import Routing, RoutingReport
    from rankgroups._adapters.routing import install, routing_report, uninstall
    from rankgroups._api.between import connect_group
    from rankgroups._api.comm_group import CommGroup
    from rankgroups._api.groups import Groups
    from rankgroups._api.recovery import Watch, confirm, watch
    from rankgroups._api.startup import NativeBuild, init_dist, load_native
    from rankgroups._api.subgroup import new_group
    from rankgroups._api.suspension import Freed, abort, resume, suspend, suspended
    from rankgroups._api.usage import GroupUsage, usage
    from rankgroups._api.warm_up import warm_up
    from rankgroups._calls.report import GroupReport, Report, Slowest
    from rankgroups._core import PlannedGroup
    from rankgroups._layout.layout import Layout, Mesh
    from rankgroups._layout.planning import Plan, group_name, plan

__all__ = [
    "DIST_TIMEOUT_ENV",
    "CommGroup",
    "Error",
    "Freed",
    "GlobalParallelConfig",
    "GroupReport",
    "GroupUsage",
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
    "Watch",
    "WorkerParallelGroups",
    "abort",
    "confirm",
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
    "restartable",
    "resume",
    "routing_report",
    "suspend",
    "suspended",
    "uninstall",
    "usage",
    "warm_up",
    "watch",
]

# Each loads on first use: planning needs no torch, and a routed start-up few of these.
_MODULES = {
    "_adapters.device_mesh": ("init_device_mesh",),
    "_adapters.mstar.topology": ("GlobalParallelConfig", "JointGroups", "WorkerParallelGroups"),
    "_adapters.mstar.worker": ("DIST_TIMEOUT_ENV", "init_worker", "resolve_dist_timeout"),
    "_adapters.restartable": ("restartable",),
    "_adapters.routed_calls": ("Routing", "RoutingReport"),
    "_adapters.routing": ("install", "routing_report", "uninstall"),
    "_api.between": ("connect_group",),
    "_api.comm_group": ("CommGroup",),
    "_api.groups": ("Groups",),
    "_api.recovery": ("Watch", "confirm", "watch"),
    "_api.startup": ("NativeBuild", "init_dist", "load_native"),
    "_api.subgroup": ("new_group",),
    "_api.suspension": ("Freed", "abort", "resume", "suspend", "suspended"),
    "_api.usage": ("GroupUsage", "usage"),
    "_api.warm_up": ("warm_up",),
    "_calls.report": ("GroupReport", "Report", "Slowest"),
    "_core": ("PlannedGroup",),
    "_layout.layout": ("Layout", "Mesh"),
    "_layout.planning": ("Plan", "group_name", "plan"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                value = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                globals()[name] = value
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
