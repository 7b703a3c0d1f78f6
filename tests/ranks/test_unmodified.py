"""Jobs that know nothing of rankgroups, however they come to be routed."""

import time
from datetime import timedelta

import harness
import programs
import pytest
import torch
import torch.distributed as dist
from checks import all_are, check_sum, logged, raised
from torch.distributed import distributed_c10d as c10d
from torch.distributed import init_process_group as imported_earlier

import rankgroups as rg
from rankgroups._torch import features


def seconds(count):
    return timedelta(seconds=count)


def start(*arguments, **options):
    rg.install()
    imported_earlier(*arguments, **options)


@pytest.mark.parametrize(
    ("ranks", "sizes", "kind", "text"),
    [
        ([0, 1], [4, 4], rg.StartupTimeout, "ranks 2-3: never arrived"),
        ([0, 1, 1], [3, 3, 3], rg.PlanMismatch, "two processes claim rank 1"),
        ([0, 1], [2, 3], rg.PlanMismatch, "world_size=3"),
    ],
)
def test_a_world_that_cannot_form_names_the_cause(job, ranks, sizes, kind, text):
    def main(_):
        harness.gather_ranks(len(ranks))
        return raised(start, "gloo", timeout=seconds(2))

    errors = harness.results([job.start(main, *place) for place in zip(ranks, sizes, strict=True)])
    all_are(errors, kind, text)


def backend_name(group):
    """An older torch forgets the default backend of "cpu:gloo"."""
    return group._get_backend_name().replace("undefined", "gloo")


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"backend": "GLOO", "timeout": seconds(77), "group_name": "ignored"},
        {"backend": "cpu:gloo", "init_method": "tcp://localhost:{port}", "rank": None},
        {"backend": "gloo", "init_method": "file://{path}", "rank": None},
        {"backend": "gloo", "store": None, "rank": None},
    ],
)
def test_a_routed_world_looks_like_torchs(arguments, tmp_path):
    def main(rank, routed, port):
        given = dict(arguments)
        if "rank" in given:
            given.update(rank=rank, world_size=2)
        if "store" in given:
            given["store"] = harness.side_store()
        if "init_method" in given:
            given["init_method"] = given["init_method"].format(
                port=port, path=tmp_path / str(routed)
            )
        (start if routed else dist.init_process_group)(**given)
        assert not routed or rg.routing_report().world.routed
        world, group = dist.group.WORLD, dist.new_group()
        check_sum(group, (0, 1))
        c10d._get_default_store().set(f"from {rank}", "hello")
        return (
            [
                (dist.get_backend(g), dist.get_backend_config(g), g.group_desc, g._device_types)
                for g in (world, group)
            ],
            [(features.timeout_of(g), g.bound_device_id, backend_name(g)) for g in (world, group)],
            (
                world.group_name,
                c10d._backend,
                c10d._default_pg_init_method
                == given.get("init_method", None if "store" in given else "env://"),
            ),
            (c10d._get_default_store().get(f"from {1 - rank}"), dist.barrier()),
        )

    def run(routed):
        port = harness.free_port()
        with harness.Job() as job:
            job.let_rank_0_serve()
            return job.run(2, lambda rank: main(rank, routed, port))

    assert run(True) == run(False)


@pytest.mark.parametrize(
    "arguments",
    [
        {"backend": "nonsense"},
        {"backend": ""},
        {"backend": "gloo", "timeout": 5},
        {"backend": "gloo", "init_method": "nonsense://"},
        {"backend": "gloo", "init_method": "env://", "store": "here"},
        {"backend": "gloo", "device_id": torch.device("cuda", 99)},
        {"backend": "gloo", "unknown": 1},
    ],
)
def test_bad_arguments_get_torchs_own_error(job, arguments):
    def main(rank):
        errors = []
        for call in (dist.init_process_group, start):
            with pytest.raises((ValueError, TypeError, RuntimeError, AssertionError)) as caught:
                call(**arguments)
            errors.append((caught.type, str(caught.value)))
            c10d._world.group_count = 0
        assert errors[0] == errors[1]
        dist.init_process_group("gloo")
        with pytest.raises(ValueError, match="twice"):
            dist.init_process_group("gloo")
        with pytest.raises(ValueError, match=r"out of range|within the world_size"):
            dist.new_group([1])

    job.run(1, main)


