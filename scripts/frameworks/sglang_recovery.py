"""SGLang's own start-up with TP 2 and PP 2, and sums over its groups."""

import os

import supervisor
import torch
from sglang.srt.distributed import bootstrap, parallel_state  # noqa: F401 (once, for all ranks)
from sglang.srt.runtime_context import SpawnRanks, get_parallel, publish, reset_context
from sglang.srt.server_args import ServerArgs


def reset() -> None:
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()
    reset_context()


def serve() -> list[float]:
    reset()
    rank = int(os.environ["RANK"])
    arguments = ServerArgs(model_path="dummy", device="cpu", tp_size=2, pp_size=2)
    publish(arguments, role="test", ranks=SpawnRanks(world_rank=rank))
    parallel_state.init_distributed_environment(supervisor.RANKS, rank, backend="gloo")
    parallel_state.initialize_model_parallel()
    last, state = supervisor.load()
    if state is None:
        state = torch.randn(8, generator=torch.Generator().manual_seed(rank))
    for step in range(last + 1, supervisor.STEPS + 1):
        state = get_parallel().tp_group.all_reduce(state.sin() + rank)
        supervisor.strike(step)
        # This waits in SGLang's own queue in shared memory, which no abort reaches.
        factor = get_parallel().tp_group.broadcast_object(step + rank)
        state = get_parallel().pp_group.all_reduce(state.cos() * factor)
        supervisor.save(step, state)
    return state.tolist()


if __name__ == "__main__":
    supervisor.supervise(serve)
