"""`rankgroups selftest`: that it passes on what is sound, and fails on what is planted."""

import contextlib
import fcntl
import json
import multiprocessing
import os
import pty
import signal
import socket
import struct
import sys
import termios
import time
from pathlib import Path

import gpu
import harness
import programs
import pytest
import torch
import torch.distributed as dist

import rankgroups as rg
from rankgroups._tools.cli import main
from rankgroups._tools.progress import progress
from rankgroups._tools.selftest import entry_points

BASICS = ["roll call", "versions", "installation", "reachability", "stock torch"]
NCCL_ONLY = [
    "init_dist, lazy",
    "init_dist, partly lazy",
    "routed torch calls, shared",
    "routed DeviceMesh, no device set",
    "sharing",
]
BRIEF = ("--rounds=1", "--collectives=all_reduce")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "selftest.json"


def read(output):
    """The file, and its checks by name."""
    results = json.loads(output.read_text())
    return results, {check["name"]: check for check in results["checks"]}


def having(checks, status):
    return [name for name, check in checks.items() if check["status"] == status]


def launched(job, output, size, *arguments, plant=lambda rank: None, ranks=None, **env):
    """Each rank's exit status and text, as a launcher's process."""

    def rank_main(rank):
        # A daemon may not have children.
        multiprocessing.current_process().daemon = False
        plant(rank)
        with (
            output.with_name(f"text-{rank}").open("w+") as text,
            contextlib.redirect_stdout(text),
            contextlib.redirect_stderr(text),
        ):
            status = main(["selftest", "--device=cpu", f"--output={output}", *arguments])
            text.seek(0)
            return status, text.read()

    return job.run(size, rank_main, ranks, **env)


def only(*names):
    for name in entry_points.ENTRY_POINTS.keys() - names:
        del entry_points.ENTRY_POINTS[name]


def test_local_ranks_pass_through_every_entry_point(output):
    arguments = ("selftest", "--device=cpu", "--rounds=2", "--output", output)
    result = programs.run("-m", "rankgroups", *arguments, RANKGROUPS_INSTALL="1", timeout=200)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    assert "No check failed" in result.stdout
    results, checks = read(output)
    assert (results["format"], results["version"]) == ("rankgroups-selftest", 1)
    assert (results["ok"], results["mesh"]) == (True, {"dp": 2, "tp": 2})
    assert not [note for note in results["notes"] if "has no split_group" not in note]
    assert list(checks) == [*BASICS, *entry_points.ENTRY_POINTS, "sharing", "start-up"]
    assert having(checks, "skipped") == ["reachability", *NCCL_ONLY]
    # 13 facts of each of these groups: the world, and on 4, 4 and 3 ranks a group and its twin.
    assert checks["init_dist"]["detail"].startswith(f"{13 * (4 + 2 * 11)} results")
    assert {"init_device_mesh", "torch, DeviceMesh"} <= set(results["startup"])
    assert {len(rounds) for rounds in results["startup"].values()} == {2}


