"""What an operator sees of a stuck or failed start: hosts in errors, `status` and `report`."""

import contextlib
import io
import json
import os
import socket
import time

import harness
import programs
import pytest
import torch.distributed as dist
from checks import all_are, logged, raised

import rankgroups as rg
from rankgroups._tools import cli

ODD = "a$\\frac{$\x1b[31m<b>/.."


def on_host(function, name="node{}"):
    """Stands in for hosts of two ranks each, as torchrun describes them."""

    def main(rank):
        socket.gethostname = lambda: name.replace("{}", str(rank // 2))
        os.environ.update(LOCAL_RANK=str(rank % 2), LOCAL_WORLD_SIZE="2")
        return function(rank)

    return main


def command(*arguments, status=0):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        assert cli.main(list(map(str, arguments))) == status, out.getvalue()
    return json.loads(out.getvalue()) if "--json" in arguments else out.getvalue()


def status_once(job, holds):
    address, limit = f"tcp://127.0.0.1:{job.store.port}", time.monotonic() + harness.DEADLINE
    while not holds(seen := command("status", address, "--json")):
        assert time.monotonic() < limit, seen
        time.sleep(0.2)
    return seen, command("status", address)


def test_errors_name_hosts_and_say_when_a_whole_one_is_missing(job):
    def main(rank):
        harness.gather_ranks(3)
        return raised(rg.init_dist, [], startup_timeout=3)

    errors = job.run(6, on_host(main), ranks=[0, 1, 2])
    all_are(errors, rg.StartupTimeout, "Look for rank 3 on host node1.", "A whole host is missing")
    assert "none that came runs ranks 4-5" in str(errors[0])
    assert (errors[1].missing_ranks, errors[1].missing_hosts) == ([3, 4, 5], {"node1": [3]})
    assert [error.brief is None for error in errors] == [True, False, False]


def test_a_later_call_and_a_restart_know_every_host(job):
    def first(rank):
        rg.init_dist([])
        return raised(rg.new_group, range(4), timeout=3) if rank < 2 else None

    def restart(rank):
        harness.gather_ranks(2)
        return raised(rg.init_dist, [], startup_timeout=3)

    for errors in (job.run(4, on_host(first))[:2], job.run(4, on_host(restart), ranks=[0, 1])):
        all_are(errors, rg.StartupTimeout, "All of host node1 is missing: ranks 2-3.")


def test_the_leader_prints_the_diagnosis_and_the_others_a_line(job):
    script = "import harness, rankgroups as rg; rg.load_native(); harness.gather_ranks(2);"
    script += "rg.init_dist([], startup_timeout=3)"
    place = {**job.env, "WORLD_SIZE": "3"}
    started = [programs.start("-c", script, RANK=rank, **place) for rank in "01"]
    leader, follower = (programs.finish(process).stderr for process in started)
    assert "Traceback" in leader
    assert "Check that its process started" in leader
    (line,) = [line for line in follower.splitlines() if "StartupTimeout" in line]
    assert "rank 2: never arrived" in line
    assert "Traceback" not in follower


def test_a_slow_start_says_who_was_last(job):
    def main(rank):
        lines = logged()
        harness.gather_ranks()
        time.sleep(7 * (rank == 2))
        return rg.init_dist([]).report, lines

    results = job.run(3, on_host(main))
    for report, _ in results:
        assert (report.slowest.rank, report.slowest.host) == (2, "node1")
        assert report.slowest == results[0][0].slowest
        assert "last to come: rank 2 on node1" in str(report)
    assert [sum("was the last to reach" in line for line in r[1]) for r in results] == [1, 0, 0]


@pytest.mark.parametrize(("withheld", "routed"), [(3, False), (3, True), (0, False)])
def test_status_finds_a_withheld_rank_and_its_host(job, withheld, routed):
    def main(rank):
        if routed:
            rg.install()
            return dist.init_process_group("gloo")
        return rg.init_dist([]).engine

    assert "shows no call" in command("status", f"127.0.0.1:{job.store.port}")
    ranks = [job.start(on_host(main), rank, 4) for rank in range(4) if rank != withheld]
    seen, text = status_once(job, lambda seen: seen["missing_ranks"] == [withheld])
    assert seen["missing_hosts"] == {f"node{withheld // 2}": [withheld]}
    assert f"awaited:\n    node{withheld // 2}: rank {withheld}\n  arrived, 3 of 4" in text
    harness.results([*ranks, job.start(on_host(main), withheld, 4)])
    keys = job.store.num_keys()
    seen, _ = status_once(job, bool)
    assert ([call["state"] for call in seen["calls"]], seen["missing_ranks"]) == (["done"], [])
    assert job.store.num_keys() == keys


def test_status_follows_later_calls_to_the_rank_that_is_in_none(job):
    def main(rank):
        rg.init_dist([])
        if rank == 3:
            harness.side_store().wait(["release"])
        for ranks in ([2, 3], [0, 1, 2]):
            rg.new_group(ranks, group_desc=ODD)

    ranks = [job.start(on_host(main), rank, 4) for rank in range(4)]
    seen, text = status_once(job, lambda seen: len(seen["calls"]) == 3)
    assert seen["missing_hosts"] == {"node1": [3]}
    assert text.endswith("awaited, and in no call:\n  node1: rank 3\n")
    assert "\x1b" not in text
    job.store.set("release", "")
    harness.results(ranks)
    assert len(status_once(job, bool)[0]["calls"]) == 1


def test_status_refuses_what_is_no_store():
    assert "has ended" in command("status", f"tcp://127.0.0.1:{harness.free_port()}", status=1)
    for address in ("udp://localhost:1", "localhost"):
        assert "pass tcp://host:port" in command("status", address, status=2)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = f"127.0.0.1:{mute.getsockname()[1]}"
        assert "cannot read" in command("status", address, "--timeout=1", status=1)


def test_reports_keep_failed_and_good_attempts(job, tmp_path):
    def main(rank):
        harness.gather_ranks()
        if rank != 3:
            assert "\x1b" not in str(raised(rg.init_dist, [], startup_timeout=3))
            harness.side_store().set(f"failed {rank}", "")
        harness.side_store().wait([f"failed {rank}" for rank in range(3)])
        rg.init_dist([])
        rg.new_group([0, 3], group_desc=ODD)

    folder, plot, trace = tmp_path / "new" / "reports", tmp_path / "a.svg", tmp_path / "a.json"
    job.run(4, on_host(main, "\udcff\n" + ODD + "{}"), RANKGROUPS_REPORT_DIR=str(folder))
    failed, world, later = command("report", folder, "--json")["attempts"]
    host = "\\udcff\\n" + ODD.replace("\x1b", "\\x1b")
    assert (failed["outcome"], failed["missing_hosts"]) == ("StartupTimeout", {host + "1": [3]})
    assert [len(attempt["ranks"]) for attempt in (failed, world, later)] == [3, 4, 2]
    assert {"check-in", "connect"} <= world["ranks"][0]["phases"].keys()

    line = json.loads(next(folder.iterdir()).read_text().splitlines()[0])
    wrong = [{"arrived": "x"}, {"neighbours": None}, {"phases": []}, {"host": 3}, {"size": 1 << 40}]
    lines = [*(json.dumps(line | field) for field in wrong), '{"format": "rankgroups-rep']
    (folder / "cut.jsonl").write_text("\n".join(lines))
    (folder / "folder.jsonl").mkdir()
    text = command("report", folder, "--plot", plot, "--trace", trace)
    assert "\x1b" not in text
    assert "<b>/..1: rank 3" in text
    assert "6 lines could not be read" in text
    assert "&lt;b&gt;" in plot.read_text()
    events = json.loads(trace.read_text())["traceEvents"]
    assert {e["args"]["name"] for e in events if e["name"] == "process_name"} == {
        host + "0",
        host + "1",
    }
    assert [e["tid"] - 1 for e in events if e["name"].startswith("MISSING")] == [3]

    (folder / "new.jsonl").write_text('{"format": "rankgroups-report", "version": 2}')
    assert "version 2" in command("report", folder, status=2)
    assert "holds no reports" in command("report", tmp_path / "none", status=2)


def test_a_job_that_is_killed_while_stuck_leaves_its_evidence(job, tmp_path):
    main = on_host(lambda rank: rg.init_dist([]))
    ranks = [job.start(main, rank, 4, RANKGROUPS_REPORT_DIR=str(tmp_path)) for rank in (0, 1, 2)]
    status_once(job, lambda seen: seen["missing_ranks"] == [3])
    for rank in ranks:
        rank.process.kill()
    (attempt,) = command("report", tmp_path, "--json")["attempts"]
    assert (attempt["outcome"], attempt["missing_hosts"]) == ("unfinished", {"node1": [3]})


def test_a_rank_that_comes_first_after_a_kill_counts_for_the_restart(tmp_path):
    call = {"format": "rankgroups-report", "version": 1, "world": None, "call": "world", "size": 4}
    call |= {
        "subject": "init_dist",
        "members": "all",
        "host": "a",
        "neighbours": [],
        "timeout": 600,
    }
    arrivals = [(1, 10), (2, 11), (3, 12), (0, 60), (1, 61), (2, 62)]
    lines = [json.dumps(call | {"rank": rank, "pid": at, "arrived": at}) for rank, at in arrivals]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    attempts = command("report", tmp_path, "--json")["attempts"]
    assert [attempt["missing_ranks"] for attempt in attempts] == [[0], [3]]


def test_a_folder_that_cannot_be_written_costs_one_warning(job, tmp_path):
    def main(rank):
        lines = logged()
        rg.init_dist([])
        rg.new_group()
        return [line for line in lines if "RANKGROUPS_REPORT_DIR" in line]

    (tmp_path / "file").touch()
    for lines in job.run(2, main, RANKGROUPS_REPORT_DIR=str(tmp_path / "file" / "below")):
        assert len(lines) == 1


def test_a_gloo_jobs_use_is_shown_on_a_terminal_that_cannot_encode_its_labels(job, tmp_path):
    def main(rank):
        rg.init_dist([])
        dist.barrier(rg.new_group(group_desc="日本"))
        rg.new_group(group_desc="idle")
        dist.barrier()

    job.run(2, main, RANKGROUPS_REPORT_DIR=str(tmp_path))
    result = programs.run(
        "-m", "rankgroups", "report", tmp_path, fresh=True, PYTHONIOENCODING="latin-1"
    )
    assert result.returncode == 0, result.stderr
    rows = [line.split() for line in result.stdout.splitlines()]
    assert "no NCCL group" in result.stdout
    assert ["idle", "1", "2", "all", "0"] in rows
    assert [r"\u65e5\u672c", "1", "2", "0", "1"] in rows


def test_a_control_character_in_a_stores_path_is_escaped(job, tmp_path):
    def main(rank):
        return raised(rg.init_dist, [], f"file://{tmp_path}/a\x1b[31mb", startup_timeout=1)

    (error,) = job.run(2, main, ranks=[0])
    assert r"a\x1b[31mb" in str(error)
    assert "\x1b" not in str(error)