def test_bad_arguments_of_new_group_get_torchs_own_error(job):
    def errors():
        found = []
        for arguments in [{"ranks": []}, {"backend": ["gloo"]}, {"group_desc": 5}, {"unknown": 1}]:
            with pytest.raises((ValueError, TypeError, AssertionError)) as caught:
                dist.new_group(**arguments)
            found.append((caught.type, str(caught.value)[:60]))
        return found

    def main(rank):
        dist.init_process_group("gloo")
        expected = errors()
        rg.install()
        assert errors() == expected

    job.run(1, main)


@pytest.mark.parametrize("ending", ["destroy_process_group", "_abort_process_group"])
def test_a_world_can_be_made_again_with_one_rank_late(job, ending):
    def main(rank):
        for turn in range(3):
            time.sleep(0.3 * (rank == turn))
            start("gloo")
            check_sum(dist.new_group(), range(3))
            dist.barrier()
            getattr(c10d, ending)()

    job.run(3, main)


def test_a_member_may_come_later_than_the_worlds_timeout(job):
    def main(rank):
        harness.gather_ranks()
        start("gloo", timeout=seconds(2))
        time.sleep(3 * (rank == 0))
        check_sum(dist.new_group([0, 1]), (0, 1))

    job.run(2, main)


def test_differing_descriptions_are_a_warning(job):
    def main(rank):
        lines = logged()
        start("gloo")
        group = dist.new_group(group_desc=f"of rank {rank}")
        check_sum(group, (0, 1))
        assert group.group_desc == f"of rank {rank}"
        assert isinstance(raised(rg.new_group, group_desc=str(rank)), rg.PlanMismatch)
        return lines

    for (line,) in job.run(2, main):
        assert 'group_desc="of rank 1" but rank 0 has "of rank 0"' in line


def test_a_store_with_few_methods_is_left_to_torch(job, tmp_path):
    def main(rank):
        inner = dist.FileStore(str(tmp_path / "store"), -1)
        methods = {
            name: lambda _, *given, name=name: getattr(inner, name)(*given)
            for name in ("set", "get", "add", "wait", "check")
        }
        store = type("Small", (dist.Store,), methods)()
        assert "has no compare_set" in str(raised(rg.init_dist, [], store=store))
        start("gloo", store=store, rank=rank, world_size=2)
        check_sum(dist.new_group(), (0, 1))
        report = rg.routing_report()
        assert {report.world.reason, report.calls[0].reason} == {"the store has no compare_set"}
        dist.barrier()

    job.run(2, main)


def test_without_the_cxx_module_the_world_is_checked_in_and_groups_are_left_to_torch(job):
    def main(rank):
        from rankgroups._adapters import routing
        from rankgroups._build import loader

        loader._load.cache_clear()
        routing.switch_on()
        with pytest.warns(RuntimeWarning, match="slower torch engine"):
            dist.init_process_group("gloo")
        check_sum(dist.new_group(), (0, 1))
        assert "C++ module is not available" in rg.routing_report().calls[0].reason

    job.run(2, main, RANKGROUPS_CXXFLAGS="-DUNSEEN", RANKGROUPS_NO_COMPILE="1")


@pytest.mark.parametrize("value", ["1", "01 "])
def test_torchs_barrier_after_init_still_holds_every_rank(job, value):
    def main(rank):
        start("gloo")
        if rank == 2:
            time.sleep(0.5)
            harness.side_store().set("came", "")
        dist.new_group([0, 1])
        assert harness.side_store().check(["came"])
        dist.barrier()

    job.run(3, main, TORCH_DIST_INIT_BARRIER=value)


@pytest.mark.parametrize("unrouted", [0, 1])
@pytest.mark.parametrize("call", ["init_process_group", "new_group"])
def test_a_peer_without_routing_is_called_that(job, call, unrouted):
    def main(rank):
        harness.gather_ranks()
        if call == "new_group":
            dist.init_process_group("gloo")
        if rank != unrouted:
            rg.install()
        arguments = {"backend": "gloo", "timeout": seconds(60 if rank == unrouted else 2)}
        return raised(getattr(dist, call), **arguments)

    job.let_rank_0_serve()
    ranks = [job.start(main, rank, 2) for rank in range(2)]
    errors = harness.results([ranks[1 - unrouted]])
    all_are(
        errors,
        rg.StartupTimeout,
        f"rank {unrouted}: wrote torch's own keys",
        "RANKGROUPS_INSTALL=1",
    )


