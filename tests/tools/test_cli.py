"""The rankgroups command."""

import json
import re
import site

import harness
import programs
import pytest
import torch

import rankgroups as rg
from rankgroups._build import loader
from rankgroups._tools.cli import main


def run(*arguments, **env):
    return programs.run("-m", "rankgroups", *arguments, **env)


def data_of(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_demo_prints_groups_names_and_timings():
    result = run("demo")
    assert (result.returncode, result.stderr) == (0, "")
    for text in ("native engine", rg.group_name((1, 3), 1), "check-in", "right sum"):
        assert text in result.stdout


def test_the_demo_takes_a_mesh_and_an_engine():
    data = json.loads(run("demo", "--mesh", "dp=3,tp=1", "--engine", "torch", "--json").stdout)
    assert (data["engine"], data["world_size"], len(data["groups"])) == ("torch", 3, 9)


def test_the_demo_fails_if_a_rank_does():
    result = run("demo", GLOO_SOCKET_IFNAME="no-such-nic")
    assert result.returncode == 1
    assert "no-such-nic" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["demo", "--mesh", "tp"], "'tp' in --mesh"),
        (["demo", "--mesh", "a=4096,b=4096"], "do not fit in this machine's memory"),
        (["plan", "--mesh", "tp=2,tp=2"], "'tp=2' in --mesh"),
        (["plan", "--mesh", "tp=-2"], "tp=-2 is not positive"),
        (["plan", "--mesh", "dp=-1,tp=2"], "pass --world-size"),
        (["plan", "--mesh", "dp=-1,tp=2", "--world-size", "5"], "cannot cover the 5 ranks"),
        (["plan", "--mesh", "dp=-1", "--world-size", "99999999"], "world size 99999999"),
        (["demo", "--mesh", "dp=-1,tp=2"], "no world size to infer it from"),
        (["plan", "absent.yaml"], "absent.yaml: No such file"),
        (["simulate", "--mesh", "a=1024,b=1024"], "up to 131072"),
        (["bench", "--contenders", "best"], "contender='best'"),
        (["bench", "--output", "/no/such/folder/out.json"], "cannot write"),
        (["bench", "--load", __file__], "holds no results"),
    ],
)
def test_bad_input_exits_with_2(capsys, arguments, text):
    assert main(arguments) == 2
    assert text in capsys.readouterr().err


def test_plan_draws_the_mesh_without_torch():
    program = (
        "import sys; from rankgroups._tools.cli import main; main(['plan', '--mesh', 'dp=2,tp=3']);"
        "assert 'torch' not in sys.modules"
    )
    result = programs.run("-c", program, fresh=True)
    assert result.returncode == 0, result.stderr
    assert re.search(r"dp=1 +3 +4 +5", result.stdout)
    assert rg.group_name((2, 5), 0) in result.stdout


def test_plan_leads_with_the_groups_and_ends_with_torch(capsys):
    assert main(["plan", "--mesh", "dp=-1,tp=8", "--world-size", "512"]) == 0
    headline, kinds, mesh, costs, names, note = capsys.readouterr().out.split("\n\n")
    assert (headline, mesh) == ("72 groups in a world of 512 ranks", "Mesh(dp=64, tp=8)")
    rows = [row.split()[:3] for row in kinds.splitlines()[1:]]
    assert rows == [["tp", "64", "8"], ["dp", "8", "64"]]
    assert "gloo sockets" in costs
    assert re.search(rf"{rg.group_name(range(8))}.*and 48 more", names, re.S)
    assert re.match(r"These groups are sound.*torch's own.*would hang", " ".join(note.split()))
    assert main(["plan", "--mesh", "tp=4"]) == 0
    assert "hang" not in capsys.readouterr().out


@pytest.mark.parametrize("command", ["plan", "simulate"])
def test_the_world_size_gives_an_axis_its_size(capsys, tmp_path, command):
    (path := tmp_path / "layout.yaml").write_text("meshes: [{axes: {dp: -1, tp: 2}}]")
    written = data_of(capsys, command, "--mesh", "dp=3,tp=2")
    assert data_of(capsys, command, "--mesh", "dp=-1,tp=2", "--world-size", 6) == written
    assert data_of(capsys, command, path, "--world-size", 6) == written


