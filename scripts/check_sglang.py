"""Meets SGLang's own init_custom_process_group from connect_group, on either side of the store."""

import os
import socket

import torch
import torch.distributed as dist
from sglang.srt.utils.process_group import init_custom_process_group

import rankgroups as rg
from rankgroups._tools import launch


def meet(ours: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"tcp://127.0.0.1:{free.getsockname()[1]}"

    def main(rank: int) -> list[float]:
        del os.environ["TORCHELASTIC_USE_AGENT_STORE"]
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        place = {"rank": rank, "world_size": 3, "backend": "gloo"}
        if rank == ours:
            group = rg.connect_group("weights", address, check_in=False, **place)
        else:
            group = init_custom_process_group(init_method=address, group_name="weights", **place)
        weights = torch.full([2], rank + 1.0)
        dist.broadcast(weights, src=ours, group=group)
        dist.barrier(group)
        dist.destroy_process_group(group)
        return weights.tolist()

    received = launch.run_ranks(3, main, 1, 60)
    if received != [[ours + 1.0] * 2] * 3:
        raise SystemExit(f"with connect_group as rank {ours}, the ranks received {received}")
    print(f"ok: connect_group as rank {ours}, SGLang as the other two")


rg.load_native()
for rank in (0, 2):
    meet(rank)