@pytest.mark.any_torch
def test_it_runs_under_torchrun(output):
    arguments = ("selftest", "--device=cpu", "--json", "--output", output, *BRIEF)
    result = programs.torchrun(2, "-m", "rankgroups", *arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    results, checks = read(output)
    assert json.loads(result.stdout) == results
    assert list(checks) == [*BASICS, *entry_points.ENTRY_POINTS, "sharing", "start-up"]
    assert (having(checks, "failed"), having(checks, "skipped")) == ([], NCCL_ONLY)


def test_it_runs_on_nccl_with_several_ranks_to_a_gpu(output, tmp_path, stand_in):
    env = {**gpu.environment(tmp_path, stand_in), "CUDA_VISIBLE_DEVICES": "0"}
    arguments = ("selftest", "--output", output, *BRIEF)
    result = programs.run("-m", "rankgroups", *arguments, timeout=280, **env)
    assert result.returncode == 0, result.stdout + result.stderr
    results, checks = read(output)
    assert having(checks, "skipped") == ["reachability"]
    assert [own["device"] for own in results["ranks"]] == ["cuda:0"] * 4
    assert checks["sharing"]["detail"].startswith("with 3 in place of 7 communicators")
    assert results["sharing"]["shared"]["bytes"] == []
    assert [note[:17] for note in results["notes"]] == ["ranks share a GPU"]
    assert {"init_device_mesh", "torch, DeviceMesh", "torch, lazy world"} <= set(results["startup"])


@pytest.mark.skipif(gpu.REAL, reason="it needs the stand-in's eight GPUs")
def test_each_rank_takes_a_gpu_of_another_number_and_a_wrong_one_fails(gpu_job, output):
    def run():
        from rankgroups._calls.engines import nccl

        only("init_dist", "routed DeviceMesh, no device set")
        arguments = ["selftest", "--ranks=4", f"--output={output}", *BRIEF]
        sound = main(arguments), read(output)
        # This keeps the mesh from choosing a GPU.
        maker = nccl.maker
        nccl.maker = lambda *arguments: torch.cuda.init() or maker(*arguments)
        return sound, (main(arguments), read(output))

    (status, (results, _)), (faulty_status, (_, checks)) = gpu_job.launch(run)
    assert (status, faulty_status) == (0, 1)
    (separate,), (shared,) = (results["sharing"][name]["bytes"] for name in ("separate", "shared"))
    # The stand-in's communicators take 32 MiB each.
    assert separate - shared == 4 * 32 * 2**20
    assert [own["device"] for own in results["ranks"]] == ["cuda:1", "cuda:2", "cuda:3", "cuda:0"]
    assert having(checks, "failed") == ["routed DeviceMesh, no device set"]
    assert "the current device is 0, and 1 on stock torch" in str(checks)


@pytest.mark.skipif(gpu.REAL, reason="it counts the stand-in's calls")
def test_torchs_contenders_split_or_leave_the_world_unconnected(gpu_job):
    def rank_main(rank):
        from rankgroups._tools.selftest import timing, trials
        from rankgroups._tools.sums import check_sum

        torch.cuda.set_device(gpu.device())
        store, counts = next(dist.rendezvous("env://"))[0], {}
        contenders = timing.contenders_for("cuda")
        # Older versions of torch crash on splitting any world but a process's first.
        for name, contender in {"torch, DeviceMesh": None, **contenders}.items():
            inits, splits = len(gpu.sizes()), len(gpu.calls("split"))
            trial = trials.Trial(rank, 4, gpu.device(), dist.PrefixStore(name, store), None)
            for group in contender(trial):
                check_sum(group, dist.get_process_group_ranks(group), gpu.device())
            counts[name] = gpu.sizes()[inits:], len(gpu.calls("split")) - splits
            dist.destroy_process_group()
        return counts

    for counts in gpu_job.run(4, rank_main):
        assert counts["init_device_mesh"] == counts["init_dist"] == ([4, 2, 2], 0)
        assert counts["torch, DeviceMesh"] == ([4], 2)
        assert counts["init_dist, lazy world"] == counts["torch, lazy world"] == ([2, 2], 0)


@pytest.mark.any_torch
def test_a_door_that_joins_the_wrong_peers_fails_alone(job, output):
    def plant(rank):
        from rankgroups._api import subgroup

        only("new_group", "init_device_mesh")
        subgroup.new_group = lambda ranks: dist.group.WORLD

    ((status, text),) = launched(job, output, 1, "--ranks=4", *BRIEF, plant=plant)
    assert status == 1
    results, checks = read(output)
    assert (results["ok"], having(checks, "failed")) == (False, ["new_group"])
    assert having(checks, "skipped") == ["reachability", "sharing", "start-up"]
    assert "wrong peers" in text
    assert "check_sum" in checks["new_group"]["traceback"]


@pytest.mark.any_torch
def test_a_result_that_differs_from_stock_torchs_is_shown(job, output):
    def plant(rank):
        only("init_dist")
        real = dist.broadcast

        def broadcast(tensor, group, **arguments):
            real(tensor, group=group, **arguments)
            tensor += rank == 1 and group.group_name == rg.group_name((0, 1), 0)

        dist.broadcast = broadcast

    (status, text), other = launched(job, output, 2, "--collectives=broadcast", plant=plant)
    (line,) = read(output)[1]["init_dist"]["detail"].splitlines()
    assert line.startswith(f"rank 1 on {socket.gethostname()}: broadcast of ")
    assert line.endswith("is [4001, 4002], and [4000, 4001] on stock torch")
    assert (status, line in text, other) == (1, True, (0, ""))


@pytest.mark.any_torch
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (lambda: time.sleep(600), ["within 8 s", 'ranks 0-1 on {}: in broadcast of "world"']),
        (lambda: 1 / 0, ["rank 1 on {} raised ZeroDivisionError"]),
        (lambda: os._exit(7), ["rank 1 on {} died with status 7"]),
    ],
    ids=["hangs", "raises", "dies"],
)
def test_a_rank_that_fails_in_a_collective_is_reported(job, output, fault, expected):
    def plant(rank):
        if rank == 1:
            dist.broadcast = lambda *_, **__: fault()
        harness.gather_ranks()

    arguments = ("--collectives=broadcast", "--timeout=8")
    (status, text), _ = launched(job, output, 2, *arguments, plant=plant)
    checks = read(output)[1]
    assert (status, having(checks, "failed")) == (1, ["stock torch"])
    assert having(checks, "skipped") == [*entry_points.ENTRY_POINTS, "sharing", "start-up"]
    for part in expected:
        assert part.format(socket.gethostname()) in text


