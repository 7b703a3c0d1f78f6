"""Which worker holds which group for which node, in classes with the interface of M*'s."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from rankgroups._adapters.mstar.worker import init_worker
from rankgroups._api.comm_group import CommGroup, no_kernel
from rankgroups._torch import devices
from rankgroups.errors import LayoutError

_KERNEL_VARIABLE = "MSTAR_TP_ALLREDUCE"


@dataclass
class JointGroups:
    """The workers that run one instance of a node, as a row-major ``[sp][tp]`` grid."""

    tp_group: CommGroup
    sp_group: CommGroup

    @property
    def rank(self) -> int:
        return self.tp_group.rank + self.tp_group.world_size * self.sp_group.rank

    @property
    def world_size(self) -> int:
        return self.sp_group.world_size * self.tp_group.world_size

    def broadcast(self, tensor: torch.Tensor, src: int = 0) -> torch.Tensor:
        """Copies in place from the worker whose ``rank`` is ``src``."""
        if src not in range(self.world_size):
            raise LayoutError(f"src={src} is not in the instance; use 0 to {self.world_size - 1}")
        row, column = divmod(src, self.tp_group.world_size)
        return self.sp_group.broadcast(self.tp_group.broadcast(tensor, column), row)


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
    #: The (tp, sp) sizes and the ranks of each node's instances, on whichever workers they are.
    node_to_parallel_shapes: dict[str, frozenset[tuple[int, int]]] = field(default_factory=dict)
    node_to_instance_groups: dict[str, frozenset[tuple[int, ...]]] = field(default_factory=dict)
    node_to_joint_group: dict[str, JointGroups] = field(default_factory=dict)
    #: M*'s choice of an all-reduce kernel. Only the backend's own can be had here.
    tp_allreduce: str | None = None
    tp_allreduce_max_kb: int | None = None

    def __post_init__(self) -> None:
        what, kernel = "tp_allreduce", self.tp_allreduce
        if text := os.environ.get(_KERNEL_VARIABLE, "").strip():
            what, kernel = _KERNEL_VARIABLE, text
        if kernel and str(kernel).strip().lower() != "nccl":
            raise no_kernel(f"{what}={kernel!r}")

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

    def get_joint_group_for_node(self, node: str) -> JointGroups:
        joint = JointGroups(self.get_tp_config_for_node(node), self.get_sp_config_for_node(node))
        return self.node_to_joint_group.setdefault(node, joint)

    def get_instance_rank_for_node(self, node: str) -> int:
        """This worker's place in the node's row-major ``[sp][tp]`` grid."""
        return self.get_joint_group_for_node(node).rank

    def get_instance_world_size_for_node(self, node: str) -> int:
        return self.get_joint_group_for_node(node).world_size

    def all_in_same_group(self, nodes: Iterable[str]) -> bool:
        """Whether this worker has the same peers for all these nodes, on each axis."""
        return len({self._peers(node) for node in nodes}) < 2

    def all_have_compatible_parallel_shape(self, nodes: Iterable[str]) -> bool:
        """Whether all instances of these nodes, on any worker, have the same sizes."""
        return len({shape for node in nodes for shape in self._shapes(node)}) < 2

    def resource_needs_remote_transfer(
        self, nodes: Iterable[str], local_nodes: Iterable[str]
    ) -> bool:
        """Whether these nodes lie on several instances. If one's instances are not known, whether
        any is missing from ``local_nodes``.
        """
        instances = {node: self.node_to_instance_groups.get(node, frozenset()) for node in nodes}
        if not all(instances.values()):
            return not instances.keys() <= set(local_nodes)
        return len({ranks for each in instances.values() for ranks in each}) > 1

    def _peers(self, node: str) -> tuple[tuple[int, ...], ...]:
        """Per axis the group's members, or none if it has only one. Unlike the getters, this
        registers nothing, since the node may be another worker's.
        """
        held = self.node_to_tp_group.get(node), self.node_to_sp_group.get(node)
        return tuple(tuple(g.group_members) if g and g.world_size > 1 else () for g in held)

    def _shapes(self, node: str) -> Iterable[tuple[int, ...]]:
        here = tuple(len(ranks) or 1 for ranks in self._peers(node))
        return self.node_to_parallel_shapes.get(node) or [here]

    def init_dist(
        self,
        init_method: str = "tcp://127.0.0.1:29500",
        device: devices.Device = None,
        *,
        engine: str = "auto",
    ) -> None:
        """Selects the device and, if there is any parallelism, fills in each ``CommGroup``."""
        init_worker(self, init_method, device, engine=engine)

    def barrier_all(self) -> None:
        """Waits for every worker. Without parallelism there is no world, and it does nothing."""
        if self.any_parallelism:
            dist.barrier()


def _or_trivial(groups: dict[str, CommGroup], node: str) -> CommGroup:
    return groups.get(node) or groups.setdefault(node, CommGroup.trivial())


class GlobalParallelConfig:
    """Derives every worker's ``WorkerParallelGroups`` from M*'s worker graphs.

    ``comm_groups`` and ``sp_comm_groups`` map a rank and its group's ranks to its ``CommGroup``.
    """

    def __init__(
        self,
        worker_graphs: Mapping[str, Any],
        worker_ids: Sequence[str],
        dist_timeout_s: float | None = None,
        tp_allreduce: str | None = None,
        tp_allreduce_max_kb: int | None = None,
    ) -> None:
        graphs = list(worker_graphs.values())
        self.num_workers = len(worker_ids)
        parallel = any(max(graph.tp_size, graph.sp_size) > 1 for graph in graphs)
        tuples = {ranks for g in graphs for axis in ("tp", "sp") for ranks in _lines(g, axis)}
        shared = sorted(ranks for ranks in tuples if len(ranks) > 1)
        for ranks in tuples:
            if not all(0 <= rank < self.num_workers for rank in ranks):
                raise LayoutError(
                    f"the group {ranks} does not fit {self.num_workers} workers; list more "
                    f"worker_ids, or use ranks 0 to {self.num_workers - 1}"
                )
        shapes: dict[str, frozenset[tuple[int, int]]] = defaultdict(frozenset)
        instances: dict[str, frozenset[tuple[int, ...]]] = defaultdict(frozenset)
        for graph in graphs:
            for node in graph.section.get_nodes():
                shapes[node] |= {_shape(graph)}
                instances[node] |= _instances(graph)
        shapes, instances = dict(shapes), dict(instances)
        workers = [
            WorkerParallelGroups(
                self.num_workers,
                rank,
                parallel,
                shared,
                dist_timeout_s=dist_timeout_s,
                node_to_parallel_shapes=shapes,
                node_to_instance_groups=instances,
                tp_allreduce=tp_allreduce,
                tp_allreduce_max_kb=tp_allreduce_max_kb,
            )
            for rank in range(self.num_workers)
        ]
        self.per_worker_config = dict(zip(worker_ids, workers, strict=True))
        self.comm_groups = _hand_out(graphs, "tp", [worker.add for worker in workers])
        self.sp_comm_groups = _hand_out(graphs, "sp", [worker.add_sp for worker in workers])


def _hand_out(
    graphs: list[Any], axis: str, add: list[Callable[[str, CommGroup], None]]
) -> dict[tuple[int, tuple[int, ...]], CommGroup]:
    """Nodes on the same ranks share one ``CommGroup`` on each worker."""
    made: dict[tuple[int, ...], list[CommGroup]] = {}
    for graph in graphs:
        for ranks in _lines(graph, axis):
            if ranks not in made:
                made[ranks] = [CommGroup(r, i, list(ranks)) for i, r in enumerate(ranks)]
            for member in made[ranks]:
                for node in graph.section.get_nodes():
                    add[member.global_rank](node, member)
    return {(member.global_rank, ranks): member for ranks in made for member in made[ranks]}


def _lines(graph: Any, kind: str) -> list[tuple[int, ...]]:
    return [tuple(ranks) for ranks in getattr(graph, f"_{kind}_ranks")]


def _shape(graph: Any) -> tuple[int, int]:
    """A graph's ``tp_size`` is that of a whole instance, so the rows are measured instead."""
    return max(map(len, _lines(graph, "tp")), default=1), graph.sp_size


def _instances(graph: Any) -> set[tuple[int, ...]]:
    """Each is one row for every rank of a column. Without parallelism, each rank is one."""
    rows, height = _lines(graph, "tp"), graph.sp_size
    rows = rows or [(rank,) for rank in getattr(graph, "ranks", ())]
    return {sum(rows[top : top + height], ()) for top in range(0, len(rows), height)}
