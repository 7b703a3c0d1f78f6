"""What ranks record of their NCCL groups, and what `rankgroups report` makes of it."""

import json
import re
import shlex

import gpu
import pytest
import torch
import torch.distributed as dist
from checks import check_sum

import rankgroups as rg
from rankgroups._tools import cli

ODD = "-a, b's $x"


def use(group):
    check_sum(group, dist.get_process_group_ranks(group), gpu.device())


def own_of(parts, **arguments):
    made = [dist.new_group(ranks, **arguments) for ranks in parts]
    return next(group for group in made if isinstance(group, dist.ProcessGroup))


def pass_on(group):
    first, second = dist.get_process_group_ranks(group)[:2]
    tensor = torch.tensor([float(dist.get_rank())]).to(gpu.device())
    if dist.get_rank() == first:
        dist.send(tensor, second, group)
    elif dist.get_rank() == second:
        dist.recv(tensor, first, group)
        assert tensor.cpu().item() == first


def train(rank, uses_all=False):
    rg.install()
    dist.init_process_group("nccl", device_id=gpu.device())
    rows, columns = [[0, 1], [2, 3]], [[0, 2], [1, 3]]
    tp, expert = own_of(rows, group_desc="tp"), dist.split_group(split_ranks=rows)
    idle = [own_of(rows), own_of(columns, group_desc=ODD), dist.split_group(split_ranks=columns)]
    pp, embedding = (own_of(columns, group_desc=name) for name in ("pp", "embedding"))
    for _ in range(2):
        for group in (tp, expert, embedding, *idle * uses_all):
            use(group)
        pass_on(pp)
    dist.destroy_process_group()
    return len(gpu.calls("init")) + len(gpu.calls("split"))


def report(folder, capsys, *flags):
    assert cli.main(["report", str(folder), *flags]) == 0
    text = capsys.readouterr().out
    return json.loads(text)["advice"] if flags else text


def test_the_advice_saves_what_it_says(gpu_job, nccl_class, tmp_path, capsys):
    folder = tmp_path / "report"
    assert gpu_job.run(4, train, RANKGROUPS_REPORT_DIR=str(folder), **nccl_class) == [8] * 4
    advice, text = report(folder, capsys, "--json"), report(folder, capsys)
    unused = {row["label"] for row in advice["labels"] if row["unused"] == row["groups"]}
    assert unused == {"world", ODD, "size2.stride1.2", "size2.stride2.1"}
    assert advice["communicators"] == {"most": 8, "total": 32}
    assert advice["not_shared"] == {"they send or receive": ["pp"]}
    assert advice["share"]["variables"]["RANKGROUPS_SHARE"] == "size2.stride1.1,tp"
    printed = [shlex.split(line)[1] for line in re.findall(r"(?m)^  export .*", text)]
    assert "That saves 16 of the 32, and leaves 16 communicators, at most 4 on a rank." in text

    lazy, both = (dict(each.split("=") for each in part) for part in (printed[:1], printed[1:]))
    assert (lazy, both) == (advice["lazy"]["variables"], advice["share"]["variables"])
    assert gpu_job.run(4, train, **lazy, **nccl_class) == [4] * 4
    assert advice["share"]["communicators"]["most"] == 3
    assert gpu_job.run(4, train, RANKGROUPS_REPORT_DIR=str(folder), **both, **nccl_class) == [3] * 4
    again = report(folder, capsys, "--json")
    assert (again["lazy"], again["share"], again["absent_labels"]) == (None, None, [])
    # Stale advice costs only time.
    assert gpu_job.run(4, lambda rank: train(rank, uses_all=True), **lazy, **nccl_class) == [7] * 4


def test_sharing_is_not_advised_where_members_differ_in_order(gpu_job, tmp_path, capsys):
    def main(rank):
        layout = dict.fromkeys("ab", (0, 1))
        with rg.init_dist(layout, lazy=["world"]) as groups:
            tensors = {label: torch.ones(1).to(gpu.device()) for label in "ab"}
            # Each communicator has a stream of its own, so these do not hold each other up.
            works = [
                dist.all_reduce(tensors[label], group=groups[label].device_group, async_op=True)
                for label in ("ab" if rank else "ba")
            ]
            for work in works:
                work.wait()

    folder = tmp_path / "report"
    gpu_job.run(2, main, RANKGROUPS_REPORT_DIR=str(folder))
    text = report(folder, capsys)
    assert "RANKGROUPS_SHARE" not in text
    assert "did not use them and their duplicates in one order: a, b" in text


