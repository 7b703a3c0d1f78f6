"""One group of ranks: its handles, and the collectives that model code uses."""

import math
import reprlib
from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from rankgroups._layout.values import printable
from rankgroups._torch import features
from rankgroups.errors import Error, LayoutError

# torch has renamed both.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class CommGroup:
    """``rank`` and ``world_size`` are within the group; ``group_members`` are global ranks.

    In a group of one rank every collective returns its input.
    """

    def __init__(self, my_global_rank: int, my_group_rank: int, group_members: list[int]) -> None:
        self.global_rank = my_global_rank
        self.rank = my_group_rank
        self.group_members = group_members
        self.world_size = len(group_members)
        self.label: str | None = None
        self.initialized = False
        self._device_group: ProcessGroup | None = None
        self._cpu_group: ProcessGroup | None = None
        self._build: Callable[[], list[ProcessGroup]] | None = None
        self._host_only = self._accelerated = self._destroyed = False

    @classmethod
    def trivial(cls) -> "CommGroup":
        """A group of one rank, for code that runs without parallelism."""
        return cls(0, 0, [0])

    @property
    def device_group(self) -> ProcessGroup | None:
        if self._host_only:
            raise Error(f"the group {title(self)} is host-only; use its cpu_group")
        self._realise()
        return self._device_group

    @device_group.setter
    def device_group(self, group: ProcessGroup | None) -> None:
        self._device_group = group

    @property
    def cpu_group(self) -> ProcessGroup | None:
        self._realise()
        return self._cpu_group

    @cpu_group.setter
    def cpu_group(self, group: ProcessGroup | None) -> None:
        self._cpu_group = group

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        """Sums in place."""
        if self.world_size == 1:
            return input_
        dense = input_.contiguous()
        dist.all_reduce(dense, group=self._group_for(dense))
        return input_ if dense is input_ else input_.copy_(dense)

    def broadcast(self, tensor: torch.Tensor, src: int = 0) -> torch.Tensor:
        """Copies in place from the member whose group rank is ``src``."""
        if self.world_size == 1:
            return tensor
        if not 0 <= src < self.world_size:
            raise LayoutError(f"src={src} is no group rank; use 0 to {self.world_size - 1}")
        dense = tensor.contiguous()
        dist.broadcast(dense, self.group_members[src], group=self._group_for(dense))
        return tensor if dense is tensor else tensor.copy_(dense)

    def all_gather(self, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        """Concatenates the members' tensors along ``dim``."""
        if self.world_size == 1:
            return input_
        shape = list(input_.shape)
        shape[dim] *= self.world_size
        stacked = input_.new_empty((self.world_size, *input_.shape))
        _all_gather(stacked.view(-1), input_.contiguous().view(-1), group=self._group_for(input_))
        return stacked.movedim(0, dim % input_.dim()).reshape(shape)

    def reduce_scatter(self, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        """Sums the members' tensors, and returns this member's slice along ``dim``."""
        if self.world_size == 1:
            return input_
        share = self._even_share(input_, dim)
        dim %= input_.dim()
        slices = torch.unflatten(input_, dim, (self.world_size, share)).movedim(dim, 0).contiguous()
        output = slices.new_empty(slices.shape[1:])
        _reduce_scatter(output.view(-1), slices.view(-1), group=self._group_for(input_))
        return output

    def all_to_all(
        self,
        input_: torch.Tensor,
        scatter_dim: int,
        gather_dim: int,
        scatter_sizes: Sequence[int] | None = None,
        gather_sizes: Sequence[int] | None = None,
    ) -> torch.Tensor:
        """Sends slice ``i`` along ``scatter_dim`` to member ``i``, and concatenates what arrives
        along ``gather_dim``. The sizes give each member's extent where they are uneven.
        """
        if self.world_size == 1:
            return input_
        if scatter_sizes is None:
            scatter_sizes = [self._even_share(input_, scatter_dim)] * self.world_size
        for name, sizes in (("scatter_sizes", scatter_sizes), ("gather_sizes", gather_sizes)):
            if sizes is not None and len(sizes) != self.world_size:
                raise LayoutError(
                    f"{name}={sizes} needs one size for each of {self.world_size} ranks"
                )
        outgoing = input_.split(list(scatter_sizes), scatter_dim)
        shapes = [list(outgoing[self.rank].shape) for _ in outgoing]
        for shape, extent in zip(shapes, gather_sizes or (), strict=False):
            shape[gather_dim] = extent
        counts = [math.prod(shape) for shape in shapes]
        # One flat exchange, because gloo has no list all-to-all in older versions of torch.
        incoming = input_.new_empty(sum(counts))
        dist.all_to_all_single(
            incoming,
            torch.cat([piece.reshape(-1) for piece in outgoing]),
            counts,
            [piece.numel() for piece in outgoing],
            group=self._group_for(input_),
        )
        pieces = zip(incoming.split(counts), shapes, strict=True)
        return torch.cat([piece.view(shape) for piece, shape in pieces], gather_dim)

    def barrier(self) -> None:
        """Blocks the host, and not the device, until every member has called it."""
        if self.world_size > 1:
            features.host_barrier(self._required(self.cpu_group))

    def all_reduce_buffer(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """An ordinary tensor, for M*'s layers to write ``all_reduce``'s input into."""
        return torch.empty(tuple(shape), dtype=dtype, device=device)

    def init_allreduce_fusion(self, *_: object, **__: object) -> NoReturn:
        raise no_kernel("init_allreduce_fusion")

    def allreduce_add_rmsnorm(self, *_: object, **__: object) -> NoReturn:
        raise no_kernel("allreduce_add_rmsnorm")

    def _even_share(self, tensor: torch.Tensor, dim: int) -> int:
        share, rest = divmod(tensor.size(dim), self.world_size)
        if rest:
            raise LayoutError(
                f"dimension {dim} has size {tensor.size(dim)}, which {self.world_size} ranks "
                "cannot share evenly; pad it to a multiple"
            )
        return share

    def _group_for(self, tensor: torch.Tensor) -> ProcessGroup:
        on_host = self._host_only or (self._accelerated and tensor.device.type == "cpu")
        return self._required(self.cpu_group if on_host else self.device_group)

    def _required(self, group: ProcessGroup | None) -> ProcessGroup:
        # torch would take None for the world.
        if group is None:
            raise Error(f"the group {title(self)} has no process group; call init_dist first")
        return group

    def _realise(self) -> None:
        if self._destroyed:
            raise Error(f"the group {title(self)} has been destroyed; call init_dist again")
        if self._build is not None:
            handles, self._build = self._build(), None
            self._device_group, self._cpu_group = handles[0], handles[-1]

    def __repr__(self) -> str:
        return f"<CommGroup {title(self)}, rank {self.rank}>"


# The rest is for the package's own use.


def attach(
    member: CommGroup,
    handles: list[ProcessGroup] | Callable[[], list[ProcessGroup]],
    host_only: bool,
    device_type: str,
) -> None:
    """``handles`` is the device group and any twin, or what builds them on first access."""
    member._host_only, member._accelerated = host_only, device_type != "cpu"
    member.initialized, member._destroyed = True, False
    if callable(handles):
        member._build = handles
    else:
        member._device_group, member._cpu_group = handles[0], handles[-1]


def built_handles(member: CommGroup) -> list[ProcessGroup]:
    return [group for group in (member._device_group, member._cpu_group) if group is not None]


def detach(member: CommGroup) -> list[ProcessGroup]:
    handles = built_handles(member)
    member._device_group = member._cpu_group = member._build = None
    member.initialized, member._destroyed = False, True
    return handles


def handles_of(member: CommGroup) -> list[ProcessGroup]:
    """The device group and the cpu group."""
    return [member._required(member.device_group), member._required(member.cpu_group)]


def no_kernel(asked: str) -> LayoutError:
    return LayoutError(
        f"{asked} needs one of M*'s own kernels, which rankgroups does not have; keep M*'s "
        "classes, and start them with rankgroups.init_worker"
    )


def title(member: CommGroup) -> str:
    ranks = reprlib.repr(tuple(member.group_members))
    return ranks if member.label is None else f'"{printable(member.label)}" {ranks}'
