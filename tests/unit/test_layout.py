"""Layouts, plans and names, in one process."""

import pickle

import numpy as np
import programs
import pytest
import torch

import rankgroups as rg


def summary(layout, rank, world_size, **options):
    return [(g.label, g.ranks) for g in rg.plan(layout, rank, world_size, **options).groups]


def test_the_last_axis_varies_fastest_and_connects_first():
    assert summary(rg.Mesh(sp=2, tp=2), 2, 4) == [("tp", (2, 3)), ("sp", (0, 2))]


def test_a_mesh_can_lie_on_part_of_the_world():
    mesh = rg.Mesh([7, 5, 3, 1], a=2, b=2)
    assert summary(mesh, 5, 8) == [("b", (7, 5)), ("a", (5, 1))]
    assert summary(mesh, 0, 8) == []


def test_an_axis_of_minus_one_is_inferred_from_the_world():
    mesh = rg.Mesh(pp=2, dp=-1, tp=2)
    for size in (4, 12):
        assert rg.plan(mesh, 3, size) == rg.plan(rg.Mesh(pp=2, dp=size // 4, tp=2), 3, size)
    assert (mesh.axes["dp"], repr(mesh)) == (-1, "Mesh(pp=2, dp=-1, tp=2)")
    layout = rg.Layout(rg.Mesh(dp=-1, tp=2), (0, 3), host_only=rg.Mesh(all=-1))
    written = rg.Layout(rg.Mesh(dp=3, tp=2), (0, 3), host_only=rg.Mesh(all=6))
    assert rg.plan(layout, 0, 6) == rg.plan(written, 0, 6)


def test_an_axis_of_minus_one_is_inferred_from_listed_ranks():
    assert rg.Mesh([7, 5, 3, 1, 0, 2], a=-1, b=2).axes == {"a": 3, "b": 2}
    assert summary(rg.Mesh([7, 5], a=-1), 5, 8) == [("a", (7, 5))]


def test_a_layout_that_waits_for_a_size_compares_and_pickles():
    mesh = rg.Mesh(dp=-1, tp=2)
    others = [rg.Mesh(tp=2, dp=-1), rg.Mesh(dp=1, tp=2), rg.Layout(host_only=mesh), rg.Layout()]
    assert len({rg.Layout(part) for part in (mesh, rg.Mesh(dp=-1, tp=2), *others)}) == 5
    assert pickle.loads(pickle.dumps(rg.Layout(mesh, mesh))) == rg.Layout(mesh)
    with pytest.raises(rg.LayoutError, match=r"Mesh\(dp=-1, tp=2\) .* no world size to infer"):
        _ = rg.Layout(mesh).smallest_world


def test_a_plan_in_the_largest_world_lists_only_its_own_groups():
    groups = rg.plan(rg.Mesh(a=256, b=256, c=256), 2**24 - 1, 2**24).groups
    assert [group.ranks[0] for group in groups] == [2**24 - 256, 2**24 - 255 * 256 - 1, 65535]


def test_unlabelled_repeats_merge_and_labels_do_not():
    layout = rg.Layout((0, 1), [(0, 1)], tp=(0, 1), sp=[(0, 1)], host_only={"log": (0, 1)})
    groups = rg.plan(layout, 0, 2).groups
    assert [group.label for group in groups] == [None, "log", "sp", "tp"]
    assert [group.name for group in groups] == [rg.group_name((0, 1), n) for n in (0, 2, 3, 5)]
    assert [group.host_only for group in groups] == [False, True, False, False]


def test_mixed_groups_take_one_name_each():
    groups = rg.plan(rg.Layout(a=(0, 1), b=(0, 1)), 0, 2, mixed=True).groups
    assert [(group.occurrence, group.twin) for group in groups] == [(0, None), (1, None)]


def test_a_name_depends_on_the_set_and_is_frozen():
    assert rg.group_name((1, 0), 1) == rg.group_name({0, 1}, 1)
    assert rg.group_name((0, 1), 0) == "rg_01acecb507abfe1a354aa8064f4af5d3_0"


@pytest.mark.parametrize(
    "layout",
    [
        [range(2), [2, 3]],
        np.arange(4).reshape(2, 2),
        torch.arange(4).view(2, 2),
        [(np.int32(0), np.int64(1)), {3, 2}],
        (pair for pair in [(0, 1), (2, 3)]),
        rg.Layout(np.arange(4).reshape(2, 2)),
        rg.Layout(rg.Layout((0, 1)), [[2, 3]]),
    ],
)
def test_ranges_lists_and_numpy_integers_are_accepted(layout):
    assert summary(layout, np.int64(3), np.int64(4)) == [(None, (2, 3))]


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: [()], r"\(\) is empty"),
        (lambda: rg.Layout([[0, 1], []]), r"\(\) is empty"),
        (lambda: [(0, 1, 0)], r"rank 0 appears twice in \(0, 1, 0\)"),
        (lambda: [(0, -1)], r"rank -1 in \(0, -1\) is negative"),
        (lambda: [(0, 1.0)], r"is 1\.0, which is not an integer"),
        (lambda: [(0, "1")], r"is '1', which is not an integer"),
        (lambda: [(0, True)], r"is True, which is not an integer"),
        (lambda: [(0, 4)], r"rank 4 in \(0, 4\) is outside the world of size 4"),
        (lambda: [(0, 2**70)], str(2**70)),
        (lambda: [range(10**30)], r"too long; a world has at most 16777216"),
        (lambda: [0, 1], r"0 is not a tuple of ranks"),
        (lambda: "tp=2", r"'tp=2' is not a layout"),
        (lambda: None, r"None is not a layout"),
        (lambda: rg.Mesh(sp=2, tp=3), r"Mesh\(sp=2, tp=3\) has 6 ranks but the world has 4"),
        (lambda: rg.Mesh(tp=2), r"has 2 ranks but the world has 4.*ranks="),
        (lambda: rg.Mesh(**{"\udcff": 4}), r"axis '\\udcff' is not valid Unicode"),
        (lambda: rg.Layout({"\udcff": (0, 1)}), r"label '\\udcff' is not valid Unicode"),
        (lambda: rg.Mesh(tp=0), r"tp=0 is not positive"),
        (lambda: rg.Mesh(dp=-1, tp=0), r"tp=0 is not positive"),
        (lambda: rg.Mesh(dp=-1, tp=-1), r"Mesh\(dp=-1, tp=-1\) has several axes of -1"),
        (lambda: rg.Mesh(dp=-1, tp=3), r"the 4 ranks of the world.* multiple of 3"),
        (lambda: rg.Mesh(dp=-1, tp=8), r"the 4 ranks of the world.* multiple of 8"),
        (lambda: rg.Mesh([0, 1, 2], dp=-1, tp=2), r"the 3 ranks listed in ranks="),
        (lambda: rg.Mesh([], dp=-1), r"the 0 ranks listed in ranks="),
        (lambda: rg.Mesh(**{"a\n": -1, "b": 3}), r"Mesh\(a\\n=-1, b=3\)"),
        (lambda: rg.Mesh(tp=2.5), r"mesh axis tp is 2\.5"),
        (lambda: rg.Mesh(), r"no axis"),
        (lambda: rg.Mesh([0, 1, 2], tp=2), r"2 places but ranks= lists 3"),
        (lambda: rg.Mesh([0, 9], tp=2), r"rank 9 in Mesh"),
        (lambda: rg.Mesh(a=2**20, b=2**20), r"b=1048576 takes the mesh above 16777216"),
        (lambda: rg.Layout({3: (0, 1)}), r"label 3 is not a string"),
    ],
)
def test_a_bad_layout_names_the_value(make, text):
    with pytest.raises(rg.LayoutError, match=text) as caught:
        rg.plan(make(), 0, 4)
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize(
    ("rank", "world_size", "text"),
    [(4, 4, "rank 4 is outside"), (0, 0, "world size 0"), (0, 2**24 + 1, "world size 16777217")],
)
def test_a_bad_place_names_the_value(rank, world_size, text):
    with pytest.raises(rg.LayoutError, match=text):
        rg.plan([], rank, world_size)


def test_layouts_compare_by_content_and_survive_pickling():
    layout = rg.Layout(rg.Mesh(sp=2, tp=2), (0, 3), host_only=[(1, 2)])
    assert layout == rg.Layout((0, 3), rg.Mesh(range(4), sp=2, tp=2), host_only=(1, 2))
    assert layout != rg.Layout(rg.Mesh(tp=2, sp=2), (0, 3), host_only=[(1, 2)])
    assert pickle.loads(pickle.dumps(layout)) == layout


def test_planning_does_not_import_torch():
    program = (
        "import sys, rankgroups as rg; rg.plan(rg.Mesh(tp=2), 0, 2); rg.group_name([0], 0);"
        "assert 'torch' not in sys.modules"
    )
    assert programs.run("-c", program, fresh=True).returncode == 0
