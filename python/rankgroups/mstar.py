"""The interface of the M* serving system, so that its workers can switch by import."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rankgroups import _values
from rankgroups._torch import devices
from rankgroups.comm_group import CommGroup, attach, handles_of
from rankgroups.errors import LayoutError
from rankgroups.startup import init_dist

_TIMEOUT_VARIABLE = "MSTAR_DIST_TIMEOUT_S"


def resolve_dist_timeout(dist_timeout_s: float | None = None) -> dict[str, timedelta]:
    """The ``timeout`` keyword for torch, if one is set. ``MSTAR_DIST_TIMEOUT_S`` comes first."""
    what = "dist_timeout_s"
    if text := os.environ.get(_TIMEOUT_VARIABLE, "").strip():
        what = _TIMEOUT_VARIABLE
        try:
            dist_timeout_s = float(text)
        except ValueError:
            raise LayoutError(f"{what} is {text!r}; set it to a number of seconds") from None
    timeout = _values.duration(dist_timeout_s, what)
    return {} if timeout is None else {"timeout": timeout}


@dataclass
class WorkerParallelGroups:
    """One worker's tensor- and sequence-parallel group for each node of the model graph."""

    num_workers: int
    global_rank: int
    #: Whether any worker at all has a group of several ranks.
    any_parallelism: bool = False
    #: Every such group, of all workers.
    world_parallel_groups: list[tuple[int, ...]] = field(default_factory=list)
    node_to_tp_group: dict[str, CommGroup] = field(default_factory=dict)
    node_to_sp_group: dict[str, CommGroup] = field(default_factory=dict)
    dist_timeout_s: float | None = None

    def add(self, node: str, comm_group: CommGroup) -> None:
        self._assign(self.node_to_tp_group, node, comm_group)

    def add_sp(self, node: str, comm_group: CommGroup) -> None:
        self._assign(self.node_to_sp_group, node, comm_group)

    def _assign(self, groups: dict[str, CommGroup], node: str, group: CommGroup) -> None:
        held = groups.setdefault(node, group)
        if list(held.group_members) != list(group.group_members):
            raise LayoutError(
                f"node {node!r} already has the group {held.group_members} on worker "
                f"{self.global_rank}, and cannot have {group.group_members} too; give each "
                "instance of a node workers of its own"
            )

    def get_tp_config_for_node(self, node: str) -> CommGroup:
        return _or_trivial(self.node_to_tp_group, node)

    def get_sp_config_for_node(self, node: str) -> CommGroup:
        return _or_trivial(self.node_to_sp_group, node)

    def get_instance_rank_for_node(self, node: str) -> int:
        """This worker's place in the node's row-major ``[sp][tp]`` grid."""
        tp, sp = self.get_tp_config_for_node(node), self.get_sp_config_for_node(node)
        return sp.rank * tp.world_size + tp.rank

    def get_instance_world_size_for_node(self, node: str) -> int:
        tp, sp = self.get_tp_config_for_node(node), self.get_sp_config_for_node(node)
        return sp.world_size * tp.world_size

    def init_dist(
        self,
        init_method: str = "tcp://127.0.0.1:29500",
        device: devices.Device = None,
        *,
        engine: str = "auto",
    ) -> None:
        """Selects the device and, if there is any parallelism, fills in each ``CommGroup``."""
        chosen = self._device(devices.parse(device))
        if not self.any_parallelism:
            devices.require(chosen)
            devices.select(chosen)
            return
        members = [*self.node_to_tp_group.values(), *self.node_to_sp_group.values()]
        declared = {tuple(ranks) for ranks in self.world_parallel_groups}
        for member in members:
            ranks = tuple(member.group_members)
            if member.world_size > 1 and (ranks not in declared or self.global_rank not in ranks):
                raise LayoutError(
                    f"worker {self.global_rank} has the group {ranks}; it must be a member, and "
                    "world_parallel_groups must list that group"
                )
        groups = init_dist(
            self.world_parallel_groups,
            init_method,
            chosen,
            rank=self.global_rank,
            world_size=self.num_workers,
            timeout=resolve_dist_timeout(self.dist_timeout_s).get("timeout"),
            engine=engine,
        )
        for member in members:
            member.initialized = True
            if member.world_size > 1:
                attach(member, handles_of(groups[member.group_members]), False, chosen.type)

    def _device(self, asked: torch.device | None) -> torch.device:
        device = asked or torch.accelerator.current_accelerator(check_available=True)
        if device is None or device.type == "cpu":
            return devices.CPU
        if asked is not None and asked.index is not None:
            return asked
        return torch.device(device.type, self.global_rank)

    def barrier_all(self) -> None:
        """Waits for every worker. Without parallelism there is no world, and it does nothing."""
        if self.any_parallelism:
            dist.barrier()


def _or_trivial(groups: dict[str, CommGroup], node: str) -> CommGroup:
    return groups.get(node) or groups.setdefault(node, CommGroup.trivial())


class GlobalParallelConfig:
    """Derives every worker's ``WorkerParallelGroups`` from M*'s worker graphs."""

    def __init__(
        self,
        worker_graphs: Mapping[str, Any],
        worker_ids: Sequence[str],
        dist_timeout_s: float | None = None,
    ) -> None:
        graphs = list(worker_graphs.values())
        self.num_workers = len(worker_ids)
        parallel = any(max(graph.tp_size, graph.sp_size) > 1 for graph in graphs)
        tuples = {tuple(ranks) for g in graphs for ranks in (*g._tp_ranks, *g._sp_ranks)}  # noqa: SLF001
        shared = sorted(ranks for ranks in tuples if len(ranks) > 1)
        for ranks in tuples:
            if not all(0 <= rank < self.num_workers for rank in ranks):
                raise LayoutError(
                    f"the group {ranks} does not fit {self.num_workers} workers; list more "
                    f"worker_ids, or use ranks 0 to {self.num_workers - 1}"
                )
        workers = [
            WorkerParallelGroups(
                self.num_workers, rank, parallel, shared, dist_timeout_s=dist_timeout_s
            )
            for rank in range(self.num_workers)
        ]
        self.per_worker_config = dict(zip(worker_ids, workers, strict=True))

        for axis, add in (("tp", WorkerParallelGroups.add), ("sp", WorkerParallelGroups.add_sp)):
            # Nodes on the same ranks share one CommGroup.
            made: dict[tuple[int, ...], list[CommGroup]] = {}
            for graph in graphs:
                for ranks in map(tuple, getattr(graph, f"_{axis}_ranks")):
                    if ranks not in made:
                        made[ranks] = [CommGroup(r, i, list(ranks)) for i, r in enumerate(ranks)]
                    for member in made[ranks]:
                        for node in graph.section.get_nodes():
                            add(workers[member.global_rank], node, member)