def test_sharing_is_not_advised_without_every_ranks_record(gpu_job, tmp_path, capsys):
    folder = tmp_path / "report"
    gpu_job.run(4, train, RANKGROUPS_REPORT_DIR=str(folder), RANKGROUPS_LAZY="tq,-pq")
    path = next(folder.glob("*.usage.json"))
    saved = json.loads(path.read_text())
    for damage in ({"groups": [{}]}, {"rank": "0"}, {"rank": 4}, {"named": "tp"}):
        path.write_text(json.dumps(saved | damage))
        text = report(folder, capsys)
        assert "Only 3 of 4 ranks saved their use" in text
        assert ("RANKGROUPS_LAZY" in text, "RANKGROUPS_SHARE" in text) == (True, False)
        assert "The settings name labels that no group had: pq, tq" in text
        assert "1 line could not be read" in text
    path.write_text(json.dumps(saved | {"version": 2}))
    assert cli.main(["report", str(folder)]) == 2
    assert "is version 2, and this release reads 1" in capsys.readouterr().err


def test_usage_shows_what_each_group_has_run_and_taken(gpu_job, nccl_class):
    def seen(label):
        (own,) = (each for each in rg.usage() if each.label == label)
        return own.connected, own.operations, own.memory and own.memory > 0

    def main(rank):
        groups = rg.init_dist({"a": (0, 1), "b": (1, 0)}, lazy=["b"], mixed=True)
        assert [(e.label, e.ranks, e.backend) for e in rg.usage()] == [
            (label, ranks, "cpu:gloo,cuda:nccl")
            for label, ranks in [("world", (0, 1)), ("a", (0, 1)), ("b", (1, 0))]
        ]
        groups["b"].all_reduce(torch.ones(1))
        assert (seen("a"), seen("b")) == ((True, 0, True), (False, 1, None))
        pass_on(groups["b"].device_group)
        assert seen("b") == (True, 2, True)
        groups.destroy()
        assert rg.usage() == ()

        rg.init_dist([])
        pass_on(dist.split_group(split_ranks=[[0, 1]], group_desc="split"))
        assert seen("split")[:2] == (True, 1)
        dist.destroy_process_group()

        dist.init_process_group("nccl", device_id=gpu.device())
        use(dist.group.WORLD)
        assert seen("world") == (True, 1, None)
        dist.destroy_process_group()

    gpu_job.run(2, main, **nccl_class)


def test_the_advice_knows_of_splits_aborts_lifetimes_and_arguments(gpu_job, tmp_path, capsys):
    def main(rank):
        groups = rg.init_dist(dict.fromkeys(("a", "weights", "idle"), (0, 1)), lazy=["a"])
        use(dist.split_group(split_ranks=[[0, 1]]))
        use(groups["a"].device_group)
        use(groups["weights"].device_group)
        dist.distributed_c10d._abort_process_group(groups["weights"].device_group)
        for _ in range(3):
            use(passing := rg.new_group([1, 0], group_desc="eval", sort_ranks=False))
            dist.destroy_process_group(passing)
        groups.destroy()

    gpu_job.run(2, main, RANKGROUPS_REPORT_DIR=str(tmp_path / "report"), RANKGROUPS_SHARE="eval")
    advice = report(tmp_path / "report", capsys, "--json")
    assert advice["lazy"]["variables"] == {"RANKGROUPS_LAZY": "idle", "RANKGROUPS_SHARE": "eval"}
    assert list(advice["not_shared"].values()) == [["weights"]]
    # The world and "a" can share, and the three that never met cannot.
    assert [advice[each]["communicators"]["most"] for each in ("lazy", "share")] == [6, 5]
    assert "The program passes lazy=" in report(tmp_path / "report", capsys)


def test_groups_whose_raw_communicator_is_used_get_no_advice(gpu_job, nccl_class, tmp_path, capsys):
    if gpu.is_first_nccl2(nccl_class):
        pytest.skip("this class gives out no pointer")

    def main(rank):
        rg.install()
        dist.init_process_group("nccl", device_id=gpu.device())
        groups = [dist.new_group(group_desc=label) for label in ("dp", "ep", "idle", "raw")]
        for group in (dist.group.WORLD, *groups[:2]):
            use(group)
        for group in groups[1::2]:
            backend = group._get_backend(gpu.device())
            backend._comm_ptr() if hasattr(backend, "_comm_ptr") else backend.comm_ptr
        dist.destroy_process_group()

    gpu_job.run(2, main, RANKGROUPS_REPORT_DIR=str(tmp_path / "report"), **nccl_class)
    lines = re.findall(r"(?m)^  export \w+=(.*)", report(tmp_path / "report", capsys))
    assert {label for line in lines for label in line.split(",")} == {"idle", "dp", "world"}
