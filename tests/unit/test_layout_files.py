"""Layout.from_file."""

import harness
import pytest

import rankgroups as rg

DEPLOYMENT = (harness.ROOT / "examples/deployment.yaml").read_text()
SQUARE = rg.Layout((0, 1), (2, 3), (0, 2), (1, 3))
AS_JSON = """{
\t// The first instance.
\t"node_groups": [{"node_names": ["http://a"], /* all four */ "ranks": ["0", 1, 2.0, 3],
\t\t"tp_size": "2", "sp_size": 2,}]
}"""
MERGED = """
sizes: &sizes {tp_size: 2, sp_size: 4}
node_groups:
  - {<<: *sizes, sp_size: 2, node_names: [no], ranks: [00, 01, 02, 03]}
---
"""


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "layout.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return rg.Layout.from_file(path)

    return load


def test_our_format():
    expected = rg.Layout(rg.Mesh(range(4), dp=2, tp=2), (0, 4), host_only={"log": range(5)})
    assert rg.Layout.from_file(harness.ROOT / "examples/layout.yaml") == expected


def test_a_mesh_in_a_file_may_leave_one_size_out(load):
    layout = load("meshes: [{axes: {dp: -1, tp: 2}}, {axes: {ep: -1}, ranks: [4, 0, 2]}]")
    assert layout == rg.Layout(rg.Mesh(dp=-1, tp=2), rg.Mesh([4, 0, 2], ep=3))


def test_a_deployment_is_cut_into_row_major_instances(load):
    assert (load(DEPLOYMENT), load(DEPLOYMENT).smallest_world) == (SQUARE, 5)
    two = "node_groups: [{node_names: [a], ranks: [7, 6, 5, 4, 3, 2], sp_size: 3}]"
    assert load(two) == rg.Layout((7, 6, 5), (4, 3, 2))


@pytest.mark.parametrize(
    "content",
    [
        *(DEPLOYMENT.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        DEPLOYMENT.replace("\n", "\r\n"),
        DEPLOYMENT.replace("\n", "\r"),
        DEPLOYMENT.replace("demo", "démo"),
        DEPLOYMENT.replace("2", "'2'"),
        AS_JSON,
        MERGED,
    ],
    ids=range(10),
)
def test_a_file_as_people_save_it_gives_the_same_layout(load, content):
    assert load(content) == SQUARE


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("cfg_size", "an unknown axis.*init_worker"),
        ("dp_size", "an unknown axis"),
        ("tensor_parallel_size", "an unknown axis"),
        ("tp-size", r"did you mean tp_size\?"),
        ("SP size", r"did you mean sp_size\?"),
        ("tpSize", r"did you mean tp_size\?"),
        ("sp_szie", r"did you mean sp_size\?"),
        ("tp", r"did you mean tp_size\?"),
        ("pt_size", r"did you mean tp_size\?"),
        ("tp_world_size", r"did you mean tp_size\?"),
        ("num_sp", r"did you mean sp_size\?"),
        *((key, "an unknown axis") for key in ("pp", "dpSize", "fsdp_size", "attn_tp_size")),
    ],
)
def test_an_axis_that_would_be_left_out_of_a_deployment_is_refused(load, key, text):
    with pytest.raises(rg.LayoutError, match=rf"yaml:4:\d+: the key '{key}' .*{text}"):
        load(f"node_groups:\n  - node_names: [a]\n    ranks: [0, 1]\n    {key}: 2\n")


@pytest.mark.parametrize("key", ["colour", "batch_size", "max_batch_size", "max_size", "top_p"])
def test_another_unknown_key_in_a_deployment_gets_one_warning(load, key):
    entry = f"  - node_names: [a]\n    ranks: [0, 1]\n    {key}: 2\n"
    text = rf"yaml:4:\d+: the key '{key}' .*an entry's keys are node_names, ranks, tp_size, sp_size"
    with pytest.warns(UserWarning, match=text) as caught:
        assert load("node_groups:\n" + entry * 2) == rg.Layout()
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    "key",
    ["tp_size", "tp-size", "SP_SIZE", "tp", "tpSize", "tp_szie", "dp_size", "tensor_parallel_size"],
)
def test_a_misplaced_axis_in_a_deployment_is_refused(load, key):
    with pytest.raises(rg.LayoutError, match=rf":10:\d+: the key '{key}' .*; move it"):
        load(f"{DEPLOYMENT}{key}: 4")


