"""vLLM's parallel state on 4 gloo ranks."""

import os

import probe
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state

if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    with set_current_vllm_config(VllmConfig()):
        parallel_state.init_distributed_environment(4, rank, "env://", rank, backend="gloo")
        probe.stall_if_withheld(rank)
        parallel_state.initialize_model_parallel(2, 2, backend="gloo")
    tp, pp = parallel_state.get_tp_group(), parallel_state.get_pp_group()
    probe.save(
        {
            "tp": [tp.ranks, tp.all_reduce(torch.tensor([2.0**rank])).item()],
            "pp": [pp.ranks, pp.broadcast_object(rank)],
            "sender": tp.broadcast_object(rank),
        }
    )
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()
