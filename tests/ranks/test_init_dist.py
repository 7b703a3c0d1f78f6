"""init_dist on real gloo ranks."""

import os
import socket
import time
from datetime import timedelta

import harness
import programs
import pytest
import torch
import torch.distributed as dist
from checks import KEEPS_ORDER, check_groups, check_sum, footprint, raised

import rankgroups as rg
from rankgroups._tools.bench.relay import relay

SQUARE = [(0, 1), (0, 2), (1, 3), (2, 3)]


@pytest.mark.parametrize(("sp", "tp"), [(2, 2), (2, 1), (1, 2), (4, 1), (2, 4), (4, 2)])
def test_a_mesh_joins_its_rows_and_columns(job, engine, sp, tp):
    def main(rank):
        groups = rg.init_dist(rg.Mesh(sp=sp, tp=tp), engine=engine)
        assert groups.engine == engine
        row, column = divmod(rank, tp)
        assert groups["tp"].group_members == [row * tp + i for i in range(tp)]
        assert groups["sp"].group_members == [column + i * tp for i in range(sp)]
        assert (groups["sp"].rank, groups["tp"].rank) == (row, column)
        assert all(group.cpu_group is not group.device_group for group in groups)
        check_groups(groups)

    job.run(sp * tp, main)


def test_ranks_that_infer_a_size_agree_with_those_that_write_it(job, engine):
    meshes = [rg.Mesh(dp=-1, tp=2), rg.Mesh(dp=2, tp=2), rg.Mesh(dp=2, tp=-1)]
    meshes.append(rg.Mesh(range(4), dp=-1, tp=2))

    def main(rank):
        groups = rg.init_dist(meshes[rank], engine=engine)
        assert groups["dp"].group_members == [rank % 2, rank % 2 + 2]
        check_groups(groups)
        adopted = rg.init_dist(rg.Mesh(all=-1), engine=engine)
        assert adopted["all"].group_members == [0, 1, 2, 3]
        check_groups(adopted)

    job.run(4, main)


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("layout", [[(0, 1), (0, 1, 2, 3)], [(0, 1, 2), (0, 3), (1, 2, 3)], []])
def test_irregular_layouts(job, engine, layout, mixed):
    def main(rank):
        groups = rg.init_dist(layout[:: (-1) ** rank], engine=engine, mixed=mixed)
        assert {tuple(g.group_members) for g in groups} == {t for t in layout if rank in t}
        assert all((group.cpu_group is group.device_group) == mixed for group in groups)
        check_groups(groups)

    job.run(4, main)


def test_members_agree_on_our_names_and_not_on_torchs(job):
    def torchs(rank):
        # The fake backend connects to nobody, so the names can be read without the hang.
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", rank=rank, world_size=4, store=FakeStore())
        made = {t: dist.new_group(t, use_local_synchronization=True) for t in SQUARE}
        return {t: made[t].group_name for t in SQUARE if rank in t}

    def ours(rank):
        groups = rg.init_dist(SQUARE)
        names = {tuple(g.group_members): g.device_group.group_name for g in groups}
        assert names == {group.ranks: group.name for group in rg.plan(SQUARE, rank, 4).groups}
        dist.barrier()
        return names

    def disputed(names):
        return [t for t in SQUARE if names[t[0]][t] != names[t[1]][t]]

    assert disputed(job.run(4, torchs)) == [(0, 2), (1, 3)]
    assert disputed(job.run(4, ours)) == []


def test_the_world_is_like_torchs(job, engine):
    def main(rank):
        rg.init_dist([(0, 1)] if engine == "native" else [], engine=engine)
        assert (dist.group.WORLD.group_name, dist.get_backend()) == ("0", "gloo")
        assert dist.get_pg_count() == 1
        theirs = dist.new_group([1, 2])
        if rank > 0:
            assert theirs.group_name == "1"
            check_sum(theirs, (1, 2))
        dist.barrier()
        dist.destroy_process_group()

    job.run(3, main)


def test_the_order_inside_a_tuple_is_kept(job, engine):
    def main(rank):
        if engine == "torch" and not KEEPS_ORDER:
            assert "(1, 0) is not in ascending order" in str(
                raised(rg.init_dist, [(1, 0)], engine=engine)
            )
            return
        group = rg.init_dist([(1, 0)], engine=engine)[(1, 0)]
        assert group.rank == dist.get_rank(group.device_group) == 1 - rank
        assert group.all_gather(torch.tensor([rank])).tolist() == [1, 0]

    job.run(2, main)


