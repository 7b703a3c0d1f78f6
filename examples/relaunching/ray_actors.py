"""Ray starts a dead rank's actor again. The arguments are a program and its own arguments."""

import os
import runpy
import sys

import ray
import torch.distributed as dist

RANKS = 4


@ray.remote(num_cpus=0, max_restarts=10, max_task_retries=10)
class Worker:
    def run(self, variables: dict[str, str], command: list[str]) -> None:
        os.environ.update(variables)
        sys.argv = command
        runpy.run_path(command[0], run_name="__main__")


ray.init()
# The driver serves the store, so rank 0 may come back on any node.
address = ray.util.get_node_ip_address()
store = dist.TCPStore(address, 0, is_master=True, wait_for_workers=False)
shared = {
    "MASTER_ADDR": address,
    "MASTER_PORT": str(store.port),
    "TORCHELASTIC_USE_AGENT_STORE": "True",
    "WORLD_SIZE": str(RANKS),
    "LOCAL_RANK": "0",  # An actor sees only its own GPU.
}
workers = [Worker.remote() for _ in range(RANKS)]
ray.get([w.run.remote(shared | {"RANK": str(r)}, sys.argv[1:]) for r, w in enumerate(workers)])
