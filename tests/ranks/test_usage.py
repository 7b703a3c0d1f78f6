"""What is counted of a group's use."""

import json
import os
import re

import harness
import pytest
import torch
import torch.distributed as dist
import torch.utils.cpp_extension
from torch.distributed import _functional_collectives as functional

import rankgroups as rg


def operations(group):
    return next(each.operations for each in rg.usage() if each.name == group.group_name)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_every_operation_counts_once(job, engine):
    def main(rank):
        groups = rg.init_dist({"tp": (0, 1)}, engine=engine)
        group, one, two = groups["tp"].device_group, torch.ones(1), torch.ones(2)

        def ones():
            return [torch.ones(1), torch.ones(1)]

        calls = [
            lambda: dist.all_reduce(one, group=group),
            lambda: group.allreduce_coalesced(ones()).wait(),
            lambda: dist.broadcast(one, 0, group),
            lambda: dist.reduce(one, 0, group=group),
            lambda: dist.all_gather(ones(), one, group),
            lambda: dist.all_gather_into_tensor(two, one, group),
            lambda: group._allgather_base(two, one).wait(),
            lambda: dist.gather(one, None if rank else ones(), 0, group),
            lambda: dist.scatter(one, None if rank else ones(), 0, group),
            lambda: dist.reduce_scatter_tensor(one, two, group=group),
            lambda: dist.all_to_all_single(torch.ones(2), two, group=group),
            lambda: dist.barrier(group),
            lambda: dist.recv(one, 0, group) if rank else dist.send(one, 1, group),
            lambda: dist.recv(one, None, group) if rank else dist.send(one, 1, group),
            lambda: functional.all_reduce(one, "sum", group).wait(),
        ]
        for count, call in enumerate(calls, 1):
            call()
            assert operations(group) == count
        seen = [(e.label, e.ranks, e.backend, e.connected, e.operations > 0) for e in rg.usage()]
        groups.destroy()
        return sorted(seen)

    labels = ("tp", "tp:cpu", "world")
    assert job.run(2, main) == [[(n, (0, 1), "gloo", True, n == "tp") for n in labels]] * 2


def test_no_collective_of_this_torch_is_missed():
    watched = (harness.ROOT / "csrc/group/watched.h").read_text()
    header = torch.utils.cpp_extension.include_paths()[0] + "/torch/csrc/distributed/c10d"
    with open(f"{header}/ProcessGroup.hpp") as file:
        methods = set(re.findall(r"virtual c10::intrusive_ptr<Work> (\w+)\(", file.read()))
    apart = {"send", "recv", "recvAnysource", "endCoalescing", "reconfigure"}
    assert len(methods) > 15
    assert {
        name for name in methods - apart if not re.search(rf"[( ]{name}[,()]", watched)
    } == set()


def test_members_derive_one_label_for_a_group_without_one(job):
    def main(rank):
        rg.install()
        dist.init_process_group("gloo")
        for ranks in ([0, 1], [2, 3], [0, 1], [2, 3], [0, 2], [1, 3], [0, 1, 3], [2]):
            if rank in ranks:
                dist.new_group(ranks, use_local_synchronization=True)
        return [each.label for each in rg.usage()]

    labels = job.run(4, main)
    alike = ["world", "size2.stride1.0", "size2.stride1.1", "size2.stride2.0"]
    assert re.fullmatch(r"size3\.[0-9a-f]{8}\.0", uneven := labels[0][-1])
    assert labels == [[*alike, last] for last in (uneven, uneven, "size1.0", uneven)]


def test_the_use_is_saved_and_summarised_at_exit(job, tmp_path):
    def main(rank):
        os.dup2(os.open(tmp_path / f"{rank}.err", os.O_CREAT | os.O_WRONLY), 2)
        groups = rg.init_dist({"tp": (0, 1)})
        groups["tp"].all_reduce(torch.ones(1))
        if rank == 0:
            groups.destroy()

    env = {"RANKGROUPS_REPORT": "1", "RANKGROUPS_SHARE": "tp,tq"}
    job.run(2, main, RANKGROUPS_REPORT_DIR=str(tmp_path), **env)
    assert [(tmp_path / f"{rank}.err").read_text() for rank in (0, 1)] == [
        "rankgroups: rank 0 used 1 of its 3 groups\n"
        "  labels in the settings that no group of its has: tq\n",
        "",
    ]
    saved = [json.loads(path.read_text()) for path in tmp_path.glob("*.usage.json")]
    assert sorted(each["rank"] for each in saved) == [0, 1]
    for each in saved:
        counts = {group["label"]: group["operations"] for group in each["groups"]}
        assert counts == {"world": 0, "tp": 1, "tp:cpu": 0}