def test_groups_are_found_by_label_or_tuple(job, engine):
    def main(rank):
        layout = rg.Layout(
            tp=(0, 1), sp=(0, 1), pair=[(0, 1), (0, 2)], host_only={"log": (0, 1, 2)}
        )
        groups = rg.init_dist(layout, engine=engine)
        with pytest.raises(KeyError, match=r"no group .*dp"):
            groups["dp"]
        if rank == 0:
            assert groups["tp"].device_group is not groups["sp"].device_group
            assert groups[0, 2] is groups[[0, 2]]
            assert "index by label" in str(raised(groups.__getitem__, (0, 1)))
            assert "index by tuple" in str(raised(groups.__getitem__, "pair"))
        assert ("tp" in groups) == (rank < 2)
        assert "host-only" in str(raised(getattr, groups["log"], "device_group"))
        assert groups["log"].all_reduce(torch.ones(1)).item() == 3

    job.run(3, main)


def test_a_one_rank_group_is_built_on_first_access(job):
    def main(rank):
        groups = rg.init_dist(rg.Mesh(dp=2, tp=1))
        threads, _ = footprint()
        assert groups["tp"].all_reduce(torch.ones(1)).item() == 1
        assert footprint()[0] == threads
        if rank == 0:
            handle = groups["tp"].device_group
            assert handle is groups["tp"].device_group
            assert handle.group_name == rg.group_name([0], 0)
            check_sum(handle, [0])
        dist.barrier()

    job.run(2, main)


@pytest.mark.parametrize("stock_world", [False, True])
def test_further_calls_adopt_the_world(job, engine, stock_world):
    def main(rank):
        if stock_world:
            dist.init_process_group("gloo")
        first = rg.init_dist(rg.Mesh(sp=2, tp=2), engine=engine)
        with rg.init_dist(rg.Mesh(a=2, b=2), engine=engine) as second:
            check_groups(second)
        assert "destroyed" in str(raised(getattr, second["b"], "device_group"))
        third = rg.init_dist(rg.Mesh(a=2, b=2), engine=engine)
        if engine == "native":
            assert third["b"].device_group.group_name == rg.group_name(third["b"].group_members, 4)
        for name, value in [("rank", rank + 1), ("world_size", 5)]:
            assert f"{name}={value} conflicts" in str(raised(rg.init_dist, [], **{name: value}))
        if not stock_world:
            assert "device=cuda:0 conflicts" in str(raised(rg.init_dist, [], device="cuda:0"))
        check_groups(first)
        check_groups(third)
        first.destroy()
        assert dist.is_initialized() == stock_world

    job.run(4, main)


def test_the_torch_engine_refuses_uneven_group_counts(job):
    def main(rank):
        dist.init_process_group("gloo")
        if rank == 0:
            dist.new_group([0], use_local_synchronization=True)
        return raised(rg.init_dist, [(0, 1)], engine="torch")

    for error in job.run(2, main):
        assert isinstance(error, rg.PlanMismatch)
        assert "torch's groups=" in str(error)


def test_dropping_the_result_destroys_nothing(job):
    def main(rank):
        handle = rg.init_dist([(0, 1)])[0, 1].device_group
        footprint()
        check_sum(handle, (0, 1))

    job.run(2, main)


@pytest.mark.parametrize(
    "method",
    [
        "tcp://127.0.0.1:{port}",
        "tcp://localhost:{port}",
        "tcp://[::1]:{port}",
        "file://{path}",
        "store",
    ],
)
def test_each_way_to_meet(job, engine, method, tmp_path):
    url = method.format(port=harness.free_port(), path=tmp_path / "store")

    def main(rank):
        # Rank 0 is late, so the others have to wait for its server.
        time.sleep(0.3 * (rank == 0))
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        if engine == "native" and url.startswith("tcp"):
            del os.environ["GLOO_SOCKET_IFNAME"]
        where = {"init_method": url}
        if url == "store":
            where = {"store": dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))}
        check_groups(rg.init_dist([(1, 2)], rank=rank, world_size=3, engine=engine, **where))

    job.run(3, main)


def test_a_world_of_one(job, engine):
    job.run(
        1,
        lambda rank: check_groups(
            rg.init_dist(rg.Mesh(tp=1), engine=engine, store=dist.HashStore())
        ),
    )


