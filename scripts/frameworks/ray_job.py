"""4 Ray actors. Each argument is a NAME=value for their runtime_env."""

import os
import sys

import ray


@ray.remote(num_cpus=1)
class Worker:
    def run(self, rank: int) -> None:
        import probe
        import torch.distributed as dist
        from training import train

        probe.stall_if_withheld(rank)
        dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=4)
        train()


if __name__ == "__main__":
    variables = dict(argument.split("=") for argument in sys.argv[1:])
    ray.init(
        "local",
        num_cpus=4,
        num_gpus=0,
        object_store_memory=100 << 20,
        include_dashboard=False,
        runtime_env={"env_vars": {"PYTHONPATH": os.path.dirname(__file__), **variables}},
        _node_ip_address="127.0.0.1",
    )
    workers = [Worker.remote() for _ in range(4)]
    ray.get([worker.run.remote(rank) for rank, worker in enumerate(workers)])
