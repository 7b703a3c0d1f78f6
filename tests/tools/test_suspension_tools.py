"""The examples of suspending and recovering, and what the commands show of a resume."""

import json
import re

import harness
import lives
import programs
import pytest
from checks import meet, raised

import rankgroups as rg
from rankgroups._tools import cli


def example(name, *arguments):
    path = harness.ROOT / "examples" / name
    result = programs.run(path, *map(str, arguments), timeout=120, GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.any_torch
def test_a_trainer_suspends_while_its_engine_works():
    text = example("suspending.py", harness.free_port(), harness.free_port())
    assert re.findall(r"step (\d): [1-9]\d* threads freed, reward \d", text) == ["0", "1", "2"]


def test_a_trainer_that_loses_ranks_reaches_the_same_loss(tmp_path):
    script = harness.ROOT / "scripts/strike_ranks.py"
    result = programs.run(script, "--faults", "4", "--seed", "1", timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "the same losses" in result.stdout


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
    assert "1 resume of the default group succeeded" in capsys.readouterr().out


def test_report_shows_the_start_failures_and_new_processes_and_counts_the_rest(
    job, tmp_path, capsys
):
    def main(rank, life):
        rg.init_dist([])
        for step in range(20 * (life == 0)):
            rg.suspend()
            if step == 2:
                if rank == 0:
                    raised(rg.resume, startup_timeout=1)
                meet("failed")
            rg.resume()
        if life == 0:
            meet("stepped")
            lives.die() if rank else rg.abort()
        rg.resume()

    job.run(2, lives.of(main), RANKGROUPS_REPORT_DIR=str(tmp_path))
    cli.main(["report", str(tmp_path)])
    text = capsys.readouterr().out
    for part in (
        "init_dist: ok",
        "resume: StartupTimeout",
        "replaced",
        "21 resumes of the default",
    ):
        assert part in text
