"""That simulated ranks ask of the stores what real ranks do. Nothing here asserts a speed."""

import json
import os
import resource

import gpu
import harness
import programs
import pytest
import torch
import torch.distributed as dist
from checks import check_sum, never_be_late
from torch.distributed.device_mesh import init_device_mesh

import rankgroups as rg
from rankgroups import _bench, _core
from rankgroups._tools.bench import capacity, simulated, store
from rankgroups._tools.bench.contenders import binding
from rankgroups._tools.bench.relay import relay
from rankgroups._tools.cli import main
from rankgroups._torch import nccl_features

MESHES = {16: rg.Mesh(dp=4, tp=4), 27: rg.Mesh(dp=3, pp=3, tp=3), 64: rg.Mesh(dp=4, pp=4, tp=4)}
# So that the world has several ids, in blocks of unequal length.
RANKS_PER_ID = 7


def real_rank(setup, mesh, layout, ports):
    plan = _core.Plan(layout._core, None, True, _core.Occurrences())
    tuples = [group.ranks for group in plan.groups()]

    def main(rank):
        os.environ["MASTER_PORT"] = str(ports[rank])
        never_be_late()
        torch.cuda.set_device(gpu.device())
        if setup.startswith("native"):
            lazy = {"lazy": ["world"]} if setup == "native-lazy" else {}
            groups = [group.device_group for group in rg.init_dist(layout, **lazy)]
        else:
            if setup == "routed":
                rg.install()
            dist.init_process_group("nccl", **binding(gpu.device(), setup == "stock-lazy"))
            if setup == "device-mesh":
                groups = init_device_mesh("cuda", tuple(mesh.axes.values())).get_all_groups()
            else:
                made = [(ranks, dist.new_group(ranks)) for ranks in tuples]
                groups = [group for ranks, group in made if rank in ranks]
        for group in groups:
            check_sum(group, dist.get_process_group_ranks(group), gpu.device())
        # A rank may serve a store that others still use.
        harness.gather_ranks()

    return main


def compare(job, gpu_job, setup, size, ranks_per_store=0):
    """Each rank's round trips to the job's store: real, as simulated ranks perform
    them, and as the model counts them."""
    mesh = MESHES[size]
    layout = store.layout_of(mesh, len(mesh.axes))
    with relay(job.store.port, size) as counter:
        gpu_job.run(
            size,
            real_rank(setup, mesh, layout, counter.ports),
            sets_device=setup != "stock-lazy",
            JOB_STORE_PORT=str(job.store.port),
            RANKGROUPS_RANKS_PER_STORE=str(ranks_per_store),
            TORCH_NCCL_RANKS_PER_ROOT=str(RANKS_PER_ID),
            # The older class would poll the store for as long as it lives.
            TORCH_NCCL_DUMP_ON_TIMEOUT="0",
        )
        real, real_bytes = counter.round_trips(), sum(counter.bytes())
    whole = _bench.Job(layout._core.to_bytes(), size, True, False)
    script = store.script_for(whole, setup, ranks_per_store, RANKS_PER_ID)
    trial = simulated.run_trial(script, capacity.Capacity(processes=2, second_connections=size), 60)
    assert sum(trial.per_rank("bytes", trial.job_store)) == pytest.approx(real_bytes, rel=0.1)
    costs = dict(script.simulate())["job_store_round_trips"]
    return real, trial.per_rank("round_trips", trial.job_store), costs


@pytest.mark.parametrize("size", [16, 27])
@pytest.mark.parametrize("setup", ["device-mesh", "stock", "stock-lazy"])
def test_the_replay_asks_what_stock_torch_does(job, gpu_job, setup, size):
    real, replayed, simulated = compare(job, gpu_job, setup, size)
    assert replayed == simulated
    # The replay spares the older class the connections that it opens for each `split_group`.
    handshakes = (
        2 * len(MESHES[size].axes) * (setup == "device-mesh" and not nccl_features.uses_nccl2())
    )
    assert all(0 <= a - b <= handshakes for a, b in zip(real, replayed, strict=True))


