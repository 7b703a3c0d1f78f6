"""What an operator sees under a cluster's launchers. tests/slurm repeats some on a real SLURM."""

import json
import logging
import os
import re
import shlex
import socket
import subprocess
import sys
import time

import harness
import programs
import pytest
import torch.distributed as dist
import yaml
from checks import all_are, check_groups, logged, raised
from test_operators import command

import rankgroups as rg
from rankgroups._tools import cli

LINE = {"format": "rankgroups-report", "version": 1, "world": None, "call": "world", "size": 4}
LINE |= {"subject": "init_dist", "members": "all", "host": "a", "neighbours": [], "timeout": 600}
LINE |= {"rank": 0, "pid": 9, "arrived": 1e9}


def under_srun(function, nodes=3):
    """Two ranks a node. SLURM's names for the nodes are not their own."""

    def main(rank):
        node, socket.gethostname = rank // 2, lambda: f"host{rank // 2}.example"
        own = {"JOB_ID": 2, "STEP_ID": 0, "PROCID": os.environ.pop("RANK"), "NODEID": node}
        own |= {"STEP_NUM_TASKS": os.environ.pop("WORLD_SIZE"), "STEP_NUM_NODES": nodes}
        own |= {"STEP_NODELIST": f"n[08-{7 + nodes:02}]", "GTIDS": f"{2 * node},{2 * node + 1}"}
        os.environ.update({f"SLURM_{name}": str(value) for name, value in own.items()})
        return function(rank)

    return main


def status_once(address, key, expected):
    limit = time.monotonic() + harness.DEADLINE
    while (seen := command("status", *address, "--json"))[key] != expected:
        assert time.monotonic() < limit, seen
        time.sleep(0.2)
    return command("status", *address)


def await_text(path, text):
    limit = time.monotonic() + harness.DEADLINE
    while not (path.exists() and text in path.read_text()):
        assert time.monotonic() < limit, f"{path} never held {text!r}"
        time.sleep(0.1)
    return path.read_text()


@pytest.mark.parametrize(
    ("present", "text", "hosts"),
    [
        ([0, 1, 4, 5], "All of host n09 is missing: ranks 2-3.", {"n09": [2, 3]}),
        ([0], "No rank has come from n09, n10.", {"host0.example": [1], "n09": [], "n10": []}),
    ],
)
def test_a_node_from_which_nobody_came_is_named(job, tmp_path, present, text, hosts):
    def main(rank):
        lines = logged()
        rg.install()
        harness.gather_ranks(len(present))
        return raised(dist.init_process_group, "gloo"), lines

    env = {"RANKGROUPS_STARTUP_TIMEOUT": "5", "RANKGROUPS_REPORT_DIR": str(tmp_path)}
    errors, logs = zip(*job.run(6, under_srun(main), present, **env), strict=True)
    all_are(errors, rg.StartupTimeout, text)
    assert errors[0].missing_hosts == hosts
    assert "n09" in logs[0][0]
    phases = command("report", tmp_path, "--json")["attempts"][0]["ranks"][0]["phases"]
    assert "commit" not in phases
    for seen in (tmp_path, f"127.0.0.1:{job.store.port}"):
        found = command("status", seen, "--json")["missing_hosts"]
        assert {host: ranks for host, ranks in found.items() if host} == hosts


def test_two_steps_of_one_job_refuse_each_other(job):
    def main(rank):
        os.environ["SLURM_STEP_ID"] = str(rank)
        return raised(rg.init_dist, [])

    all_are(job.run(2, under_srun(main, 1)), rg.PlanMismatch, 'SLURM_STEP_ID="1"')


def test_a_routed_batch_script_without_srun_gets_torchs_error(job):
    def main(rank):
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        os.environ.update(SLURM_JOB_NODELIST="n[0-1]", SLURM_PROCID="0", SLURM_NTASKS="4")
        errors = []
        for _ in range(2):
            with pytest.raises(ValueError, match="RANK expected") as error:
                dist.init_process_group("gloo")
            errors.append((error.type, str(error.value)))
            rg.install()
        assert errors[0] == errors[1]

    job.run(1, main)


