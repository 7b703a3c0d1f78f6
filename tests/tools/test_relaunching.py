"""The manual's recipe for torchrun, with two hosts' torchruns on loopback."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import harness
import pytest
import stalling


def workers(agent):
    threads = Path(f"/proc/{agent.pid}/task").glob("*/children")
    return [int(pid) for path in threads for pid in path.read_text().split()]


@pytest.mark.any_torch
def test_torchrun_replaces_a_rank_and_then_host_0(tmp_path):
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "HOSTS": "2",
        "PER_HOST": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(harness.free_port()),
        "RANKGROUPS_JOB_ID": "relaunching",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    recipe = harness.ROOT / "examples/relaunching/torchrun.sh"
    command, agents = [recipe, stalling.__file__, tmp_path, "3:2", "0:3"], []

    def start(host):
        agents.append(subprocess.Popen(command, env=env | {"HOST": str(host)}))

    def stalled(name):
        deadline = time.monotonic() + harness.DEADLINE
        while not (tmp_path / name).exists():
            assert time.monotonic() < deadline, f"no rank came to {name}"
            time.sleep(0.05)
        return int((tmp_path / name).read_text())

    try:
        start(0)
        start(1)
        os.kill(stalled("3:2"), signal.SIGKILL)
        # Host 0's ranks have survived that. Now all its processes go at once.
        stalled("0:3")
        for pid in (agents[0].pid, *workers(agents[0])):
            os.kill(pid, signal.SIGKILL)
        start(0)
        assert [agent.wait(harness.DEADLINE) for agent in agents] == [-signal.SIGKILL, 0, 0]
    finally:
        for agent in agents:
            # torchrun ends its workers on this signal.
            agent.terminate()
            agent.wait()
    assert stalling.outcomes(tmp_path)[:2] == ([stalling.undisturbed()] * 4, [3, 3, 2, 2])
