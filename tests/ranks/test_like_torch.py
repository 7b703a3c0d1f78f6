"""The side effects of torch's own calls, and what happens when torch is not quite as expected."""

import functools
import io
import json
import os
import sys
import time
import types

import harness
import programs
import pytest
import torch
import torch.distributed as dist
from checks import all_are, check_groups, check_sum, footprint, logged, raised
from torch.distributed import distributed_c10d as c10d

import rankgroups as rg
from rankgroups._tools.cli import main as command


@pytest.mark.filterwarnings("ignore:Running .* on global rank")
@pytest.mark.parametrize("routed", [False, True])
def test_a_non_member_may_call_what_it_may_under_torch(job, routed):
    def observe(group):
        box = torch.ones(1)
        dist.broadcast(box, 0, group), dist.reduce(box, 0, group=group)
        dist.broadcast_object_list([1], 0, group)
        return dist.get_process_group_ranks(group), dist.get_global_rank(group, 1)

    def main(rank):
        dist.init_process_group("gloo")
        if routed:
            rg.install()
        assert observe((dist if routed else rg).new_group([0, 2])) == ([0, 2], 2)
        dist.barrier()

    job.run(3, main)


def test_an_uncaught_error_bears_the_rank_once(job, engine):
    def main(rank):
        rg.init_dist([]).destroy()
        if engine == "torch":
            sys.excepthook = sys.__excepthook__
        rg.init_dist([], engine=engine)
        sys.stderr = text = io.StringIO()
        sys.excepthook(ValueError, ValueError("bug"), None)
        return text.getvalue(), c10d._default_pg_init_method if engine == "native" else "env://"

    assert job.run(2, main) == [(f"[rank{rank}]: ValueError: bug\n", "env://") for rank in (0, 1)]


def test_an_error_in_a_with_block_is_printed_whatever_work_is_pending(tmp_path):
    (script := tmp_path / "job.py").write_text("""
import time, torch, torch.distributed as dist, rankgroups as rg
with rg.init_dist(rg.Mesh(dp=2, tp=2)) as groups:
    dist.barrier()
    if dist.get_rank() == 1:
        pending = dist.all_reduce(torch.ones(1), group=groups["tp"].device_group, async_op=True)
        raise ValueError("the real bug")
    if dist.get_rank() == 3:
        groups["dp"].all_reduce(torch.ones(1))
    time.sleep(1000)
""")
    assert "[rank1]: ValueError: the real bug" in programs.torchrun(4, script).stderr


def test_after_a_caught_error_in_a_with_block_peers_fail_and_the_next_world_starts(job):
    def main(rank):
        with pytest.raises((ValueError, RuntimeError), match=r"bug|closed|reset"):  # noqa: PT012, SIM117
            with rg.init_dist([(0, 1)], timeout=1000) as groups:
                if rank == 0:
                    raise ValueError("bug")
                groups[0, 1].all_reduce(torch.ones(1))
        check_groups(rg.init_dist([(0, 1)]))

    job.let_rank_0_serve()
    job.run(2, main)


def test_a_mesh_takes_over_the_worlds_way_to_connect(job):
    def main(rank):
        rg.init_dist([], connect="on_demand")
        before, _ = footprint()
        rg.init_device_mesh("cpu", (2,))
        return footprint()[0] - before

    # An eager group would add only a worker. An on-demand one has an I/O thread of its own.
    assert job.run(2, main) == [2, 2]


@pytest.mark.parametrize("entry_point", ["init_dist", "new_group", "init_device_mesh"])
def test_every_door_tells_its_peers_of_a_failure_to_load(job, entry_point):
    def main(rank):
        from rankgroups._build import loader

        rg.init_dist([], timeout=1000)
        if rank == 1:
            loader.load_host = lambda: open("/no/such/module")  # noqa: SIM115
            # The next call then loads again.
            os.environ["RANKGROUPS_CXXFLAGS"] = "-O0"
        call = {
            "init_dist": lambda: rg.init_dist([]),
            "new_group": rg.new_group,
            "init_device_mesh": lambda: rg.init_device_mesh("cpu", (2,)),
        }[entry_point]
        with pytest.raises(FileNotFoundError if rank else rg.PeerFailed, match="/no/such/module"):
            call()

    job.run(2, main)