def test_the_manuals_indexed_job_starts_and_names_a_missing_pod(job):
    _, manifest = yaml.safe_load_all((harness.ROOT / "examples/indexed-job.yaml").read_text())
    (container,) = manifest["spec"]["template"]["spec"]["containers"]
    given = {each["name"]: each.get("value", "a uid") for each in container["env"]}
    assert int(given["WORLD_SIZE"]) == manifest["spec"]["completions"]

    def main(rank):
        socket.gethostname = lambda: f"{manifest['metadata']['name']}-{rank}"
        os.environ.update({k: v for k, v in given.items() if not k.startswith("MASTER")})
        os.environ["JOB_COMPLETION_INDEX"] = os.environ.pop("RANK")
        del os.environ["LOCAL_RANK"]
        harness.gather_ranks()
        if rank != 2:
            assert "has come from train-2." in str(raised(rg.init_dist, [], startup_timeout=3))
            harness.side_store().set(f"failed {rank}", "")
        harness.side_store().wait([f"failed {peer}" for peer in (0, 1, 3)])
        check_groups(rg.init_dist(rg.Mesh(sp=2, tp=2)))

    job.run(4, main)


@pytest.mark.parametrize("kind", ["tcp", "file", "between jobs", "given"])
def test_the_first_logged_line_gives_a_command_that_finds_the_rank(job, tmp_path, kind):
    log, path = tmp_path / "log", tmp_path / "a store"

    def main(rank):
        logging.getLogger("rankgroups").addHandler(logging.FileHandler(log))
        if kind == "between jobs":
            rg.connect_group("it's", rank=rank, world_size=2, backend="gloo")
        elif kind == "given":
            dist.init_process_group("gloo", store=harness.side_store(), rank=rank, world_size=2)
            if rank == 1:
                harness.side_store().wait(["go"])
            rg.new_group()
        else:
            rg.init_dist([], f"file://{path}" if kind == "file" else "env://")
        harness.side_store().wait(["end"])

    ranks = [job.start(main, rank, 2) for rank in range(1 + (kind == "given"))]
    first = await_text(log, "\n").splitlines()[0]
    address = shlex.split(re.search("for rank 1.*: rankgroups status (.*)", first)[1])
    status_once(address, "missing_ranks", [1])
    job.store.set("go", "")
    ranks += [job.start(main, rank, 2) for rank in range(len(ranks), 2)]
    if kind != "given":
        text = status_once(address, "is_over", True)
        assert "Start-up is over" in text
        assert "flight recorder" in text
    if kind == "file":
        before = path.read_bytes()
        command("status", path)
        assert path.read_bytes() == before
    job.store.set("end", "")
    harness.results(ranks)


def test_status_refuses_files_that_are_no_store(tmp_path):
    (tmp_path / "notes").write_text("no store")
    assert "is no FileStore" in command("status", tmp_path / "notes", status=2)
    assert "no such file" in command("status", f"file://{tmp_path}/absent", status=1)
    assert "holds no reports" in command("status", tmp_path, status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]


STUCK = """
import os, signal, sys, pathlib, rankgroups, torch.distributed as dist
if os.environ["RANK"] == "1":
    signal.pause()
pathlib.Path(sys.argv[1]).write_text("came")
rankgroups.install()
dist.init_process_group("gloo")
"""


def test_status_takes_hosts_from_torchruns_rendezvous(tmp_path):
    (script := tmp_path / "job.py").write_text(STUCK)
    address = f"127.0.0.1:{harness.free_port()}"
    place = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint={address}"]
    agents = [
        programs.start(
            *("-m", "torch.distributed.run", *place, f"--local-addr=127.0.0.{number}"),
            f"--rdzv-conf=is_host={number == 1}",
            *(*programs.FORKING, script, tmp_path / "came"),
            GLOO_SOCKET_IFNAME="lo",
        )
        for number in (1, 2)
    ]
    try:
        await_text(tmp_path / "came", "came")
        status_once([address], "missing_hosts", {"127.0.0.2": [1]})
    finally:
        for agent in agents:
            agent.terminate()
        list(map(programs.finish, agents))