@pytest.mark.any_torch
def test_skew_is_named_by_host_and_a_host_name_stays_text(job, output):
    def plant(rank):
        if rank == 2:
            torch.__version__, socket.gethostname = "1.0", lambda: "odd\x1b[2J\nhost"

    # The second run finds the first one's keys in the store.
    for planted, failed in ((plant, "versions"), (lambda rank: None, "installation")):
        (status, text), *_ = launched(job, output, 3, plant=planted, GLOO_SOCKET_IFNAME="no-nic")
        results, checks = read(output)
        assert (status, having(checks, "failed")) == (1, [failed])
        if planted is plant:
            assert r"torch differs: 1.0 for rank 2 on odd\x1b[2J\nhost; " in text
            assert "\x1b" not in text
            assert results["ranks"][2]["host"] == "odd\x1b[2J\nhost"
    assert "GLOO_SOCKET_IFNAME names 'no-nic'" in text


@pytest.mark.any_torch
def test_a_host_that_cannot_be_reached_is_named_under_another_launcher(job, output):
    def plant(rank):
        from rankgroups._tools.selftest import reach

        os.environ.update(SLURM_PROCID=os.environ.pop("RANK"), SLURM_NTASKS="2")
        del os.environ["WORLD_SIZE"], os.environ["MASTER_ADDR"]
        socket.gethostname = lambda: f"node-{rank}"
        if rank == 1:
            # A port on which nothing listens.
            reach._listen = lambda address: (s := socket.socket(), s.bind((address, 0)))[0]

    address = f"--init-method=tcp://127.0.0.1:{harness.free_port()}"
    (status, text), _ = launched(job, output, 2, address, plant=plant)
    assert (status, having(read(output)[1], "failed")) == (1, ["reachability"])
    assert "node-0 (127.0.0.1, rank 0) cannot reach node-1 (127.0.0.1, rank 1)" in text


def test_two_hosts_whose_names_lead_to_loopback_pass(hosts, output):
    place = {"WORLD_SIZE": "2", "MASTER_ADDR": "node-a", "MASTER_PORT": "29500"}
    program = (
        "import sys; from rankgroups._tools.cli import main;"
        "from rankgroups._tools.selftest.entry_points import ENTRY_POINTS;"
        "[ENTRY_POINTS.pop(name) for name in list(ENTRY_POINTS)[1:]]; sys.exit(main())"
    )
    arguments = ("-c", program, "selftest", "--device=cpu", "--output", output, *BRIEF)
    processes = [hosts.spawn(host, *arguments, RANK=str(host), **place) for host in range(2)]
    first, second = map(programs.finish, processes)
    assert (first.returncode, second.returncode) == (0, 0), first.stdout + first.stderr
    assert "each of 2 hosts connects to every other" in first.stdout
    assert "GLOO_SOCKET_IFNAME=wire for ranks 0-1 on node-a, node-b" in first.stdout