@pytest.mark.parametrize("transparent", [True, False])
def test_wrappers_of_torchs_functions_run_whenever_they_came(job, transparent):
    def main(rank):
        ran = []

        def wrap(label):
            inner = c10d._new_group_with_tag

            def wrapper(*args, **kwargs):
                ran.append(label)
                return inner(*args, **kwargs)

            c10d._new_group_with_tag = functools.wraps(inner)(wrapper) if transparent else wrapper

        wrap("earlier")
        rg.install()
        wrap("later")
        dist.init_process_group("gloo")
        group = dist.new_group([0, 1])
        if rank < 2:
            assert group.group_name == rg.group_name((0, 1))
            check_sum(group, (0, 1))
        rg.uninstall()
        assert dist.new_group().group_name == "2"
        dist.barrier()
        return ran

    assert job.run(3, main) == [["later", "earlier"] * 2] * 3


def rename_in_torch(name):
    """As a release of torch might: its own code goes on working."""

    def renamed(code):
        names = tuple(f"{n}_renamed" if n == name else n for n in code.co_names)
        inner = tuple(renamed(c) if isinstance(c, types.CodeType) else c for c in code.co_consts)
        return code.replace(co_names=names, co_consts=inner)

    scope = vars(c10d)
    scope[f"{name}_renamed"] = scope.pop(name)
    classes = [value for value in scope.values() if isinstance(value, type)]
    members = [member for each in classes for member in vars(each).values()]
    accessors = [f for m in members if isinstance(m, property) for f in (m.fget, m.fset)]
    for value in [*scope.values(), *members, *accessors]:
        while isinstance(value, types.FunctionType):
            if value.__globals__ is scope:
                value.__code__ = renamed(value.__code__)
            value = getattr(value, "__wrapped__", None)


@pytest.mark.parametrize(
    "name",
    [
        "_new_group_with_tag",
        "_hash_ranks_to_str",
        "_update_default_pg",
        "_get_default_timeout",
        "_get_default_store",
        "_world",
    ],
)
def test_a_private_name_that_torch_drops_leaves_a_working_engine(name):
    program = f"""
import torch.distributed as dist, test_like_torch as t
t.rename_in_torch({name!r})
import rankgroups as rg
for engine in "torch", "auto":
    place = dict(rank=0, world_size=1, store=dist.HashStore())
    with rg.init_dist([(0,)], device="cpu", engine=engine, **place) as groups:
        t.check_groups(groups)
        print(groups.engine, *groups.report.fallbacks)
"""
    result = programs.run("-c", program)
    assert result.returncode == 0, result.stderr
    needed = name in ("_update_default_pg", "_world")
    assert (f"has no {name}," if needed else "native") in result.stdout.splitlines()[-1]


@pytest.mark.parametrize("label", ["a\x1b[2Jb", "x\n2  forged", "\u202eevil", "tp \U0001f52c"])
def test_a_label_stays_text(label, tmp_path, capsys):
    path = tmp_path / "layout.json"
    content = {"groups": [{"label": label, "ranks": [0, 1]}], "meshes": [{"axes": {label: 2}}]}
    path.write_text(json.dumps(content))
    assert rg.Layout.from_file(path) == rg.Layout(rg.Mesh(**{label: 2}), {label: (0, 1)})
    assert command(["plan", str(path)]) == 0
    member, report = (
        rg.CommGroup(0, 0, [0]),
        rg.GroupReport("n", label, [0], "gloo", "eager", "c++"),
    )
    member.label = label
    shown = [repr(member), repr(rg.Mesh(**{label: 2})), str(raised(rg.Mesh, **{label: 0}))]
    shown += [capsys.readouterr().out, str(rg.Report("native", 0, 1, "cpu", (report,), {}, ()))]
    for text in shown:
        assert (label in text) == label.isprintable()


@pytest.mark.parametrize("device", [torch.device("cpu", 0), "cpu:0"])
def test_a_device_that_is_no_gpu_fares_as_under_torch(job, device):
    def outcome():
        try:
            return dist.new_group([0, 1], device_id=device).bound_device_id
        except Exception as error:
            return type(error)

    def main(rank):
        dist.init_process_group("gloo")
        stock = outcome()
        rg.install()
        assert outcome() == stock

    job.run(2, main)


