"""With TLS on the job's store, nothing of ours answers without it."""

import os
from datetime import timedelta

import harness
import programs
import pytest
import torch.distributed as dist
from checks import check_sum, raised

import rankgroups as rg
from rankgroups._calls import world
from rankgroups._torch import features

pytestmark = pytest.mark.skipif(not features.store_has_tls(), reason="this torch has no TLS store")

VARIABLE = "TORCH_TCPSTORE_TLS_PSK"


@pytest.fixture
def key():
    return os.urandom(32).hex()


def assert_refuses_strangers(address, port):
    for key in ("", "x" * 32):
        with pytest.raises(dist.DistStoreError, match="TLS"):
            dist.TCPStore(address, port, timeout=timedelta(seconds=30), tls_psk=key)


@pytest.mark.parametrize("given_by", ["argument", "variable"])
def test_no_store_of_a_protected_job_answers_without_its_key(job, key, given_by):
    port = harness.free_port()

    def main(rank):
        if given_by == "argument":
            store = dist.TCPStore("127.0.0.1", port, None, rank == 0, tls_psk=key)
            rg.init_dist([], store=store)
        else:
            os.environ[VARIABLE] = key
            rg.init_dist([], f"tcp://127.0.0.1:{port}")
        for _ in range(4):
            check_sum(rg.new_group(), range(4))
        servers = world.current().session.servers()
        assert [server[0] for server in servers] == ([] if given_by == "argument" else [1, 3])
        for place in [("127.0.0.1", port), *(each[1:] for each in servers)]:
            assert_refuses_strangers(*place)
        dist.barrier()

    job.run(4, main, RANKGROUPS_RANKS_PER_STORE="2")


@pytest.mark.parametrize("way", ["variable", "store", "no check-in"])
def test_a_group_between_jobs_meets_under_tls(job, key, way):
    port = harness.free_port()

    def main(rank):
        if way == "store":
            place = {"store": dist.TCPStore("127.0.0.1", port, None, rank == 0, tls_psk=key)}
        else:
            os.environ[VARIABLE] = key
            place = {"init_method": f"tcp://127.0.0.1:{port}", "check_in": way == "variable"}
        group = rg.connect_group("weights", rank=rank, world_size=2, backend="gloo", **place)
        assert_refuses_strangers("127.0.0.1", port)
        dist.barrier(group)

    job.run(2, main)


@pytest.mark.parametrize("wrong", ["", "j" * 48], ids=["none", "another"])
def test_a_wrong_key_is_reported_at_once_and_blames_nobody(job, key, wrong):
    with_tls = dist.TCPStore("127.0.0.1", 0, None, True, tls_psk=key)
    url, place = f"tcp://127.0.0.1:{with_tls.port}", {"rank": 1, "world_size": 2}

    def main(rank):
        rg.install()
        return [
            raised(dist.init_process_group, "gloo", url, **place),
            raised(rg.init_dist, [], url, **place),
            raised(rg.connect_group, "weights", url, backend="gloo", **place),
        ]

    (errors,) = job.run(1, main, **{VARIABLE: wrong})
    assert isinstance(errors[0], dist.DistStoreError)
    for error in errors:
        assert f"rank 1 cannot use the store at 127.0.0.1:{with_tls.port}" in str(error)
        assert ("TLS" in str(error), "rank 0" in str(error)) == (True, False)


def test_status_needs_the_jobs_key(job, key):
    store = dist.TCPStore("127.0.0.1", 0, None, True, tls_psk=key)
    job.env.update({"MASTER_PORT": str(store.port), VARIABLE: key})
    job.run(2, lambda rank: rg.init_dist([]).engine)

    def status(**env):
        return programs.run("-m", "rankgroups", "status", f"127.0.0.1:{store.port}", **env)

    assert "done" in status(**{VARIABLE: key}).stdout
    refused = status()
    assert refused.returncode == 1
    assert "Set the job's TORCH_TCPSTORE_TLS_* variables" in refused.stderr
