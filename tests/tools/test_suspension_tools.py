"""The examples of suspending and recovering, and what the commands show of a resume."""

import json
import re

import harness
import programs

import rankgroups as rg
from rankgroups._tools import cli


def example(name, *arguments):
    path = harness.ROOT / "examples" / name
    result = programs.run(path, *map(str, arguments), timeout=120, GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_trainer_suspends_while_its_engine_works():
    text = example("suspending.py", harness.free_port(), harness.free_port())
    assert re.findall(r"step (\d): [1-9]\d* threads freed, reward \d", text) == ["0", "1", "2"]


def test_a_job_that_loses_a_rank_reaches_the_same_loss():
    plain, *disturbed = (
        example("recovering.py", harness.free_port(), *victim) for victim in ((), (0,), (2,))
    )
    (loss,) = re.findall(r"loss \S+", plain)
    assert [re.findall(r"loss \S+", text) for text in disturbed] == [[loss]] * 2
    assert [re.findall(r"rank (\d) is new", text) for text in disturbed] == [["0"], ["2"]]


def test_status_and_report_show_a_resume(job, tmp_path, capsys):
    def main(rank):
        rg.init_dist([])
        rg.suspend()
        if rank == 1:
            harness.side_store().wait(["seen"])
        rg.resume()

    ranks = [job.start(main, rank, 2, RANKGROUPS_REPORT_DIR=str(tmp_path)) for rank in range(2)]
    while True:
        cli.main(["status", f"tcp://127.0.0.1:{job.store.port}", "--json"])
        seen = json.loads(capsys.readouterr().out or "{}")
        if any(call["subject"] == "resume" for call in seen.get("calls", ())):
            break
    assert seen["missing_ranks"] == [1]
    job.store.set("seen", "")
    harness.results(ranks)
    assert cli.main(["report", str(tmp_path)]) == 0
    assert "resume: ok" in capsys.readouterr().out