@pytest.mark.parametrize("is_outer", [True, False])
def test_a_rank_from_outside_mpirun_is_refused(is_outer):
    """The pod's RANK may lie outside mpirun, or a launcher within it may have set that."""
    pod, mpirun = "RANK=0 WORLD_SIZE=1", "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2"
    outer, inner = (pod, mpirun) if is_outer else (mpirun, pod)
    program = (
        "import rankgroups as rg, torch.distributed as d; rg.init_dist([], store=d.HashStore())"
    )
    launcher = f'{inner} "$0" -c "$1"; exit $?'
    command = ["env", *outer.split(), "sh", "-c", launcher, sys.executable, program]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert (result.returncode != 0) == is_outer, result.stderr
    assert ("but OMPI_COMM_WORLD_RANK is 1; unset RANK" in result.stderr) == is_outer


@pytest.mark.parametrize("nodes", [1, 2])
def test_status_follows_torchruns_rendezvous(tmp_path, nodes):
    (script := tmp_path / "job.py").write_text(STUCK)
    address = f"127.0.0.1:{(port := harness.free_port())}"
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint={address}", "--rdzv-id=a.9"]
    place = [f"--nnodes={nodes}", "--nproc-per-node=2", "--local-addr=127.0.0.1", *rendezvous]
    worker = [*programs.FORKING, script, tmp_path / "came"]
    agent = programs.start("-m", "torch.distributed.run", *place, *worker, GLOO_SOCKET_IFNAME="lo")
    try:
        harness.await_a_store_at(port)
        given = [address] + ["--rdzv-id=a.9"] * (not hasattr(dist.Store, "list_keys"))
        if nodes == 1:
            await_text(tmp_path / "came", "came")
            status_once(given, "missing_ranks", [1])
        else:
            while cli.main(["status", *given]) != 0:
                time.sleep(0.2)
            assert "waits for more hosts" in status_once(given, "waiting_agents", ["127.0.0.1"])
        assert "no torchrun has --rdzv-id 'b'" in command(
            "status", address, "--rdzv-id=b", status=2
        )
    finally:
        agent.terminate()
        programs.finish(agent)


def test_a_checkpoints_helpers_are_not_taken_for_a_restart(job, tmp_path):
    folder, script = tmp_path / "reports", tmp_path / "job.py"
    script.write_text(
        "import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp, sys\n"
        "from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType as Kind\n"
        "if __name__ == '__main__':\n"
        "    dist.init_process_group('gloo')\n"
        "    state = {'w': torch.ones(2)}\n"
        "    kind = {'async_checkpointer_type': Kind.PROCESS}\n"
        "    dcp.async_save(state, checkpoint_id=sys.argv[1], **kind).result()\n"
        "    dist.destroy_process_group()\n"
    )
    env = {**job.env, "WORLD_SIZE": "2", "RANKGROUPS_REPORT_DIR": str(folder)}
    ranks = [
        programs.start(script, tmp_path / "saved", RANK=rank, RANKGROUPS_INSTALL="1", **env)
        for rank in "01"
    ]
    for result in [programs.finish(process, 200) for process in ranks]:
        assert result.returncode == 0, result.stderr
    attempts = command("report", folder, "--json")["attempts"]
    assert [attempt["is_of_helpers"] for attempt in attempts] == [False, True]
    text = command("report", folder)
    assert (text.count("init_process_group: ok"), "made 1 world of their own" in text) == (1, True)
    (call,) = command("status", folder, "--json")["calls"]
    assert call["started"] == attempts[0]["began"]