@pytest.mark.any_torch
@pytest.mark.parametrize("absent", [0, 1])
def test_an_absent_rank_is_named_once(job, output, absent):
    present = [rank for rank in range(3) if rank != absent]
    (status, text), other = launched(
        job, output, 3, "--timeout=3", plant=lambda _: harness.gather_ranks(2), ranks=present
    )
    assert (status, other) == (1, (0, ""))
    assert f"rank {absent} did not answer within 3 s" in text
    assert output.exists() == (absent != 0)
    assert absent == 0 or read(output)[0]["missing_ranks"] == [1]


@pytest.mark.any_torch
def test_a_rank_that_leaves_after_the_roll_call_is_named_with_its_host(job, output):
    def plant(rank):
        from rankgroups._tools.selftest import hosts as checks

        if rank == 1:
            checks.compare_versions = lambda *_: signal.raise_signal(signal.SIGINT)
        harness.gather_ranks()

    (status, text), other = launched(job, output, 2, "--timeout=3", plant=plant)
    assert (status, other) == (1, (130, ""))
    assert f"rank 1 on {socket.gethostname()} did not answer" in text


@pytest.mark.parametrize(
    ("arguments", "env", "text"),
    [
        (["--ranks=1"], {}, "pass 2 or more"),
        (["--ranks=99999999"], {}, "do not fit"),
        (["--collectives=all_reduce,sum"], {}, "collective='sum' is unknown; use one of"),
        (["--output=no/folder.json"], {}, "cannot write 'no/folder.json'"),
        (["--output=."], {}, "cannot write '.'"),
        (["--device=xpu"], {}, "--device is xpu, but torch"),
        ([], {"SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, "pass --init-method"),
        (
            ["--init-method=file:///tmp/x"],
            {"RANK": "0", "WORLD_SIZE": "2"},
            "cannot meet at /tmp/x",
        ),
    ],
)
def test_bad_input_exits_with_2_and_leaves_nothing(
    arguments, env, text, capsys, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert main(["selftest", *arguments]) == 2
    assert text in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.any_torch
def test_a_killed_run_leaves_its_findings_and_no_rank(job, output, tmp_path):
    def rank_main(_):
        def hang(*_, **__):
            (tmp_path / f"pid-{os.getpid()}").touch()
            time.sleep(600)

        multiprocessing.current_process().daemon, dist.broadcast = False, hang
        main(["selftest", "--device=cpu", "--ranks=2", f"--output={output}"])

    def eventually(condition):
        deadline = time.monotonic() + harness.DEADLINE
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def is_gone(mark):
        with contextlib.suppress(OSError):
            return ") Z " in Path("/proc", mark.name[4:], "stat").read_text()
        return True

    parent = job.start(rank_main, 0, 1).process
    eventually(lambda: len(list(tmp_path.glob("pid-*"))) == 2)
    parent.kill()
    eventually(lambda: all(map(is_gone, tmp_path.glob("pid-*"))))
    results, checks = read(output)
    assert (results["ok"], results["finished"], list(checks)) == (False, False, BASICS[:-1])


@pytest.mark.parametrize("size", [2, 3, 4, 6, 7, 16, 22, 1024])
def test_every_world_size_gets_groups_that_cover_it(size):
    tuples = entry_points.tuples_for(size)
    for axis, width in entry_points.axes_for(size).items():
        assert sorted(rank for ranks in tuples[axis] for rank in ranks) == list(range(size))
        assert {len(ranks) for ranks in tuples[axis]} == {width} != {1}


def test_progress_is_drawn_on_a_terminal_only(capsys, monkeypatch):
    def work():
        with progress("work", 2) as begin:
            begin("first")
            begin("se\x1bcond")

    work()
    assert capsys.readouterr() == ("", "")
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with open(terminal, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        work()
    drawn = b""
    with open(screen, "rb", buffering=0) as reader, contextlib.suppress(OSError):
        while part := reader.read(4096):
            drawn += part
    assert [text in drawn.decode() for text in ("0/2", "first", "1/2", r"se\x1bcond")] == [True] * 4