def test_plan_says_where_torch_would_hang(capsys, tmp_path):
    data = data_of(capsys, "plan", harness.ROOT / "examples/deployment.yaml")
    assert [group["ranks"] for group in data["groups"]] == [[0, 1], [2, 3], [0, 2], [1, 3]]
    assert data["per_rank"]["groups"] == [2, 2, 2, 2, 0]
    assert data["members_only_hangs_on"] == [0, 1, 2, 3]
    assert data_of(capsys, "plan", "--mesh", "tp=4")["members_only_hangs_on"] == []
    (path := tmp_path / "layout.json").write_text('{"groups": [[0, 1], [1, 2], [3, 4]]}')
    assert data_of(capsys, "plan", path)["members_only_hangs_on"] == [1, 2]


@pytest.mark.parametrize("command", ["plan", "simulate"])
def test_an_ignored_key_is_reported_beside_the_json(capsys, tmp_path, command):
    path = tmp_path / "deployment.yaml"
    path.write_text("node_groups: [{node_names: [a], ranks: [0, 1], threads: 2}]")
    assert main([command, str(path), "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["world_size"] == 2
    assert err == (
        f"rankgroups {command}: warning: {path}:1:57: the key 'threads' is ignored as unknown; "
        "an entry's keys are node_names, ranks, tp_size, sp_size, graph_walks\n"
    )


def test_simulate_counts_inits_and_splits(capsys):
    data = data_of(capsys, "simulate", "--mesh", "a=8,b=8,c=8", "--device", "cuda")
    assert data["simulated"]
    assert data["native"]["nccl_inits"] == {"most_per_rank": 4, "total": 4 * 512}
    assert data["native"]["nccl_splits"]["total"] == 0
    assert data["stock"]["nccl_splits"]["most_per_rank"] == 192


def test_doctor_and_build_find_the_module(capsys):
    path = rg.load_native().path
    assert data_of(capsys, "build", "--no-nccl") == {"host": path}
    findings = {finding.pop("topic"): finding for finding in data_of(capsys, "doctor")["findings"]}
    assert findings["host module"] == {"status": "ok", "detail": path}
    assert {"torch", "backends", "interface", "descriptors"} <= set(findings)


@pytest.mark.skipif(not torch.version.cuda, reason="this torch has no NCCL")
def test_doctor_asks_for_no_nccl_module_without_a_gpu(capsys, monkeypatch):
    monkeypatch.setenv("RANKGROUPS_CXXFLAGS", "-DUNSEEN")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    findings = {finding.pop("topic"): finding for finding in data_of(capsys, "doctor")["findings"]}
    assert "rankgroups build" in findings["host module"]["detail"]
    assert findings["nccl module"]["status"] == "ok"
    assert "not needed" in findings["nccl module"]["detail"]


def test_an_installed_module_needs_no_headers_and_no_compiler(capsys, monkeypatch):
    path = data_of(capsys, "build", "--no-nccl")["host"]
    monkeypatch.setattr(loader, "recipe_for", lambda name: pytest.fail("it looked for headers"))
    assert data_of(capsys, "build", "--no-nccl") == {"host": path}


@pytest.mark.parametrize("compiler", ["no-such-c++", "'c++"])
@pytest.mark.parametrize("command", ["doctor", "build"])
def test_flags_that_hide_the_modules_are_named(capsys, monkeypatch, command, compiler):
    monkeypatch.setenv("RANKGROUPS_CXXFLAGS", "-DUNSEEN")
    monkeypatch.setenv("CXX", compiler)
    assert main([command]) == 1
    text = " ".join("".join(capsys.readouterr()).split())
    assert compiler in text
    assert "unset RANKGROUPS_CXXFLAGS='-DUNSEEN'" in text


def test_doctor_says_if_the_variable_cannot_route(capsys, monkeypatch):
    def routing():
        return next(
            own for own in data_of(capsys, "doctor")["findings"] if own["topic"] == "routing"
        )

    assert routing()["status"] == "ok"
    monkeypatch.setattr(site, "getsitepackages", list)
    monkeypatch.setattr(site, "getusersitepackages", lambda: "/nowhere")
    assert "python -m rankgroups.run" in routing()["detail"]


def test_doctor_gives_each_problem_its_cure(capsys, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-nic")
    monkeypatch.setenv("WORLD_SIZE", "2000000000")
    assert main(["doctor"]) == 1
    assert re.search("no-such-nic'; unset it.*ulimit -n", capsys.readouterr().out, re.S)
