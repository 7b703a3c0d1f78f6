"""Times the cheapest collective on a group of ours, and on a plain one over the same backend.

It prints JSON.
"""

import json
import os
import statistics
import timeit

import torch
import torch.distributed as dist

import rankgroups as rg

ROUNDS, CALLS = 41, 2000


def main() -> None:
    # torch would attach its flight recorder to only one of the two.
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
    rg.init_dist([], device="cpu", store=dist.HashStore(), rank=0, world_size=1)
    ours = dist.group.WORLD
    plain = dist.ProcessGroup(dist.HashStore(), 0, 1)
    # Made as torch makes it, but for the backend.
    plain._set_default_backend(gloo := dist.ProcessGroup.BackendType.GLOO)  # noqa: SLF001
    for device in ours._device_types:  # noqa: SLF001
        plain._register_backend(device, gloo, ours._get_backend(device))  # noqa: SLF001
    tensors, times = [torch.ones(1)], {"counted": [], "plain": []}
    for _ in range(ROUNDS):
        for own, group in zip(times.values(), (ours, plain), strict=True):
            seconds = timeit.timeit(lambda g=group: g.allreduce(tensors).wait(), number=CALLS)
            own.append(seconds / CALLS * 1e6)
    medians = {name: round(statistics.median(own), 2) for name, own in times.items()}
    print(json.dumps({"microseconds": medians}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
