"""An all-reduce whose sum exposes a wrong peer."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from rankgroups.errors import Error


def _token(rank: int) -> int:
    """Scattered, so that different sets of ranks do not have equal sums, as 0+3 and 1+2 would."""
    return pow(rank + 2, 65537, 2**31 - 1)


def check_sum(group: dist.ProcessGroup | None, ranks: Sequence[int], device: torch.device) -> None:
    tensor = torch.tensor([_token(dist.get_rank())]).to(device)
    dist.all_reduce(tensor, group=group)
    found, expected = tensor.cpu().item(), sum(map(_token, ranks))
    if found != expected:
        raise Error(f"the all-reduce over {tuple(ranks)} gave {found}, not {expected}: wrong peers")
