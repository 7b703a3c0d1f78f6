"""Start-ups across hosts."""

import time

import pytest
from hosts import ADDRESSES, NAMES, SUMS, ip


@pytest.mark.parametrize("master", [NAMES[0], ADDRESSES[6][0]])
def test_two_torchruns_meet_on_the_address_that_routes_to_the_store(hosts, master):
    assert hosts.outcomes(hosts.torchrun(master), 4) == SUMS


def test_a_partition_is_named_on_both_sides(hosts):
    agents = hosts.torchrun(ADDRESSES[4][0], LAST="1", LIMIT="4")
    try:
        hosts.files("others-waiting", 1)
        hosts.partition()
        (hosts.folder / "resume").touch()
    finally:
        outcomes = hosts.outcomes(agents, 4)
    for near in outcomes[:2]:
        assert "ranks 2-3 on node-b" in near
    for far in outcomes[2:]:
        assert far.startswith("PeerFailed")
        assert "store at 10.77.0.1:29500" in far


def test_ranks_that_are_given_addresses_of_different_families_are_both_named(hosts):
    ranks = [hosts.rank(0, 0, 2, ADDRESSES[4][0], ROUTED="1")]
    ranks.append(hosts.rank(1, 1, 2, ADDRESSES[6][0], ROUTED="1"))
    for outcome in hosts.outcomes(ranks, 2):
        assert outcome.startswith("PlanMismatch")
        assert "rank 0 on node-a (10.77.0.1) uses IPv4 and rank 1 on node-b (fd77::2)" in outcome


@pytest.mark.parametrize("own", ["10.4.0.1", "127.0.1.1"])
def test_a_name_whose_ipv4_address_leads_nowhere_is_reached_over_ipv6(hosts, own):
    ip("-n", hosts.spaces[0], "address", "add", "10.4.0.1/32", "dev", "wire")
    for name, address in zip(NAMES, (own, "10.4.0.1"), strict=True):
        (hosts.folder / f"hosts-{name}").write_text(f"{address} left\n{ADDRESSES[6][0]} left\n")
    assert hosts.outcomes([hosts.rank(rank // 2, rank, 4, "left") for rank in range(4)], 4) == SUMS


def test_a_store_on_loopback_cannot_be_reached_from_another_host(hosts):
    ranks = [hosts.rank(0, 0, 2, "127.0.0.1", LIMIT="2"), hosts.rank(1, 1, 2, NAMES[0], LIMIT="2")]
    near, far = hosts.outcomes(ranks, 2)
    assert "rank 1: never arrived" in near
    assert "listens on loopback" in near
    assert "found no store at node-a:29500" in far


def test_a_second_rank_0_on_another_host_is_told_so(hosts):
    (hosts.folder / "ready-1").touch()
    (outcome,) = hosts.outcomes([hosts.rank(1, 0, 2, NAMES[0], LIMIT="2")], 1)
    assert "look for it at node-a" in outcome
    assert "two processes claim rank 0: give each its own rank" in outcome


def test_a_routed_rank_0_at_localhost_can_be_reached_as_torchs_can(hosts):
    masters = ["localhost", NAMES[0]]
    ranks = [hosts.rank(r // 2, r, 4, masters[r // 2], ROUTED="1") for r in range(4)]
    assert hosts.outcomes(ranks, 4) == SUMS


def test_a_name_that_is_published_late_is_waited_for(hosts):
    ranks = [hosts.rank(rank // 2, rank, 4, "master.svc") for rank in range(4)]
    hosts.files("ready-*", 4)
    time.sleep(1)
    for name in NAMES:
        with (hosts.folder / f"hosts-{name}").open("a") as file:
            file.write(f"{ADDRESSES[4][0]} master.svc\n")
    assert hosts.outcomes(ranks, 4) == SUMS


FORWARDER = """
import pathlib, socket, sys, threading
def forward(source, target):
    while data := source.recv(65536):
        target.sendall(data)
server = socket.create_server((sys.argv[2], 29500))
pathlib.Path(sys.argv[1], "forwarding").touch()
while True:
    near = server.accept()[0]
    try:
        far = socket.create_connection((sys.argv[3], 29500))
    except OSError:
        near.close()
        continue
    for ends in (near, far), (far, near):
        threading.Thread(target=forward, args=ends, daemon=True).start()
"""


def test_rank_0_may_be_known_by_an_address_that_only_forwards_to_it(hosts):
    """As a cloud's public address or a service's is."""
    service = hosts.spawn(1, "-c", FORWARDER, hosts.folder, ADDRESSES[4][1], ADDRESSES[4][0])
    hosts.files("forwarding", 1)
    ranks = [hosts.rank(rank // 2, rank, 4, ADDRESSES[4][1]) for rank in range(4)]
    assert hosts.outcomes([*ranks, service], 4) == SUMS


def test_a_tunnel_may_bring_the_store_to_each_hosts_loopback(hosts):
    for host, name in enumerate(NAMES):
        (hosts.folder / f"hosts-{name}").write_text(
            f"127.0.0.1 localhost\n{ADDRESSES[4][host]} {name}\n"
        )
    tunnel = hosts.spawn(1, "-c", FORWARDER, hosts.folder, "127.0.0.1", ADDRESSES[4][0])
    hosts.files("forwarding", 1)
    ranks = [
        hosts.rank(rank // 2, rank, 4, ["0.0.0.0", "127.0.0.1"][rank // 2]) for rank in range(4)
    ]
    assert hosts.outcomes([*ranks, tunnel], 4) == SUMS


NAME_SERVER = """
import pathlib, socket, sys
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("127.0.0.1", 53))
pathlib.Path(sys.argv[1], "listening-" + socket.gethostname()).touch()
server.recv(512)
pathlib.Path(sys.argv[1], "queried").touch()
"""


def test_start_up_sends_no_dns_query(hosts):
    servers = [hosts.spawn(host, "-c", NAME_SERVER, hosts.folder) for host in range(2)]
    hosts.files("listening-*", 2)
    # The resolver is on here, and can reach only those servers.
    ranks = [
        hosts.rank(rank // 2, rank, 4, NAMES[0], RES_OPTIONS="attempts:1") for rank in range(4)
    ]
    assert hosts.outcomes([*ranks, *servers], 4) == SUMS
    assert not (hosts.folder / "queried").exists()


def test_further_stores_are_on_gloos_interface(hosts):
    env = {"GLOO_SOCKET_IFNAME": "wire", "RANKGROUPS_RANKS_PER_STORE": "2", "SERVERS": "1"}
    ranks = [hosts.rank(0, rank, 4, "127.0.0.1", **env) for rank in range(4)]
    assert hosts.outcomes(ranks, 4) == [f"{sums} {[ADDRESSES[4][0]] * 2}" for sums in SUMS]