def test_a_store_on_loopback_listens_nowhere_else(job, engine):
    def main(rank):
        rg.init_dist([], engine=engine)
        port = int(os.environ["MASTER_PORT"])
        socket.create_connection(("127.0.0.1", port)).close()
        for other in ("127.0.0.2", "::1"):
            with pytest.raises(ConnectionRefusedError):
                socket.create_connection((other, port))

    job.let_rank_0_serve()
    job.run(1, main)


def test_timeouts_reach_the_backends(job, engine):
    def main(rank):
        groups = rg.init_dist([(0, 1)], timeout=77, startup_timeout=30, engine=engine)
        backend = groups[0, 1].device_group._get_backend(torch.device("cpu"))
        assert backend.options._timeout == timedelta(seconds=77)
        dist.barrier()

    job.run(2, main)


@pytest.mark.parametrize(("share_device", "loops"), [(True, 1), (False, 5)])
def test_eager_groups_share_one_io_thread(job, share_device, loops):
    def main(rank):
        before, _ = footprint()
        groups = rg.init_dist(rg.Mesh(sp=2, tp=2), share_device=share_device)
        check_groups(groups)
        return footprint()[0] - before

    assert job.run(4, main) == [5 + loops] * 4


@pytest.mark.parametrize("connect", ["eager", "on_demand"])
@pytest.mark.parametrize(
    "env",
    [
        {"GLOO_SOCKET_IFNAME": "lo,lo"},
        {"GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER": "1"},
        {"GLOO_ENABLE_STORE_V2_API": "1"},
    ],
)
def test_gloos_own_settings_are_honoured(job, env, connect):
    def main(rank):
        before, _ = footprint()
        groups = rg.init_dist(rg.Mesh(sp=2, tp=2), connect=connect)
        threads = footprint()[0] - before
        # Successive collectives take turns on the interfaces.
        check_groups(groups)
        check_groups(groups)
        options = groups["tp"].device_group._get_backend(torch.device("cpu")).options
        assert {group.connection for group in groups.report.groups} == {connect}
        return threads, len(options._devices), options._threads

    # Five groups have a worker each. Each device has a thread: per interface, one for eager
    # groups to share, or one each where gloo tells peers apart by rank.
    interfaces = len(env.get("GLOO_SOCKET_IFNAME", "lo").split(","))
    devices = (5 if "GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER" in env else 1) + 5 * (connect != "eager")
    assert job.run(4, main, **env) == [(5 + devices * interfaces, interfaces, 2 * interfaces)] * 4


def test_the_report_says_what_was_built(job):
    report = job.run(2, lambda rank: rg.init_dist(rg.Mesh(tp=2)).report)[1]
    assert (report.engine, report.rank, report.device, report.fallbacks) == ("native", 1, "cpu", ())
    assert [(g.description, g.name, g.constructor) for g in report.groups] == [
        ("default_pg", "0", "c++"),
        ("tp", rg.group_name((0, 1), 0), "c++"),
        ("tp:cpu", rg.group_name((0, 1), 1), "c++"),
    ]
    assert {"store", "check-in", "connect", "commit"} <= set(report.phases)
    assert rg.group_name((0, 1), 1) in str(report)


def test_load_native_starts_no_thread():
    program = (
        "import os, torch, rankgroups as rg; count = lambda: len(os.listdir('/proc/self/task'));"
        "before = count(); build = rg.load_native(); assert count() == before;"
        "assert build.torch_version == torch.__version__ and os.path.exists(build.path)"
    )
    result = programs.run("-c", program)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("axes", [{"tp": 4}, {"dp": 4, "pp": 4, "tp": 4}])
def test_store_round_trips_follow_neither_ranks_nor_groups(job, axes):
    mesh = rg.Mesh(**axes)
    size, port = rg.Layout(mesh).smallest_world, job.store.port

    def main(rank):
        # All start together: a rank that is kept waiting for seconds looks around, which counts.
        harness.gather_ranks()
        groups = rg.init_dist(mesh, engine="native")
        assert groups.report.groups[0].connection == ("on_demand" if size > 16 else "eager")
        check_groups(groups)

    with relay(port, size) as counter:
        ports = map(str, counter.ports)
        harness.results([job.start(main, r, size, MASTER_PORT=p) for r, p in enumerate(ports)])
        trips = counter.round_trips()
    assert 8 <= min(trips) <= max(trips) <= 24