def test_an_absent_rank_may_be_one_without_routing(job):
    errors = job.run(2, lambda _: raised(start, "gloo"), [0], RANKGROUPS_STARTUP_TIMEOUT="0.5")
    all_are(errors, rg.StartupTimeout, "within 0.5 s", "may also have started without routing")


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("RANKGROUPS_STARTUP_TIMEOUT", "soon"),
        ("RANKGROUPS_STARTUP_TIMEOUT", "-1"),
        ("RANKGROUPS_CONNECT", "lazy"),
    ],
)
def test_a_bad_setting_is_named(job, variable, value):
    def main(rank):
        return [raised(start, "gloo"), raised(rg.init_dist, [])]

    all_are(job.run(1, main, **{variable: value})[0], rg.LayoutError, variable, repr(value))


SPAWNING = """
import os, sys, time
os.environ.update(OMP_NUM_THREADS="1", TORCH_DISTRIBUTED_DEBUG="INFO")
assert "torch" not in sys.modules or __name__ != "__main__"
import torch, torch.distributed as dist

def work(rank, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=3)
    assert (torch.get_num_threads(), dist.get_debug_level().name) == (1, "INFO")
    if rank != 1:
        assert dist.new_group([0, 2], use_local_synchronization=True).group_name.startswith("rg_")
    dist.new_group(backend="gloo")
    dist.barrier()

if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, [sys.argv[1]], 3, start_method=sys.argv[2])
"""


@pytest.mark.parametrize(
    ("prefix", "env", "method"),
    [
        (["-m", "rankgroups.run", "--report"], {}, "spawn"),
        ([], {"RANKGROUPS_INSTALL": "1", "RANKGROUPS_REPORT": "1"}, "fork"),
    ],
)
def test_the_ranks_that_a_script_starts_are_routed_and_report_once(tmp_path, prefix, env, method):
    (script := tmp_path / "train.py").write_text(SPAWNING)
    result = programs.run(
        *prefix,
        script,
        harness.free_port(),
        method,
        fresh=True,
        OMP_NUM_THREADS="2",
        GLOO_SOCKET_IFNAME="lo",
        **env,
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("new_group: 2 built by rankgroups") == 1
    assert result.stderr.count("init_process_group: gloo world built by rankgroups") == 1


@pytest.mark.parametrize("flag", ["--local-rank=1", "--local_rank=1"])
def test_the_runners_flags_and_a_launchers_reach_their_readers(tmp_path, flag):
    (script := tmp_path / "train.py").write_text(
        "import os, sys; names = 'CONNECT', 'INSTALL', 'STARTUP_TIMEOUT';"
        "print(sys.argv[1:], *(os.environ[f'RANKGROUPS_{name}'] for name in names))"
    )
    run = ["-m", "rankgroups.run", flag, "--connect", "eager"]
    result = programs.run(*run, "--startup-timeout=7", script, "--connect", "x")
    assert result.stdout == f"['{flag}', '--connect', 'x'] eager 1 7\n", result.stderr
    result = programs.run(*run, "--startup-timeout=never", script)
    assert (result.returncode, "RANKGROUPS_STARTUP_TIMEOUT is 'never'" in result.stderr) == (
        2,
        True,
    )


@pytest.mark.parametrize(("value", "imported"), [("", []), ("0", []), ("1", ["_rankgroups_hook"])])
def test_the_switch_imports_next_to_nothing_until_torch_is_imported(value, imported):
    program = (
        "import sys; print([m for m in sys.modules if m.startswith(('torch', 'rankg', '_rankg'))])"
    )
    assert programs.run("-c", program, RANKGROUPS_INSTALL=value).stdout == f"{imported}\n"


def test_the_switch_survives_a_look_up_of_torch_and_an_import_through_rankgroups():
    program = (
        "import importlib.util; importlib.util.find_spec('torch');"
        "from rankgroups import init_dist, routing_report;"
        "import torch; print(routing_report().installed, type(torch.__spec__.loader).__name__)"
    )
    result = programs.run("-c", program, RANKGROUPS_INSTALL="1")
    assert result.stdout == "True SourceFileLoader\n", result.stderr
    assert (
        "RANKGROUPS_INSTALL is 'maybe'"
        in programs.run("-c", "import torch", RANKGROUPS_INSTALL="maybe").stderr
    )
