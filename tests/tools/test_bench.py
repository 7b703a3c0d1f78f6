"""That the benchmark and the simulation count correctly. Nothing here asserts a speed."""

import json
import os
import statistics

import gpu
import harness
import programs
import pytest
import torch.distributed as dist
from checks import check_sum, footprint, never_be_late

import rankgroups as rg
from rankgroups import _bench
from rankgroups._tools.bench.relay import relay
from rankgroups._tools.cli import main


def bench(*arguments):
    return programs.run("-m", "rankgroups", "bench", "--json", *arguments)


def test_every_contender_runs(tmp_path):
    output, plot = tmp_path / "out.json", tmp_path / "plot.png"
    result = bench("--mesh", "sp=2,tp=2", "--rounds", "2", "--output", output, "--plot", plot)
    assert result.returncode == 0, result.stderr
    assert "round 2/2 workaround" in result.stderr
    results = json.loads(output.read_text())
    contenders = results["startup"][0]["contenders"]
    assert [(own["status"], len(own["rounds"])) for own in contenders.values()] == [("ok", 2)] * 10
    threads = {name: own["per_rank"]["threads"] for name, own in contenders.items()}
    assert (threads["native"], threads["stock"], threads["workaround"]) == (6, 15, 21)
    routed, stock = (contenders[name]["rounds"] for name in ("routed", "stock"))
    speed_up = contenders["routed"]["speed_up"]
    assert list(speed_up) == ["stock", "tuned"]
    assert speed_up["stock"]["max"] == max(a / b for a, b in zip(stock, routed, strict=True))
    assert threads["routed"] < threads["stock"] == threads["tuned"]
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("name", "splits"), [("stock-mixed", 4), ("stock-lazy", 0), ("routed", 0)])
def test_only_stock_on_a_bound_world_splits(gpu_job, name, splits):
    # Mixed, because an older torch hangs on a gloo twin here: only its non-members split.
    def main(rank):
        from rankgroups._tools.bench.contenders import CONTENDERS, Task

        task = Task(rg.Mesh(sp=2, tp=2), [(0, 1), (0, 2), (1, 3), (2, 3)], gpu.device(), "trial")
        for group, device in CONTENDERS[name].build(task).groups:
            check_sum(group, dist.get_process_group_ranks(group), device)
        counts = 4 in gpu.sizes(), len(gpu.calls("split"))
        dist.destroy_process_group()
        return counts

    assert (
        gpu_job.run(4, main, sets_device=name != "stock-lazy")
        == [(name != "stock-lazy", splits)] * 4
    )


def test_a_lazy_world_is_refused_without_nccl(capsys):
    assert main(["bench", "--contenders", "stock-lazy"]) != 0
    assert "stock-lazy needs NCCL; add --device cuda" in capsys.readouterr().err


def test_a_contender_that_times_out_is_reported_as_such():
    options = ("--contenders", "stock", "--store-latency", "500", "--timeout", "1")
    result = bench("--mesh", "tp=2", *options)
    assert json.loads(result.stdout)["startup"][0]["contenders"]["stock"]["status"] == "timed out"


@pytest.mark.any_torch
def test_it_runs_under_torchrun():
    options = ("--contenders", "native,stock", "--rounds", "2", "--json")
    result = programs.torchrun(2, "-m", "rankgroups", "bench", *options)
    assert result.returncode == 0, result.stderr
    results = json.loads(result.stdout)
    assert results["settings"]["cluster"]
    assert {own["status"] for own in results["startup"][0]["contenders"].values()} == {"ok"}


def test_the_other_suites_run(job):
    plan = json.loads(bench("--suite", "plan", "--mesh", "a=8,b=8", "--rounds", "1").stdout)
    assert plan["plan"][0]["world_size"] == 64
    program = (
        "from rankgroups._tools.bench import runners, collectives;"
        "print(*collectives.measure(runners.LocalRunner(60, 0), 2, 1, [4])[1]['ratio'], sep=',')"
    )
    result = programs.run("-c", program)
    assert result.stdout == "stock again,shared device,own device,on demand\n", result.stderr


def test_the_published_results_open(capsys):
    for path in (harness.ROOT / "docs/results").glob("*.json"):
        if "format" in json.loads(path.read_text()):
            assert main(["bench", "--load", str(path)]) == 0
    text = capsys.readouterr().out
    assert all(
        part in text for part in ("4 ranks", "8 ranks", "64 ranks", "16,384 simulated ranks")
    )


def sockets():
    links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return sum("socket:" in link for link in links)


@pytest.mark.parametrize("axes", [{"dp": 4, "tp": 4}, {"dp": 3, "pp": 3, "tp": 3}], ids=[16, 27])
@pytest.mark.parametrize("contender", ["native", "routed", "stock"])
def test_the_simulation_counts_what_real_ranks_do(job, axes, contender):
    layout = rg.Layout(rg.Mesh(**axes))
    size = layout.smallest_world
    tuples = sorted({g.ranks for rank in range(size) for g in rg.plan(layout, rank, size).groups})

    def main(rank):
        harness.gather_ranks()
        never_be_late()
        threads_before, sockets_before = footprint()[0], sockets()
        if contender == "native":
            groups = [h for g in rg.init_dist(layout) for h in (g.device_group, g.cpu_group)]
        else:
            if contender == "routed":
                rg.install()
            dist.init_process_group("gloo")
            made = [(ranks, dist.new_group(ranks)) for ranks in tuples for _ in range(2)]
            groups = [group for ranks, group in made if rank in ranks]
        for group in [*groups, None]:
            dist.barrier(group)
        # Less the connection to the store.
        counts = footprint()[0] - threads_before, sockets() - sockets_before - 1
        dist.barrier()
        return counts

    with relay(job.store.port, size) as counter:
        ports = enumerate(map(str, counter.ports))
        counts = harness.results([job.start(main, r, size, MASTER_PORT=p) for r, p in ports])
        trips = counter.round_trips()

    whole = _bench.Job(layout._core.to_bytes(), size, False, False)
    expected = dict(_bench.Script(whole, contender, ranks_per_store=0).simulate())
    assert counts == list(zip(expected["threads"], expected["sockets"], strict=True))
    # Who arrives before the leader, and who is kept waiting, varies from run to run.
    simulated = statistics.median(expected["store_round_trips"])
    assert simulated - 3 <= min(trips) <= statistics.median(trips) <= simulated + 9