def test_a_rank_that_starts_its_peers_has_no_helpers(tmp_path):
    ok = LINE | {"size": 2, "seconds": 3, "outcome": "ok"}
    lines = [ok, ok | {"rank": 1, "pid": 10, "ancestors": [9], "arrived": 1e9 + 2}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (attempt,) = command("report", tmp_path, "--json")["attempts"]
    assert (len(attempt["ranks"]), attempt["is_of_helpers"]) == (2, False)


@pytest.mark.parametrize(
    "change",
    [
        {"arrived": 1e300},
        {"arrived": 10**400},
        {"seconds": -1e18},
        {"timeout": float("nan")},
        {"phases": {"connect": 1e308}},
        {"size": 0},
        {"size": 1 << 24},
    ],
    ids=str,
)
def test_an_absurd_line_is_a_clear_error(tmp_path, change):
    (tmp_path / "a.jsonl").write_text(json.dumps(LINE | change))
    outputs = ["--plot", tmp_path / "a.svg", "--trace", tmp_path / "a.json"]
    for text in (
        command("report", tmp_path, *outputs, status=2),
        command("status", tmp_path, status=2),
    ):
        assert re.search("line 1 of .*a.jsonl.*impossible value|a call of 16,777,216", text)
    assert [path.name for path in tmp_path.iterdir()] == ["a.jsonl"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_report_that_was_saved_again_reads_the_same(tmp_path, encoding):
    lines, path = [LINE, LINE | {"seconds": 2, "outcome": "ok"}], tmp_path / "host" / "a.jsonl"
    path.parent.mkdir()
    path.write_text("\n".join(map(json.dumps, lines)))
    clean = command("report", path.parent)
    assert "the files of only 1 of 4 ranks" in clean
    path.write_text("\r\n".join([*map(json.dumps, lines), "", ""]), encoding)
    assert command("report", path.parent) == clean
    assert "/host' does" in command("report", tmp_path, status=2)


def test_status_can_watch_for_a_job_that_has_yet_to_start(tmp_path, monkeypatch):
    def pass_time(_seconds):
        if (folder := tmp_path / "later").exists():
            raise KeyboardInterrupt
        folder.mkdir()
        (folder / "a.jsonl").write_text(json.dumps(LINE))

    monkeypatch.setattr(time, "sleep", pass_time)
    text = command("status", tmp_path / "later", "--watch", status=130)
    assert re.search("waiting, because.*init_dist: gathering.*still running", text, re.S)


def test_only_the_culprits_are_red_in_a_timeline(tmp_path):
    came = [rank for rank in range(600) if not 301 <= rank <= 308]
    lines = [LINE | {"size": 600, "rank": rank, "pid": rank, "host": "near"} for rank in came]
    lines[0] |= {"seconds": 60, "outcome": "StartupTimeout", "error": "late"}
    lines[0] |= {"missing_hosts": {"far": list(range(301, 309))}}
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, lines)))
    command("report", tmp_path, "--plot", plot := tmp_path / "a.svg")
    red = re.findall(r'<!-- ([^>]*) -->\s*<g style="fill: #d7191c"', plot.read_text())
    assert sorted(red) == ["missing: ranks 301-308 on far", "ranks 301-308 on far"]
    assert plot.read_text().count("fill: #d7191c; stroke") == 2


@pytest.mark.parametrize("interface", [{}, {"GLOO_SOCKET_IFNAME": "lo"}], ids=["name", "variable"])
def test_gloo_on_loopback_is_named_as_the_cause(hosts, interface):
    script = (
        "import sys, pathlib, rankgroups as rg\n"
        "rank, folder = int(sys.argv[1]), pathlib.Path(sys.argv[2])\n"
        "try:\n"
        "    rg.init_dist([], f'file://{folder}/store', rank=rank, world_size=2, timeout=20)\n"
        "except rg.Error as error:\n"
        "    (folder / f'outcome-{rank}').write_text(str(error))\n"
    )
    ranks = [hosts.spawn(rank, "-c", script, rank, hosts.folder, **interface) for rank in (0, 1)]
    for outcome in hosts.outcomes(ranks, 2):
        assert "ranks 0-1 on node-a, node-b: gloo listens on loopback" in outcome
        assert "Set GLOO_SOCKET_IFNAME" in outcome
