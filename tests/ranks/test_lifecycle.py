"""Restarts, re-initialisation, teardown and exit."""

import os
import time

import harness
import programs
import pytest
import torch.distributed as dist
from checks import baseline, check_groups, footprint
from tripwire import Tripwire

import rankgroups as rg
from rankgroups import _core

LAYOUT = [(0, 1)]


@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize("way", ["FileStore", "file://", "tcp://", "agent"])
def test_init_destroy_init(job, engine, way, late, tmp_path):
    path = str(tmp_path / "store")
    url = {"file://": f"file://{path}", "tcp://": f"tcp://127.0.0.1:{harness.free_port()}"}

    def main(rank):
        store = dist.FileStore(path, 2) if way == "FileStore" else None
        for _ in range(2):
            groups = rg.init_dist(LAYOUT, url.get(way, "env://"), store=store, engine=engine)
            check_groups(groups)
            time.sleep(0.2 * (rank == late))
            groups.destroy()
            time.sleep(0.2 * (rank == late))

    job.run(2, main)


def test_rank_0_serves_again_while_a_handle_on_the_old_world_lives(job):
    def main(rank):
        rg.init_dist([])
        old = dist.group.WORLD
        dist.destroy_process_group()
        check_groups(rg.init_dist(LAYOUT))
        assert old is not dist.group.WORLD

    job.let_rank_0_serve()
    job.run(2, main)


def test_torchrun_restarts_a_job_that_crashed_after_init(engine, tmp_path):
    script = tmp_path / "job.py"
    script.write_text(f"""
import os, time, torch, rankgroups as rg
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
time.sleep(attempt * (rank == 0))
group = rg.init_dist([(0, 1)], engine="{engine}", startup_timeout=30)[0, 1]
total = group.all_reduce(torch.ones(1)).item()
if attempt == 0:
    os._exit(3)
os.write(1, f"rank {{rank}} got {{total}}\\n".encode())
""")
    result = programs.torchrun(2, "--max-restarts=1", *programs.FORKING, script)
    assert result.returncode == 0, result.stderr
    assert "rank 0 got 2.0" in result.stdout
    assert "rank 1 got 2.0" in result.stdout


@pytest.mark.parametrize("connect", ["eager", "on_demand"])
def test_nothing_grows_from_job_to_job(job, engine, connect):
    def main(rank):
        _core.PREFETCH_LIMIT = 2
        store, sizes = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"])), []
        for attempt in range(12):
            with rg.init_dist(LAYOUT, engine=engine, connect=connect) as groups:
                check_groups(groups)
                keys = store.num_keys()
                dist.barrier()
            if attempt in (2, 11):
                sizes.append((keys, footprint()))
        return sizes

    for (keys_before, before), (keys_after, after) in job.run(3, main):
        assert after == before
        # A wait that happens to be slow leaves a key until the next job.
        assert keys_after <= keys_before + 2 <= 16


def test_destroy_gives_everything_back(job, engine):
    def main(rank):
        before = baseline()
        groups = rg.init_dist(rg.Mesh(sp=2, tp=2), engine=engine)
        check_groups(groups)
        groups.destroy()
        groups.destroy()
        assert not dist.is_initialized()
        assert footprint() == before

    job.let_rank_0_serve()
    job.run(4, main)


EXITING = """
import os, sys, time, torch, torch.distributed as dist, rankgroups as rg
from rankgroups import _core
_core.PREFETCH_LIMIT = 2
rank, first, connect = int(os.environ["RANK"]), int(sys.argv[1]), sys.argv[2]
groups = rg.init_dist([(0, 1), (1, 2)], connect=connect)
for group in groups:
    group.all_reduce(torch.ones(1))
dist.all_reduce(torch.ones(1))
time.sleep(0.5 * (rank != first))
if rank == 2:
    groups.destroy()
"""


@pytest.mark.parametrize(
    ("first", "connect"), [(0, "eager"), (1, "eager"), (0, "on_demand"), (2, "on_demand")]
)
def test_exit_is_silent_whichever_rank_leaves_first(first, connect):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(harness.free_port()), "WORLD_SIZE": "3"}
    arguments = ["-c", EXITING, first, connect]
    ranks = [programs.start(*arguments, RANK=str(rank), **env) for rank in range(3)]
    results = [programs.finish(rank) for rank in ranks]
    assert [(result.returncode, result.stderr) for result in results] == [(0, "")] * 3


def test_a_stranded_constructor_does_not_block_the_exit(job):
    program = (
        "import rankgroups as rg;"
        "rg.init_dist(rg.Layout(a=(0, 1), b=(0, 1)), share_device=False, startup_timeout=1.5)"
    )
    with Tripwire(job.store.port) as wire:
        wire.hold_at("connect")
        job.start(
            lambda _: rg.init_dist(rg.Layout(a=(0, 1), b=(0, 1)), share_device=False),
            1,
            2,
            MASTER_PORT=str(wire.port),
        )
        result = programs.run("-c", program, RANK="0", WORLD_SIZE="2", **job.env)
    assert result.returncode == 1, result.stderr
    assert "StartupTimeout" in result.stderr
    assert "fell silent" in result.stderr


def test_a_forked_child_exits_and_leaves_the_groups_working():
    program = """
import os, signal, sys, torch.distributed as dist, rankgroups as rg
groups = rg.init_dist([], store=dist.HashStore(), rank=0, world_size=1)
group = rg.new_group([0])
if not (child := os.fork()):
    signal.alarm(20)
    sys.exit(0)
assert os.waitpid(child, 0)[1] == 0
dist.barrier()
dist.barrier(group)
"""
    result = programs.run("-c", program)
    assert result.returncode == 0, result.stderr
