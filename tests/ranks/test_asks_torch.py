"""A routed job takes from torch whatever a program can change there, and fails as torch would."""

import os
import pickle
import socket
import threading
import time
from datetime import timedelta

import harness
import pytest
import torch
import torch.distributed as dist
from checks import SPLITS_ON_CPU, all_are, check_sum, raised
from observe import log_level, outcome
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import init_device_mesh

import rankgroups as rg
from rankgroups._torch import features


def beside_stock(size, program, **env):
    """What each rank returned, which must be the same with and without routing."""

    def run(routed):
        def main(rank):
            if routed:
                rg.install()
            return program(rank)

        with harness.Job() as job:
            return job.run(size, main, **env)

    stock = run(False)
    assert run(True) == stock
    return stock


def test_a_default_timeout_that_the_program_assigns_is_used():
    def program(rank):
        c10d.default_pg_timeout = timedelta(seconds=7200)
        dist.init_process_group("gloo")
        groups = [dist.group.WORLD, init_device_mesh("cpu", (2, 1)).get_group(0)]
        c10d.default_pg_timeout = timedelta(seconds=77)
        return [features.timeout_of(group).seconds for group in (*groups, dist.new_group())]

    assert beside_stock(2, program) == [[7200, 7200, 77]] * 2


def test_ranks_may_spell_one_backend_differently():
    def program(rank):
        dist.init_process_group(["gloo", "cpu:gloo", "GLOO"][rank])
        group = dist.new_group(backend=["cpu:gloo", None, "gloo"][rank])
        check_sum(None, range(3))
        check_sum(group, range(3))
        return dist.get_backend_config(group)

    beside_stock(3, program)


def test_groups_connect_over_several_interfaces():
    def program(rank):
        dist.init_process_group("gloo")
        for _ in range(20):
            group = dist.new_group(timeout=timedelta(seconds=30))
            # Collectives take the interfaces in turn.
            check_sum(group, range(4))
            check_sum(group, range(4))

    beside_stock(4, program, GLOO_SOCKET_IFNAME="lo,lo")


def test_odd_arguments_and_settings_end_as_on_stock():
    def program(rank):
        dist.init_process_group("gloo")
        seen = [outcome(dist.new_group, [0], backend="cpu:gloo:x")]
        seen.append(outcome(lambda: dist.new_group([0], timeout=timedelta.max) is None))
        os.environ["TORCH_DIST_INIT_BARRIER"] = "yes"
        seen.append(outcome(dist.new_group, [1]))
        return seen

    assert [own[2] for own in beside_stock(2, program)] == [ValueError] * 2


def test_a_taken_port_is_torchs_network_error():
    def program(rank):
        with socket.create_server(("", 0)) as taken:
            url = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
            with pytest.raises(dist.DistNetworkError):
                dist.init_process_group("gloo", url, rank=0, world_size=1)
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{harness.free_port()}", None, 1, 0)
        check_sum(None, [0])

    beside_stock(1, program, TORCHELASTIC_USE_AGENT_STORE="False")


def test_an_absent_rank_is_torchs_store_error_and_an_absent_store_its_network_error(job):
    def main(rank):
        rg.install()
        short = {"timeout": timedelta(seconds=1)}
        absent = raised(dist.init_process_group, "gloo", world_size=2, **short)
        url = f"tcp://127.0.0.1:{harness.free_port()}"
        no_store = raised(dist.init_process_group, "gloo", url, rank=1, world_size=2, **short)
        return absent, no_store, raised(rg.init_dist, [], world_size=2, **short)

    ((absent, no_store, ours),) = job.run(1, main)
    all_are([absent, no_store, pickle.loads(pickle.dumps(absent))], rg.StartupTimeout, "within 1 s")
    assert (isinstance(absent, dist.DistStoreError), absent.missing_ranks) == (True, [1])
    assert isinstance(no_store, dist.DistNetworkError)
    assert not isinstance(absent, dist.DistNetworkError)
    assert type(ours) is rg.StartupTimeout


def test_a_file_stores_folder_may_come_late_and_is_named_if_it_never_does(job, tmp_path):
    def main(rank):
        rg.install()
        url = f"file://{tmp_path}/never/store"
        error = raised(dist.init_process_group, "gloo", url, timedelta(seconds=1), 2, rank)
        if rank == 0:
            time.sleep(1)
            (tmp_path / "late").mkdir()
        dist.init_process_group("gloo", f"file://{tmp_path}/late/store", None, 2, rank)
        assert rg.routing_report().world.routed
        check_sum(None, (0, 1))
        return error

    all_are(job.run(2, main), rg.StartupTimeout, f"no folder for the store at {tmp_path}/never")


@pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="this torch cannot reconfigure")
@pytest.mark.parametrize("order", [(2, 1, 0), (0, 2)])
def test_a_new_group_after_a_reconfigure_has_the_present_ranks(job, order):
    def main(process):
        rg.install()
        store = harness.side_store()
        dist.init_process_group(
            "gloo", store=store, rank=process, world_size=3, enable_reconfigure=True
        )

        def regroup(turn, processes):
            store.set(f"{turn}/{process}", dist._get_reconfigure_handle())
            dist._reconfigure(turn, [store.get(f"{turn}/{p}").decode() for p in processes]).wait()

        regroup(1, range(3))
        check_sum(dist.new_group(), range(3))
        if process in order:
            regroup(2, order)
            group = dist.new_group([0, 1])
            assert isinstance(group, dist.ProcessGroup) == (process in order[:2])
            if process in order[:2]:
                check_sum(group, (0, 1))
        harness.gather_ranks()

    job.run(3, main)


@pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="this torch cannot reconfigure")
@pytest.mark.parametrize("connect", ["eager", "on_demand"])
def test_an_ordinary_group_and_world_can_be_reconfigured(connect):
    def regroup(group, turn, processes):
        store, process = harness.side_store(), int(os.environ["RANK"])
        store.set(f"{turn}/{process}", dist._get_reconfigure_handle(group))
        store.wait([f"{turn}/{p}" for p in range(6)])
        if process not in processes:
            return None
        handles = [store.get(f"{turn}/{p}").decode() for p in processes]
        dist._reconfigure(turn, handles, group).wait()
        received = torch.zeros(group.size())
        dist.all_to_all_single(received, received + process, group=group)
        return group.rank(), received.tolist()

    def program(process):
        dist.init_process_group("gloo")
        seen = [regroup(dist.new_group(), 1, (5, 0, 2, 3)), regroup(dist.group.WORLD, 2, (3, 0, 1))]
        if process in (3, 0, 1):
            pair, total = dist.new_group([0, 1]), torch.tensor([10**process])
            dist.all_reduce(total, group=pair)
            seen.append(total.item())
            if rg.routing_report().installed:
                for call in (rg.new_group, lambda: rg.init_dist([])):
                    assert "has been reconfigured; use torch" in str(raised(call))
        harness.gather_ranks()
        return seen

    seen = beside_stock(6, program, RANKGROUPS_CONNECT=connect)
    assert seen[0] == [(1, [5, 0, 2, 3]), (1, [3, 0, 1]), 1001]


@pytest.mark.skipif(not SPLITS_ON_CPU, reason="this torch splits only on a GPU")
def test_a_split_of_a_reconfigured_group_waits_for_no_rank_that_has_left():
    def program(rank):
        dist.init_process_group("gloo")
        group, handles, total = dist.new_group(), [None] * 3, torch.tensor([rank + 1])
        dist.all_gather_object(handles, dist._get_reconfigure_handle(group))
        if rank != 1:
            dist._reconfigure(1, handles[::2], group).wait()
            dist.all_reduce(total, group=dist.split_group(group, [[0, 1]]))
        dist.barrier()
        return total.item()

    assert beside_stock(3, program) == [4, 2, 4]


def test_a_default_group_that_is_set_aside_keeps_its_groups():
    def program(rank):
        dist.init_process_group("gloo")
        first, pair = dist.group.WORLD, dist.new_group([0, 1])
        dist.group.WORLD = None
        dist.init_process_group("gloo", store=harness.side_store(), rank=1 - rank, world_size=2)
        groups = first, pair, dist.group.WORLD, dist.new_group([0, 1])
        found = [c10d._resolve_process_group(group.group_name) is group for group in groups]
        for group in groups:
            dist.barrier(group)
        return found, [group.rank() for group in groups]

    assert beside_stock(2, program)[0] == ([True] * 4, [0, 0, 1, 1])


def test_a_device_that_a_plug_in_adds_to_gloo_later_is_served():
    def program(rank):
        dist.init_process_group("gloo")
        before = dist.new_group()
        dist.Backend.backend_capability["gloo"].append("xpu")
        return [dist.get_backend_config(group) for group in (before, dist.new_group())]

    before, after = beside_stock(2, program)[0]
    assert ("xpu" in before, "xpu" in after) == (False, True)


def test_stores_that_threads_open_at_once_leave_torchs_warnings_on(job):
    urls = [f"tcp://127.0.0.1:{harness.free_port()}" for _ in range(16)]

    def main(rank):
        def connect(url):
            rg.connect_group(url, url, rank=rank, world_size=2, backend="gloo")

        before = log_level()
        threads = [threading.Thread(target=connect, args=[url]) for url in urls]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
        harness.gather_ranks()
        return len(c10d._world.pg_names), log_level() - before

    assert job.run(2, main) == [(len(urls), 0)] * 2


def test_a_description_may_be_larger_than_the_store_takes():
    def program(rank):
        dist.init_process_group("gloo")
        makers = [dist.new_group, rg.new_group if rg.routing_report().installed else dist.new_group]
        for make in makers:
            # A late member has the others describe the call in the store.
            time.sleep(2.5 * rank)
            check_sum(group := make(group_desc="d" * 9_000_000), (0, 1))
            assert len(group.group_desc) == 9_000_000
        check_sum(dist.new_group(), (0, 1))

    beside_stock(2, program)


def test_with_gloos_lazy_init_a_member_may_come_later_than_the_timeout():
    def program(rank):
        dist.init_process_group("gloo")
        time.sleep(3 * rank)
        dist.new_group(timeout=timedelta(seconds=1))
        check_sum(None, (0, 1))

    beside_stock(2, program, TORCH_GLOO_LAZY_INIT="1")
