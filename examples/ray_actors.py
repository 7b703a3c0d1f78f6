"""Four Ray actors whose calls to torch are routed."""

import ray


@ray.remote(num_cpus=0, runtime_env={"env_vars": {"RANKGROUPS_INSTALL": "1"}})
class Worker:
    def address(self) -> str:
        return ray.util.get_node_ip_address()

    def run(self, rank: int, address: str) -> str:
        import torch.distributed as dist

        dist.init_process_group("gloo", f"tcp://{address}:29500", rank=rank, world_size=4)
        pair, _ = dist.new_subgroups(2)
        dist.barrier()
        return pair.group_name


ray.init()
workers = [Worker.remote() for _ in range(4)]
address = ray.get(workers[0].address.remote())
print(ray.get([worker.run.remote(rank, address) for rank, worker in enumerate(workers)]))
