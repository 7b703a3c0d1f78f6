"""install(), rankgroups.run and init_device_mesh."""

import programs
import pytest
import torch
import torch.distributed as dist
from checks import check_sum, raised
from torch.distributed import new_group as imported_earlier
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import rankgroups as rg

SQUARE = [(0, 1), (0, 2), (1, 3), (2, 3)]


def is_ours(group):
    return group.group_name.startswith("rg_")


def test_the_mesh_that_hangs_torch_works_once_installed(job):
    def main(rank):
        dist.init_process_group("gloo")
        rg.install()
        rg.install()
        for ranks in SQUARE:
            group = imported_earlier(ranks, use_local_synchronization=True)
            if rank in ranks:
                check_sum(group, ranks)
        own, _ = dist.new_subgroups(2)
        mesh = init_device_mesh("cpu", (2, 2))
        assert all(map(is_ours, [own, *mesh.get_all_groups()]))
        report = rg.routing_report()
        assert (report.installed, len(report.calls), report.skipped) == (True, 5, 5)

        rg.uninstall()
        name = str(dist.get_pg_count())
        theirs = imported_earlier([0, 1, 2, 3])
        assert (theirs.group_name, rg.routing_report().installed) == (name, False)
        check_sum(own, [rank // 2 * 2, rank // 2 * 2 + 1])
        check_sum(theirs, range(4))

    job.run(4, main)


def test_other_backends_go_to_torch_and_the_report_says_why(job):
    def main(rank):
        import torch.testing._internal.distributed.fake_pg  # noqa: F401

        rg.install()
        dist.init_process_group("gloo")
        dist.Backend.register_backend("plugin", dist.ProcessGroupGloo, devices=["cpu"])
        names = [dist.new_group(backend=name).group_name for name in ("fake", "gloo", "plugin")]
        assert names == ["1", rg.group_name((0, 1), 0), "3"]
        assert [call.routed for call in rg.routing_report().calls] == [False, True, False]
        assert "gloo and NCCL, not plugin" in str(rg.routing_report())
        assert not is_ours(rg.init_dist([(0, 1)], engine="torch")[0, 1].device_group)
        dist.barrier()

    job.run(2, main)


def test_run_needs_no_edit_to_the_script(tmp_path):
    (tmp_path / "helper.py").write_text("RANKS = [0, 1]")
    (tmp_path / "train.py").write_text("""
import sys, helper, torch.distributed as dist
assert __name__ == "__main__" and sys.argv[1:] == ["--report", "3"], sys.argv
dist.init_process_group("gloo")
assert dist.new_group(helper.RANKS).group_name.startswith("rg_")
dist.destroy_process_group()
""")
    result = programs.torchrun(
        2, "-m", "rankgroups.run", "--report", tmp_path / "train.py", "--report", "3"
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("1 built by rankgroups") == 1


@pytest.mark.parametrize("stock_world", [False, True])
def test_a_device_mesh_slices_flattens_and_shards(job, stock_world):
    def main(rank):
        if stock_world:
            dist.init_process_group("gloo")
        names = ("pp", "dp", "tp")
        mesh = rg.init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=names)
        theirs = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=names)
        assert type(mesh) is DeviceMesh
        assert mesh.get_coordinate() == theirs.get_coordinate()
        for name in names:
            ours, expected = mesh[name].get_group(), theirs[name].get_group()
            assert is_ours(ours)
            assert ours.group_desc == expected.group_desc
            check_sum(ours, dist.get_process_group_ranks(expected))
        flat = mesh["dp", "tp"]._flatten("both")
        check_sum(flat.get_group(), range(rank // 4 * 4, rank // 4 * 4 + 4))
        whole = torch.arange(16.0).view(4, 4)
        tensor = distribute_tensor(whole, mesh["dp", "tp"], [Shard(0), Shard(1)])
        assert torch.equal(tensor.redistribute(placements=[Replicate()] * 2).to_local(), whole)
        dist.barrier()

    job.run(8, main)


def test_a_device_mesh_may_be_nameless_small_or_overridden(job):
    def main(rank):
        assert "name of its own" in str(
            raised(rg.init_device_mesh, "cpu", (3, 1), mesh_dim_names=("a", "a"))
        )
        assert "names 'tp'" in str(
            raised(rg.init_device_mesh, "cpu", (3,), backend_override={"tp": "gloo"})
        )
        mesh = rg.init_device_mesh("cpu", (3, 1), backend_override={0: "cpu:gloo"})
        assert mesh.mesh_dim_names is None
        assert dist.get_backend(mesh.get_group(0)) == "cpu:gloo"
        check_sum(mesh.get_group(0), range(3))
        check_sum(mesh.get_group(1), [rank])
        small = rg.init_device_mesh("cpu", (2,))
        assert (small.get_coordinate() is None) == (rank == 2)
        dist.barrier()

    job.run(3, main)
