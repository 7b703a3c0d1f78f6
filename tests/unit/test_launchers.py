"""What the launchers' variables say. The values for SLURM, torchrun, MPICH and Open MPI are those
of real launches.
"""

import os
import socket

import pytest

import rankgroups as rg
from rankgroups._layout import launchers

BATCH = {"JOB_ID": 7, "JOB_NODELIST": "n[0-1]", "PROCID": 0, "LOCALID": 0, "NTASKS": 4, "GTIDS": 0}
STEP = BATCH | {"STEP_ID": 0, "STEP_NODELIST": "n[0-1]", "STEP_NUM_NODES": 2, "STEP_NUM_TASKS": 4}
TASK_3 = STEP | {"PROCID": 3, "LOCALID": 1, "NODEID": 1, "GTIDS": "2,3"}
AGENT_1 = STEP | {"PROCID": 1, "NODEID": 1, "GTIDS": 1, "STEP_NUM_TASKS": 2}
WORKER_3 = {"RANK": 3, "WORLD_SIZE": 4, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2, "GROUP_RANK": 1}
WORKER_3 |= {"GROUP_WORLD_SIZE": 2}
MPICH_3 = {"PMI_RANK": 3, "PMI_SIZE": 4, "MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 2}
OPEN_MPI_3 = {f"OMPI_COMM_WORLD_{k}": v for k, v in {"RANK": 3, "SIZE": 4, "LOCAL_RANK": 1}.items()}
CRAY_3 = {"PMI_RANK": 3, "PMI_SIZE": 4, "PMI_LOCAL_RANK": 1, "PMI_LOCAL_SIZE": 2}
PALS_3 = {"PALS_RANKID": 3, "PALS_LOCAL_RANKID": 1, "PALS_LOCAL_SIZE": 2}
MVAPICH_3 = {name.replace("OMPI", "MV2"): value for name, value in OPEN_MPI_3.items()}
FLUX_3 = {"FLUX_TASK_RANK": 3, "FLUX_JOB_SIZE": 4, "FLUX_TASK_LOCAL_ID": 1}
NODES, PODS = (["n0", "n1"], "n1"), [f"train-{index}" for index in range(4)]


@pytest.fixture
def launch(monkeypatch):
    def set_variables(slurm, others=()):
        for name in [n for n in os.environ if n.startswith(("SLURM", "RANK", "WORLD", "MASTER"))]:
            monkeypatch.delenv(name)
        for name, value in [*((f"SLURM_{k}", v) for k, v in slurm.items()), *dict(others).items()]:
            monkeypatch.setenv(name, str(value))

    return set_variables


@pytest.mark.parametrize(
    ("slurm", "others", "host", "local", "neighbours", "hosts"),
    [
        (TASK_3, {}, "", 1, [2, 3], NODES),
        (TASK_3, {"PMI_RANK": 3, "PMI_SIZE": 4}, "", 1, [2, 3], NODES),
        (TASK_3, {"RANK": 3, "WORLD_SIZE": 4}, "", 1, [2, 3], NODES),
        (AGENT_1, WORKER_3, "", 1, [2, 3], NODES),
        (AGENT_1 | {"STEP_NODELIST": "n1", "STEP_NUM_NODES": 1}, WORKER_3, "", 1, [2, 3], None),
        (AGENT_1 | {"GTIDS": 0}, MPICH_3, "", 1, [], NODES),
        (AGENT_1, OPEN_MPI_3, "", 1, [], None),
        ({}, CRAY_3, "", 1, [], None),
        ({}, PALS_3 | {"PMI_RANK": 3, "PMI_SIZE": 4}, "", 1, [], None),
        ({}, PALS_3 | {"RANK": 3, "WORLD_SIZE": 4}, "", 1, [], None),
        ({}, PALS_3 | {"WORLD_SIZE": 4}, "", 1, [], None),
        ({}, WORKER_3 | {"PALS_RANKID": 1, "PALS_LOCAL_RANKID": 0}, "", 1, [2, 3], None),
        (AGENT_1, MVAPICH_3, "", 1, [], None),
        (AGENT_1, FLUX_3, "", 1, [], None),
        (BATCH, OPEN_MPI_3, "", 1, [], None),
        ({}, {"JOB_COMPLETION_INDEX": 3, "WORLD_SIZE": 4}, "train-3", None, [], (PODS, "train-3")),
        ({}, {"JOB_COMPLETION_INDEX": 3, "WORLD_SIZE": 4}, "gpu-17", None, [], None),
        ({}, WORKER_3 | {"JOB_COMPLETION_INDEX": 1}, "set-workers-0-1", 1, [2, 3], None),
        ({}, WORKER_3 | {"JOB_COMPLETION_INDEX": 1}, "train-1", 1, [2, 3], (PODS[:2], "train-1")),
    ],
)
def test_the_innermost_launcher_gives_the_place(
    launch, monkeypatch, slurm, others, host, local, neighbours, hosts
):
    launch(slurm, others)
    monkeypatch.setattr(socket, "gethostname", lambda: host)
    assert (launchers.rank(), launchers.world_size(), launchers.local_rank(3)) == (3, 4, local)
    found = launchers.launch(3, 4)
    assert (list(found.neighbours), found.hosts) == (neighbours, hosts)


@pytest.mark.parametrize("sizes", [(4, 4, 4), (3, 1, 2), (1, 4), (2, 2, 5)])
@pytest.mark.parametrize("is_virtual", [False, True])
def test_torchruns_neighbours_are_right_or_unknown(launch, sizes, is_virtual):
    for node, count in enumerate(sizes):
        own = range(sum(sizes[:node]), sum(sizes[: node + 1]))
        for local, rank in enumerate(own):
            place = {"RANK": rank, "LOCAL_RANK": 0 if is_virtual else local, "GROUP_RANK": node}
            counts = {"WORLD_SIZE": sum(sizes), "LOCAL_WORLD_SIZE": count}
            launch({}, place | counts | {"GROUP_WORLD_SIZE": len(sizes)})
            told = launchers.launch(rank, sum(sizes)).neighbours
            assert told == own or (not told and len(set(sizes)) > 1)


@pytest.mark.parametrize("step", [{}, {"STEP_ID": 0xFFFF_FFFA}], ids=["sbatch", "salloc"])
def test_a_process_that_srun_has_not_started_is_no_rank(launch, step):
    launch(BATCH | step, {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1})
    with pytest.raises(rg.LayoutError, match=r"job of 4 tasks.*put `srun` in front"):
        rg.init_dist([])
    launch(BATCH | step | {"NTASKS": 1})
    assert (launchers.rank(), launchers.world_size(), launchers.has_peers()) == (0, 1, False)


@pytest.mark.parametrize(
    ("listed", "names"),
    [
        ("gpu[098-100]", ["gpu098", "gpu099", "gpu100"]),
        ("z9,a_b-[3,1].ib", ["z9", "a_b-3.ib", "a_b-1.ib"]),
        ("r[1-2]n[0-1]", ["r1n0", "r1n1", "r2n0", "r2n1"]),
    ],
)
def test_the_address_is_the_steps_first_node(launch, listed, names):
    launch(TASK_3 | {"STEP_NODELIST": listed, "STEP_NUM_NODES": len(names)})
    assert launchers.launch(3, 4).hosts == (names, names[1])
    assert launchers.step_address(3, 4)["MASTER_ADDR"] == names[0]


@pytest.mark.parametrize("change", [{"DISTRIBUTION": "arbitrary"}, {"STEP_NODELIST": "n[0-"}])
def test_an_address_that_is_not_certain_must_be_given(launch, change):
    launch(TASK_3 | change)
    with pytest.raises(rg.LayoutError, match="MASTER_ADDR is not set"):
        rg.init_dist([])


def test_only_a_whole_step_gives_a_port_and_an_id(launch):
    ports = set()
    for job in range(50):
        for step in range(10):
            launch(TASK_3 | {"JOB_ID": job, "STEP_ID": step})
            ports.add(launchers.step_address(3, 4)["MASTER_PORT"])
    assert len(ports) == 500
    assert ("SLURM_STEP_ID", "9") in launchers.launch(3, 4).ids
    assert (launchers.step_address(3, 8), launchers.launch(3, 8).ids) == (
        {},
        [("SLURM_JOB_ID", "49")],
    )