@pytest.mark.parametrize(("size", "ranks_per_store"), [(16, 0), (16, 4), (64, 0)])
@pytest.mark.parametrize("setup", ["native", "native-lazy", "routed"])
def test_simulated_ranks_ask_what_real_ranks_of_ours_do(job, gpu_job, setup, size, ranks_per_store):
    real, performed, counted = compare(job, gpu_job, setup, size, ranks_per_store)
    assert real == performed == counted


def bench(*arguments):
    return programs.run("-m", "rankgroups", "bench", "--suite", "store", *arguments)


@pytest.mark.any_torch
def test_the_suite_runs_and_its_results_load(tmp_path, capsys):
    output, plot = tmp_path / "out.json", tmp_path / "plot.png"
    options = ("--groups", "5", "--ranks-per-store", "64", "--rounds", "1")
    result = bench("--mesh", "dp=130,tp=2", *options, "--output", output, "--plot", plot)
    assert result.returncode == 0, result.stderr
    (case,) = json.loads(output.read_text())["store"]
    setups = case["setups"]
    assert [own["servers"] for own in setups.values()] == [5, 5, 5, 1, 1, 1]
    for own in setups.values():
        assert 0 < own["job_store"]["cpu_seconds"] <= own["busiest"]["cpu_seconds"]
        assert own["job_store"]["connections"] == 260
    # Each rank reads the world's three ids, or two for each of three groups and one for two more.
    assert setups["stock"]["busiest"]["bytes"] > 260 * 3 * 128
    assert setups["stock-lazy"]["busiest"]["bytes"] > 260 * (3 * 2 + 1) * 128
    assert setups["routed"]["most_job_store_round_trips"] < setups["routed"]["most_round_trips"]
    assert "rank 130: never arrived" in case["withheld"]["message"]
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert main(["bench", "--load", str(output), str(output)]) == 0
    assert capsys.readouterr().out.count("260 simulated ranks with 5 groups") == 2


def test_ranks_that_share_second_connections_still_name_an_absent_one():
    whole = _bench.Job(store.layout_of(MESHES[64], 3)._core.to_bytes(), 64, True, False)
    script = store.script_for(whole, "native", 0)
    trial = simulated.run_trial(
        script, capacity.Capacity(processes=2, second_connections=4), 60, (9, 4.0)
    )
    assert [ending.missing_ranks for ending in trial.endings] == [[9]] * 63
    assert sum(trial.per_rank("connections")) == 63 + 4


def test_every_rank_gets_the_groups_asked_for():
    layout = store.layout_of(rg.Mesh(dp=4, pp=1, tp=2), 5)
    for rank in range(8):
        sizes = [len(group.ranks) for group in rg.plan(layout, rank, 8).groups]
        assert sorted(sizes) == [2, 2, 4, 4, 4]


def test_a_size_beyond_the_descriptor_limit_is_refused_before_any_trial(monkeypatch, capsys):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 4096))
    assert main(["bench", "--suite", "store"]) != 0
    error = capsys.readouterr().err
    assert "4096 simulated ranks need" in error
    assert "the hard limit is 4096; raise it" in error
    assert "round 1" not in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--contenders", "tuned"], "contender='tuned' is unknown"),
        (["--mesh", "dp=1"], "no group of two ranks"),
        (["--store-latency", "5"], "leave out --store-latency"),
    ],
)
def test_bad_input_is_refused(arguments, message, capsys):
    assert main(["bench", "--suite", "store", *arguments]) != 0
    assert message in capsys.readouterr().err


def test_simulate_counts_every_id_in_each_set_up(capsys):
    assert main(["simulate", "--mesh", "dp=512,tp=2", "--device", "cuda", "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    setups = ("native", "routed", "stock", "stock-lazy", "device-mesh")
    inits, splits = (
        [data[setup][kind]["most_per_rank"] for setup in setups]
        for kind in ("nccl_inits", "nccl_splits")
    )
    assert (inits, splits) == ([3, 3, 1, 2, 1], [0, 0, 514, 0, 2])
    assert data["device-mesh"]["store_bytes"]["total"] > 1024 * 8 * 128
    routed = data["routed"]
    assert routed["job_store_round_trips"]["total"] < routed["store_round_trips"]["total"] / 2
