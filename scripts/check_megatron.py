"""Runs megatron-core's unmodified start-up on 8 CPU ranks, with and without install().

`make test-megatron` installs megatron-core and runs this.
"""

import sys

import torch
import torch.distributed as dist
from megatron.core import parallel_state

import rankgroups
from rankgroups._tools import launch

Groups = dict[str, tuple[list[int], int]]


def start_up(rank: int, installed: bool) -> tuple[Groups, int]:
    """The members and the sum of each of Megatron's groups, and how many of them are ours."""
    if installed:
        rankgroups.install()
    dist.init_process_group("gloo")
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=2, pipeline_model_parallel_size=2
    )
    found, ours = {}, 0
    for name, group in sorted(vars(parallel_state).items()):
        if isinstance(group, dist.ProcessGroup):
            total = torch.tensor([10**rank])
            dist.all_reduce(total, group=group)
            found[name] = (dist.get_process_group_ranks(group), int(total))
            ours += group.group_name.startswith("rg_")
    dist.barrier()
    return found, ours


def run(installed: bool) -> list[tuple[Groups, int]]:
    with launch.local_store() as port:
        return launch.run_ranks(8, lambda rank: start_up(rank, installed), port, 300)


def main() -> None:
    rankgroups.load_native()
    stock, routed = run(installed=False), run(installed=True)
    for rank, ((expected, _), (found, ours)) in enumerate(zip(stock, routed, strict=True)):
        if not found or found != expected or ours != len(found):
            sys.exit(f"rank {rank}: {ours} routed;\n{found}\ninstead of\n{expected}")
        print(f"rank {rank}: {len(found)} groups, all routed, with the same members and sums")


if __name__ == "__main__":
    main()
