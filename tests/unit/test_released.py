"""What a release offered, and what users stored with it, keeps working.

Everything under released/ was written by commit 1932aa7, and is never edited.
"""

import json

import harness
import pytest
import surface

import rankgroups as rg
from rankgroups._tools.cli import main

RELEASED = harness.ROOT / "tests/released"
SURFACE = json.loads((RELEASED / "surface.json").read_text())
LAYOUTS = json.loads((RELEASED / "layouts.json").read_text())


def assert_accepts_the_same_calls(now, then):
    """Further parameters are fine if they are optional and move no positional one."""
    positional = [parameter for parameter in then if "POSITIONAL" in parameter[1]]
    assert now[: len(positional)] == positional
    assert [parameter for parameter in now if parameter in then] == then
    for name, kind, default in (parameter for parameter in now if parameter not in then):
        assert default is not None or kind.startswith("VAR"), f"{name} is new and required"


@pytest.mark.parametrize("path", SURFACE["names"])
def test_a_public_name_keeps_its_path_and_signature(path):
    then, now = SURFACE["names"][path], surface.describe(surface.resolve(path))
    if "parameters" in then:
        assert_accepts_the_same_calls(now["parameters"], then["parameters"])
        return
    assert set(then["bases"]) <= set(now["bases"])
    for name, parameters in then["members"].items():
        assert name in now["members"]
        # Only init_dist makes one.
        if parameters is not None and (path, name) != ("rankgroups.Groups", "__init__"):
            assert_accepts_the_same_calls(now["members"][name], parameters)


def test_a_star_import_brings_every_released_name():
    top = {path.split(".")[1] for path in SURFACE["names"] if path.count(".") == 1}
    assert top <= set(rg.__all__)


def test_a_comm_group_keeps_its_attributes():
    group = rg.CommGroup(5, 1, [4, 5])
    names = "global_rank rank group_members world_size label initialized device_group cpu_group"
    assert [getattr(group, n) for n in names.split()] == [5, 1, [4, 5], 2, None, False, None, None]
    assert rg.StartupTimeout("late", [3, 1]).missing_ranks == [1, 3]


def test_every_flag_keeps_its_meaning():
    flags = surface.all_flags()
    for flag, then in SURFACE["flags"].items():
        assert {**flags[flag], "choices": None} == {**then, "choices": None}, flag
        assert set(then["choices"]) <= set(flags[flag]["choices"]), flag
    assert not [flag for flag in flags.keys() - SURFACE["flags"] if flags[flag]["required"]]


IN_A_CODE_PAGE = ["cp1252.yaml", "dos.yaml"]


@pytest.mark.parametrize("name", IN_A_CODE_PAGE)
def test_a_stored_file_in_a_code_page_opens_once_it_is_saved_as_utf_8(name, tmp_path, capsys):
    stored, saved = RELEASED / "layouts" / name, tmp_path / "saved.yaml"
    assert main(["plan", str(stored)]) == 2
    assert "save it as UTF-8" in capsys.readouterr().err
    saved.write_bytes(stored.read_text("cp1252").encode())
    assert main(["plan", str(saved), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["groups"] == LAYOUTS[stored.name]["groups"]


@pytest.mark.parametrize("name", sorted(LAYOUTS.keys() - set(IN_A_CODE_PAGE)))
def test_a_stored_layout_file_gives_the_same_groups_and_names(name, capsys):
    assert main(["plan", str(RELEASED / "layouts" / name), "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)
    assert {key: planned[key] for key in LAYOUTS[name]} == LAYOUTS[name]


@pytest.mark.parametrize("suite", ["startup", "collectives", "plan"])
def test_stored_benchmark_results_open_whole(suite, capsys):
    path = RELEASED / "bench" / f"{suite}.json"
    assert main(["bench", "--load", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == json.loads(path.read_text())
    assert main(["bench", "--load", str(path)]) == 0
    shown = set(capsys.readouterr().out.split())
    assert set(path.with_suffix(".txt").read_text().split()) <= shown
