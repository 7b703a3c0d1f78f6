"""The manual's recipes, and what goes wrong with them, on a real SLURM."""

import json
import os
import re
import shutil

import harness
import pytest
import stalling
from cluster import Cluster, until

SUM = "rank 3: the sum over [2, 3] is 5"
ROUTED = "rank 3: the sum over (2, 3) is 5"

# The processes for which STUCK holds never come.
JOB = """
import os, signal, socket, sys
rank = int(os.environ.get("RANK") or os.environ.get("PMI_RANK") or os.environ["SLURM_PROCID"])
host, restarted = socket.gethostname(), "SLURM_RESTART_COUNT" in os.environ
if eval(os.environ.get("STUCK", "False")):
    signal.pause()
import torch, torch.distributed as dist
if os.environ.get("RANKGROUPS_INSTALL"):
    dist.init_process_group("gloo")
else:
    import rankgroups
    rankgroups.init_dist([], *sys.argv[1:])
dist.all_reduce(total := torch.tensor([dist.get_rank()]))
print(f"{dist.get_rank()} on {host} sums to {total.item()}\\n", end="")
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    needed = ("slurmctld", "slurmd", "munged", "ip", "mpiexec.mpich", "mpirun.openmpi")
    absent = [name for name in needed if not shutil.which(name)]
    assert not absent, "install Debian's slurm-wlm, munge, iproute2, mpich and openmpi-bin"
    assert os.getuid() == 0, "these tests make namespaces, and need root"
    with Cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture
def slurm(running, tmp_path):
    running.workplace = tmp_path
    (tmp_path / "examples").symlink_to(harness.ROOT / "examples")
    (tmp_path / "job.py").write_text(JOB)
    yield running
    running.run("scancel --user=root")
    until(lambda: not running.run("squeue -h").stdout, lambda: "a job would not end")


def status(slurm, address):
    result = slurm.run(f"rankgroups status --json {address}")
    return json.loads(result.stdout) if result.returncode == 0 else {"error": result.stdout}


def await_status(slurm, address, key, expected):
    until(lambda: status(slurm, address).get(key) == expected, lambda: status(slurm, address))


@pytest.mark.parametrize(
    ("recipe", "program", "text"),
    [("torchrun", "hang", ROUTED), ("routed", "hang", ROUTED), ("init_dist", "mesh", SUM)],
)
def test_the_manuals_recipes(slurm, recipe, program, text):
    arguments = f"examples/slurm/{recipe}.sbatch examples/{program}.py"
    assert f"sbatch {arguments}" in (harness.ROOT / "docs/slurm.md").read_text()
    job = slurm.submit(arguments)
    assert text in slurm.finish(job)
    if recipe != "init_dist":
        assert "4 of 4 ranks came" in slurm.run(f"rankgroups report reports/{job}").stdout


def test_selftest_needs_no_variable(slurm):
    options = "--rounds 1 --collectives all_reduce"
    result = slurm.run(f"srun --nodes 2 --ntasks 2 rankgroups selftest {options}")
    assert result.returncode == 0, result.stdout
    saved = json.loads((slurm.workplace / "rankgroups-selftest.json").read_text())
    assert (saved["ok"], [own["host"] for own in saved["ranks"]]) == (True, ["node0", "node1"])


def test_a_forgotten_srun_is_refused_at_once(slurm):
    job = slurm.submit("-N2 -n4 --wrap 'python job.py; rankgroups selftest'")
    assert slurm.finish(job, "FAILED").count("put `srun` in front") == 2
    assert "put `srun` in front" in slurm.run("salloc -N2 -n4 python examples/mesh.py").stdout


@pytest.mark.parametrize("recipe", ["routed", "torchrun"])
def test_a_missing_node_is_named(slurm, recipe):
    stuck = "--export=ALL,STUCK='host==\"node1\"'"
    job = slurm.submit(f"-N3 {stuck} examples/slurm/{recipe}.sbatch job.py")
    address = re.search(r"run: rankgroups status (\S+)", slurm.await_text(job, "run: "))[1]
    for place in (address, f"reports/{job}", *[f"node0:{10000 + job}"] * (recipe == "torchrun")):
        await_status(slurm, place, "missing_hosts", {"node1": [2, 3]})
    slurm.run(f"scancel {job}")
    slurm.finish(job, "CANCELLED")
    assert "missing:\n    node1: ranks 2-3" in slurm.run(f"rankgroups report reports/{job}").stdout


def test_several_missing_nodes_are_named_in_the_error(slurm):
    variables = "STUCK='host != \"node0\"' RANKGROUPS_STARTUP_TIMEOUT=5"
    text = slurm.run(f"{variables} srun -K -N3 -n6 -m cyclic python job.py").stdout
    assert "No rank has come from node1, node2." in text


def test_status_lists_the_hosts_whose_torchrun_has_come(slurm):
    job = slurm.submit("-N2 examples/slurm/torchrun.sbatch --nnodes 3 job.py")
    await_status(
        slurm, f"node0:{10000 + job} --rdzv-id {job}", "waiting_agents", ["node0", "node1"]
    )


def test_two_jobs_on_one_port_refuse_each_other(slurm):
    shared = "--export=ALL,MASTER_ADDR=node0,MASTER_PORT=29500"
    recipe = "-N2 -w node[0-1] --ntasks-per-node=1 examples/slurm/init_dist.sbatch job.py"
    jobs = [slurm.submit(f"{shared},STUCK='rank=={rank}' {recipe}") for rank in (1, 0)]
    for job in jobs:
        text = slurm.await_text(job, "ranks of two jobs have met")
        assert "sums to" not in text


@pytest.mark.parametrize("recipe", ["routed", "init_dist"])
def test_the_tasks_of_an_array_share_nodes(slurm, recipe):
    options = "--array=0-1 --ntasks-per-node=1 --output=slurm-%A.out --wait"
    job = slurm.submit(f"{options} examples/slurm/{recipe}.sbatch job.py")
    assert slurm.output(job).count("sums to 1") == 4, slurm.output(job)


def test_an_address_that_is_not_rank_0s_is_named(slurm):
    variables = "MASTER_ADDR=login RANKGROUPS_STARTUP_TIMEOUT=5 RANKGROUPS_REPORT_DIR=reports"
    text = slurm.run(f"{variables} srun -N2 -n2 python job.py").stdout
    assert "serves the store on node0, but ranks look for it at login" in text
    assert "did make the call, and got" in slurm.run("rankgroups report reports").stdout


def test_rank_0s_node_is_named_from_the_folder(slurm):
    variables = "STUCK='host == \"node0\"' RANKGROUPS_STARTUP_TIMEOUT=3 RANKGROUPS_REPORT_DIR=r"
    text = slurm.run(f"{variables} srun -K -N2 --ntasks-per-node=2 python job.py").stdout
    assert "found no store at node0:" in text
    assert status(slurm, "r")["missing_hosts"] == {"node0": [0, 1]}


def test_jobs_and_steps_that_share_nodes_get_ports_of_their_own(slurm):
    step = "srun --exact -N2 -n2 python job.py"
    jobs = [slurm.submit(f"-N2 -n4 -w node[0-1] --wrap '{step} & {step}; wait'") for _ in range(2)]
    for job in jobs:
        assert slurm.finish(job).count("sums to 1") == 4


@pytest.mark.parametrize("store", ["env://", "file://$PWD/store"])
def test_a_requeued_job_starts_afresh(slurm, store):
    stuck = "--export=ALL,STUCK='rank == 3 and not restarted',RANKGROUPS_REPORT_DIR=reports"
    job = slurm.submit(f"--requeue {stuck} examples/slurm/init_dist.sbatch job.py {store}")
    await_status(slurm, "reports", "missing_hosts", {"node1": [3]})
    slurm.await_text(job, "has waited")
    slurm.run(f"scontrol requeue {job}")
    assert slurm.finish(job).count("sums to 6") == 4
    attempts = json.loads(slurm.run("rankgroups report --json reports").stdout)["attempts"]
    assert [attempt["missing_ranks"] for attempt in attempts] == [[3], []]


@pytest.mark.parametrize("launcher", ["mpiexec.mpich", "mpirun.openmpi --allow-run-as-root"])
def test_mpi_gives_the_ranks_inside_a_job(slurm, launcher):
    variables = "MASTER_ADDR=node0 MASTER_PORT=29500"
    job = slurm.submit(f"-N2 --ntasks-per-node=2 --wrap '{variables} {launcher} python job.py'")
    text = slurm.finish(job)
    assert all(f"{rank} on node{rank // 2} sums to 6" in text for rank in range(4)), text


def test_a_node_is_named_under_mpich(slurm):
    variables = "ALL,MASTER_ADDR=node0,MASTER_PORT=29500,STUCK='rank > 1'"
    slurm.submit(
        f"-N2 --ntasks-per-node=2 --export={variables} --wrap 'mpiexec.mpich python job.py'"
    )
    await_status(slurm, "node0:29500", "missing_hosts", {"node1": [], "": [2, 3]})


def test_a_heterogeneous_job_is_one_world(slurm):
    text = slurm.run("srun -N1 -n1 python job.py : -N2 -n2 python job.py").stdout
    assert text.count("sums to 3") == 3, text


@pytest.mark.parametrize("loss", ["rank 0", "a node"])
def test_no_kill_replaces_the_lost_ranks(slurm, loss):
    stall = slurm.workplace / ("0:3" if loss == "rank 0" else "3:3")
    job = slurm.submit(f"examples/relaunching/no_kill.sbatch {stalling.__file__} . {stall.name}")
    until(stall.exists, lambda: slurm.output(job))
    if loss == "rank 0":
        slurm.run(f"kill -KILL {stall.read_text()}")
        slurm.finish(job)
    else:
        lost = slurm.run(f"nsenter --target {stall.read_text()} --uts hostname").stdout.strip()
        try:
            slurm.run(f"scontrol update NodeName={lost} State=DOWN Reason=test")
            slurm.finish(job)
        finally:
            slurm.run(f"scontrol update NodeName={lost} State=RESUME")
        assert lost not in stalling.outcomes(slurm.workplace)[2]
    firsts = [3, 3, 1, 1] if loss == "rank 0" else [1, 1, 3, 3]
    assert stalling.outcomes(slurm.workplace)[:2] == ([stalling.undisturbed()] * 4, firsts)
