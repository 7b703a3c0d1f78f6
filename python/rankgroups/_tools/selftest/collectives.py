"""The operations that are compared, on whole numbers, so that every order of summing agrees."""

import reprlib
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

# A mebibyte, which takes the algorithms and the packet sizes of large messages.
_BULK = 1 << 17


@dataclass(frozen=True)
class Member:
    """A rank's place in one group. The last member is the root."""

    group: dist.ProcessGroup
    device: torch.device

    @property
    def root(self) -> int:
        return self.group.size() - 1

    @property
    def is_root(self) -> bool:
        return self.group.rank() == self.root

    def own(self, length: int = 2, offset: int = 0) -> Tensor:
        """Differs by rank."""
        return (torch.arange(length) + offset + 1000 * (dist.get_rank() + 1) ** 2).to(self.device)

    def pieces(self) -> list[Tensor]:
        return [self.own(offset=10 * index) for index in range(self.group.size())]


def _all_reduce(member: Member) -> list[Tensor]:
    tensors = [member.own(), member.own(_BULK)]
    for tensor in tensors:
        dist.all_reduce(tensor, group=member.group)
    return tensors


def _broadcast(member: Member) -> list[Tensor]:
    dist.broadcast(tensor := member.own(), group=member.group, group_src=member.root)
    return [tensor]


def _reduce(member: Member) -> list[Tensor]:
    tensor = member.own()
    dist.reduce(tensor, op=dist.ReduceOp.MIN, group=member.group, group_dst=member.root)
    return [tensor] if member.is_root else []


def _all_gather(member: Member) -> list[Tensor]:
    dist.all_gather(gathered := member.pieces(), member.own(), member.group)
    return gathered


def _reduce_scatter(member: Member) -> list[Tensor]:
    dist.reduce_scatter(tensor := member.own(), member.pieces(), group=member.group)
    return [tensor]


def _gather(member: Member) -> list[Tensor]:
    gathered = member.pieces() if member.is_root else None
    dist.gather(member.own(), gathered, group=member.group, group_dst=member.root)
    return gathered or []


def _scatter(member: Member) -> list[Tensor]:
    pieces = member.pieces() if member.is_root else None
    dist.scatter(tensor := member.own(), pieces, group=member.group, group_src=member.root)
    return [tensor]


def _all_to_all(member: Member) -> list[Tensor]:
    received, sent = (member.own(member.group.size()) for _ in range(2))
    dist.all_to_all_single(received, sent, group=member.group)
    return [received]


def _send_recv(member: Member) -> list[Tensor]:
    group, received = member.group, member.own()
    after, before = ((group.rank() + step) % group.size() for step in (1, -1))
    ring = [
        dist.P2POp(dist.isend, member.own(), group=group, group_peer=after),
        dist.P2POp(dist.irecv, received, group=group, group_peer=before),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    return [received]


def _barrier(member: Member) -> list[Tensor]:
    dist.barrier(member.group)
    return []


COLLECTIVES: dict[str, Callable[[Member], list[Tensor]]] = {
    "all_reduce": _all_reduce,
    "broadcast": _broadcast,
    "reduce": _reduce,
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "gather": _gather,
    "scatter": _scatter,
    "all_to_all": _all_to_all,
    "send_recv": _send_recv,
    "barrier": _barrier,
}


def outcome(name: str, member: Member) -> str:
    return brief([value for part in COLLECTIVES[name](member) for value in part.cpu().tolist()])


def brief(values: list[int]) -> str:
    """Short enough to send to every rank, and different for different values."""
    whole, start = repr(values), reprlib.repr(values)
    return whole if whole == start else f"{start} (CRC {zlib.crc32(whole.encode()):08x})"
