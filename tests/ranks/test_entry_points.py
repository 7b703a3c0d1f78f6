"""One real run of each entry point, for `make check`."""

import harness
import torch
import torch.distributed as dist
from checks import check_groups, check_sum
from torch.distributed.device_mesh import init_device_mesh

import rankgroups as rg


def check_mesh(mesh, rank):
    check_sum(mesh.get_group("dp"), (rank % 2, rank % 2 + 2))
    check_sum(mesh.get_group("tp"), (rank & 2, rank | 1))


def test_init_dist_and_new_group(job, engine):
    def main(rank):
        with rg.init_dist(rg.Mesh(dp=2, tp=2), engine=engine) as groups:
            check_groups(groups)
            if engine == "native" and rank:
                check_sum(rg.new_group([1, 2, 3]), (1, 2, 3))

    job.run(4, main)


def test_init_device_mesh(job):
    def main(rank):
        check_mesh(rg.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), rank)

    job.run(4, main)


def test_connect_group(job):
    address = f"tcp://127.0.0.1:{harness.free_port()}"

    def main(rank):
        group = rg.connect_group("pair", address, rank=rank, world_size=2, device="cpu")
        group.allreduce([total := torch.tensor(rank + 1)]).wait()
        return total.item()

    assert job.run(2, main) == [3, 3]


def test_routed_calls(job):
    def main(rank):
        rg.install()
        dist.init_process_group("gloo")
        check_sum(dist.new_group(), range(4))
        check_mesh(init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), rank)
        report = rg.routing_report()
        assert all(call.routed for call in (report.world, *report.calls))

    job.run(4, main)
