"""megatron-core's start-up on 8 ranks.

The arguments are the backend; "bound", to bind the world to a device; and "replay", to run the
operations of two recorded training steps in place of one on every group; and "suspend".
"""

import os
import sys
from pathlib import Path

import probe
import torch
import torch.distributed as dist
from megatron.core import parallel_state

if __name__ == "__main__":
    backend, device = sys.argv[1], torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, device_id=device if "bound" in sys.argv else None)
    probe.stall_if_withheld(dist.get_rank())
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=2, pipeline_model_parallel_size=2
    )
    probe.suspend_if_asked()
    members = {
        name: dist.get_process_group_ranks(group)
        for name, group in vars(parallel_state).items()
        if isinstance(group, dist.ProcessGroup)
    }
    if "replay" in sys.argv:
        sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))
        import replay

        probe.write([members, replay.run_operations(replay.load("megatron-core"), device)])
    else:
        probe.save(members)
    dist.destroy_process_group()
