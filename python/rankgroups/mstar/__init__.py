"""The M* serving system: a start-up for its own objects, and classes that can replace them."""

from rankgroups.comm_group import CommGroup
from rankgroups.mstar.topology import GlobalParallelConfig, JointGroups, WorkerParallelGroups
from rankgroups.mstar.worker import DIST_TIMEOUT_ENV, init_worker, resolve_dist_timeout

__all__ = [
    "DIST_TIMEOUT_ENV",
    "CommGroup",
    "GlobalParallelConfig",
    "JointGroups",
    "WorkerParallelGroups",
    "init_worker",
    "resolve_dist_timeout",
]