def test_an_axis_under_another_key_of_an_entry_is_refused(load):
    with pytest.raises(rg.LayoutError, match=r"the key 'tp_size' .*; move it up"):
        load(DEPLOYMENT + "    config: {tp_size: 2}")


def test_groups_beside_a_deployment_get_a_warning(load):
    with pytest.warns(UserWarning, match=r":10:\d+: the key 'groups' .*; move it"):
        assert load(DEPLOYMENT + "groups: [[0, 4]]") == SQUARE


@pytest.mark.parametrize(("label", "code_page"), [("сеть", "cp1251"), ("réseau", "cp1252")])
def test_a_file_in_a_code_page_is_refused(load, label, code_page):
    with pytest.raises(rg.LayoutError, match=r"layout\.yaml: .*code page.*save it as UTF-8"):
        load(f"groups: [{{label: {label}, ranks: [0, 1]}}]".encode(code_page))


def test_warnings_are_few_and_keep_keys_as_text(load):
    keys = "".join(f'    "\\e[2J{n}": 1\n' for n in range(500))
    with pytest.warns(UserWarning, match=r"the key '\\x1b\[2J\d'") as caught:
        load(DEPLOYMENT + keys)
    assert len(caught) == 10


@pytest.mark.filterwarnings("error")
def test_the_other_settings_of_a_deployment_pass_in_silence(load):
    assert load(DEPLOYMENT + "    graph_walks: [decode]\nmax_batch_size: 8\n") == SQUARE


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("", "layout.yaml: this is no layout"),
        ("groups:\n  - [0, 1\n", r"layout.yaml:3:1: .*flow sequence"),
        ("groups:\n  - [0, x]", r"layout.yaml:2:9: a rank is 'x'"),
        ("groups:\n  - [0, 1.5]", r":2:9: a rank is '1.5'"),
        ("groups:\n  - [1, 1]", r":2:5: rank 1 appears twice"),
        ("groups:\n\t- [0]", r":2:1: .*spaces, not tabs"),
        ("groups:\n  - []", r":2:5: the group \(\) is empty"),
        ("groups:\n  - {rank: [1]}", r":2:12: a group has the unknown key 'rank'"),
        ("groups: []\ngroups: []", r":2:1: the key 'groups' appears twice"),
        ("groups: []\n---\ngroups: []", r":3:1: a second document"),
        ("version: 2\ngroups: []", r":1:10: version 2 is unknown"),
        ("meshes: [{axes: {tp: 0}}]", r":1:10: mesh axis tp=0"),
        ("meshes: [{axes: {dp: -1, tp: -1}}]", r":1:10: .* several axes of -1"),
        ("meshes: [{axes: {tp: }}]", r"tp is empty"),
        (DEPLOYMENT.replace("2, 3]", "2]"), r":5:12: 3 ranks do not make whole instances"),
        (DEPLOYMENT.replace("tp_size: 2", "tp_size: 0"), r":6:14: tp_size is 0"),
        (DEPLOYMENT.replace("ranks: [4]", ""), r":8:5: an entry of node_groups has no `ranks`"),
        ("groups: &self [*self]", r"\*self names no earlier anchor"),
        ("groups: " + "[" * 40, r"nesting exceeds 32"),
        ("groups: " + "[" * 100_000, r"layout.yaml:1:\d+: .*nesting"),
        (BOMB, r"expands to over 2,000,000 values"),
        (b"#" * (17 << 20), r"exceeds 16 MiB"),
        (b"\x89PNG\r\n\x1a\n\x00\x01", r"this is not text"),
    ],
    ids=range(23),
)
def test_a_malformed_file_gets_its_place_and_cause(load, content, text):
    with pytest.raises(rg.LayoutError, match=text):
        load(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(rg.LayoutError, match=r"absent\.yaml: No such file"):
        rg.Layout.from_file(tmp_path / "absent.yaml")