@pytest.mark.parametrize("other", ["job b", ""])
def test_ranks_of_two_jobs_refuse_each_other(job, other):
    def main(rank):
        os.environ["RANKGROUPS_JOB_ID"] = ["job a", other][rank]
        return raised(rg.init_dist, [], timeout=1000)

    theirs = '"job b"' if other else "has no RANKGROUPS_JOB_ID"
    all_are(job.run(2, main), rg.PlanMismatch, "two jobs", 'RANKGROUPS_JOB_ID="job a"', theirs)


@pytest.mark.parametrize("variable", ["SLURM_JOB_ID", "TORCHELASTIC_RUN_ID"])
@pytest.mark.parametrize("leaders", ["", "700"])
def test_ranks_of_two_launches_must_say_that_they_are_one_job(job, variable, leaders):
    def main(rank):
        os.environ[variable], lines = [leaders, "700", "701"][rank], logged()
        rg.install()
        errors = [raised(rg.init_dist, []), raised(dist.init_process_group, "gloo")]
        os.environ["RANKGROUPS_JOB_ID"] = "both"
        check_groups(rg.init_dist([]))
        rg.new_group()
        assert not [line for line in lines if "has waited" not in line]
        return errors

    for errors in job.run(3, main):
        texts = f'has {variable}="700"', f'has {variable}="701"', "set one RANKGROUPS_JOB_ID"
        all_are(errors, rg.PlanMismatch, "two jobs", *texts)


def test_a_new_job_id_on_a_used_store_is_no_mismatch(job):
    def main(rank):
        time.sleep(0.3 * (rank == 0))
        check_groups(rg.init_dist([]))

    for name in "ab":
        job.run(2, main, RANKGROUPS_JOB_ID=name)


@pytest.mark.parametrize("stock_world", [False, True])
def test_a_later_call_may_name_only_the_worlds_own_store(job, stock_world, tmp_path):
    def main(rank):
        port = int(os.environ["MASTER_PORT"])
        dist.init_process_group("gloo") if stock_world else rg.init_dist([])
        others = [
            {"init_method": f"tcp://127.0.0.1:{port + 1}"},
            {"init_method": f"file://{tmp_path}/x"},
            {"store": dist.HashStore()},
        ]
        for other in others:
            all_are(
                [raised(rg.init_dist, [], **other)],
                rg.LayoutError,
                f"whose store is 127.0.0.1:{port}",
            )
        own = [
            {"init_method": f"tcp://localhost:{port}"},
            {"store": harness.side_store()},
            {"store": c10d._get_default_store()},
        ]
        for same in own:
            check_groups(rg.init_dist([(0, 1)], **same))

    job.run(2, main)


@pytest.mark.parametrize(
    "names", [("SLURM_PROCID", "SLURM_NTASKS"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")]
)
def test_other_launchers_variables_give_the_rank(job, names):
    def main(rank):
        # The batch script's own, which mpirun passes on.
        os.environ.update(SLURM_PROCID="0", SLURM_NTASKS="1")
        os.environ.update(zip(names, map(os.environ.pop, ("RANK", "WORLD_SIZE")), strict=True))
        check_groups(rg.init_dist([]))
        return dist.get_rank(), dist.get_world_size()

    assert job.run(2, main) == [(0, 2), (1, 2)]


@pytest.mark.parametrize(
    "method",
    [
        None,
        "env://?use_libuv=0",
        "ENV:///",
        "tcp://127.0.0.1:{port}/any/path",
        "tcp://127.0.0.1:{port}?use_libuv=0",
        "tcp://0.0.0.0:{port}",
        "TCP://user@LOCALHOST:{port}?rank={rank}&world_size=2",
        "file://anyhost{path}",
        "custom://anything",
    ],
)
def test_whatever_address_torch_accepts_works(job, method, tmp_path):
    port = harness.free_port()

    def main(rank):
        def handler(url, **_):
            yield harness.side_store(), rank, 2

        dist.register_rendezvous_handler("custom", handler)
        del os.environ["GLOO_SOCKET_IFNAME"]
        url = method and method.format(port=port, rank=rank, path=tmp_path / "store")
        if url and url.startswith("file"):
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        check_groups(rg.init_dist([(0, 1)], url, rank=-1, world_size=-1))

    job.let_rank_0_serve()
    job.run(2, main)


def test_a_name_with_no_address_is_called_that(job):
    job.let_rank_0_serve()
    errors = job.run(
        2, lambda _: raised(rg.init_dist, [], startup_timeout=1), [1], MASTER_ADDR="no..name"
    )
    all_are(errors, rg.StartupTimeout, "That name has no address")
