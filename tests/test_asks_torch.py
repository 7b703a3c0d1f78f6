"""A routed job takes from torch whatever a program can change there, and fails as torch would."""

import os
import pickle
import socket
import time
from datetime import timedelta

import harness
import pytest
import torch.distributed as dist
from checks import all_are, check_sum, raised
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


def outcome(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except Exception as error:
        return type(error)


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
