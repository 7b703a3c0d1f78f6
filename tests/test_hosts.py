"""Several hosts, as network namespaces joined by a veth pair. They reach nothing else."""

import os
import shutil
import subprocess
import sys
import time

import harness
import pytest

NAMES = ["node-a", "node-b"]
ADDRESSES = {4: ["10.77.0.1", "10.77.0.2"], 6: ["fd77::1", "fd77::2"]}

WORKER = """
import os, pathlib, sys, time, torch, rankgroups as rg
rank, folder = int(os.environ["RANK"]), pathlib.Path(sys.argv[1])
rg.load_native()
(folder / f"ready-{rank}").touch()
while len(list(folder.glob("ready-*"))) < int(os.environ["WORLD_SIZE"]):
    time.sleep(0.01)
if str(rank) in os.environ.get("PAUSE", ""):
    from rankgroups._runtime.engines.native import NativeEngine
    connect = NativeEngine.connect
    def paused(*arguments):
        (folder / f"paused-{rank}").touch()
        while not (folder / "resume").exists():
            time.sleep(0.01)
        connect(*arguments)
    NativeEngine.connect = paused
try:
    layout = [range(first, int(os.environ["WORLD_SIZE"]), 2) for first in (0, 1)]
    os.environ["RANKGROUPS_STARTUP_TIMEOUT"] = os.environ.get("LIMIT", "30")
    if "ROUTED" in os.environ:
        rg.install()
        torch.distributed.init_process_group("gloo")
    (group,) = rg.init_dist(layout)
    everyone = torch.tensor([10**rank])
    torch.distributed.all_reduce(everyone)
    outcome = f"{group.all_reduce(torch.tensor([10**rank])).item()} {everyone.item()}"
except rg.Error as error:
    outcome = f"{type(error).__name__}: {error}"
(folder / f"outcome-{rank}").write_text(outcome)
"""

SUMS = ["101 1111", "1010 1111"] * 2


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True)


class Hosts:
    def __init__(self, folder):
        self.folder = folder
        self.spaces = [f"rankgroups-{os.getpid()}-{name}" for name in NAMES]
        (folder / "worker.py").write_text(WORKER)

    def connect(self):
        first, second = self.spaces
        ip("-n", first, "link", "add", "wire", "type", "veth", "peer", "wire", "netns", second)
        for host, space in enumerate(self.spaces):
            ip("-n", space, "address", "add", f"{ADDRESSES[4][host]}/24", "dev", "wire")
            ip("-n", space, "address", "add", f"{ADDRESSES[6][host]}/64", "dev", "wire", "nodad")
            ip("-n", space, "link", "set", "lo", "up")
            ip("-n", space, "link", "set", "wire", "up")

    def partition(self):
        ip("-n", self.spaces[1], "link", "set", "wire", "down")

    def spawn(self, host, *arguments, **env):
        """As on Debian, a host's own name resolves to 127.0.1.1. Its name server is on loopback."""
        own, peer = NAMES[host], f"{ADDRESSES[4][1 - host]} {NAMES[1 - host]}"
        files = {
            "hosts": f"127.0.0.1 localhost\n127.0.1.1 {own}\n{peer}\n",
            "resolv.conf": "nameserver 127.0.0.1\n",
        }
        steps = [f"hostname {own}"]
        for name, text in files.items():
            if not (path := self.folder / f"{name}-{own}").exists():
                path.write_text(text)
            steps.append(f"mount --bind {path} /etc/{name}")
        enter = ["ip", "netns", "exec", self.spaces[host], "unshare", "--uts", "--mount"]
        script = " && ".join([*steps, 'exec "$@"'])
        return harness.spawn([*enter, "sh", "-c", script, "sh", sys.executable, *arguments], **env)

    def torchrun(self, master, **env):
        place = [
            "--nnodes=2",
            "--nproc-per-node=2",
            f"--master-addr={master}",
            "--master-port=29500",
        ]
        worker = [self.folder / "worker.py", self.folder]
        return [
            self.spawn(
                host, "-m", "torch.distributed.run", *place, f"--node-rank={host}", *worker, **env
            )
            for host in range(2)
        ]

    def rank(self, host, rank, world_size, master, **env):
        place = {"RANK": str(rank), "WORLD_SIZE": str(world_size), "MASTER_PORT": "29500"}
        return self.spawn(
            host, self.folder / "worker.py", self.folder, MASTER_ADDR=master, **place, **env
        )

    def files(self, pattern, count):
        deadline = time.monotonic() + harness.DEADLINE
        while len(found := sorted(self.folder.glob(pattern))) < count:
            assert time.monotonic() < deadline, f"only {found} appeared"
            time.sleep(0.05)
        time.sleep(0.05)
        return [path.read_text() for path in found]

    def outcomes(self, processes, count):
        try:
            return self.files("outcome-*", count)
        finally:
            for process in processes:
                # An agent ends its workers on SIGTERM, but hangs itself if it is cut off.
                process.terminate()
            time.sleep(0.5)
            for process in processes:
                process.kill()
                print(harness.finish(process).stderr)


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    if not shutil.which("ip"):
        pytest.skip("network namespaces need iproute2")
    hosts, made = Hosts(tmp_path), []
    try:
        for space in hosts.spaces:
            try:
                ip("netns", "add", space)
            except subprocess.CalledProcessError as error:
                if "not permitted" not in error.stderr and "denied" not in error.stderr:
                    raise
                pytest.skip(f"network namespaces are not permitted: {error.stderr.strip()}")
            made.append(space)
        hosts.connect()
        yield hosts
    finally:
        for space in made:
            ip("netns", "delete", space)


@pytest.mark.parametrize("master", [NAMES[0], ADDRESSES[6][0]])
def test_two_torchruns_meet_on_the_address_that_routes_to_the_store(hosts, master):
    assert hosts.outcomes(hosts.torchrun(master), 4) == SUMS


def test_a_partition_is_named_on_both_sides(hosts):
    agents = hosts.torchrun(ADDRESSES[4][0], PAUSE="23", LIMIT="4")
    try:
        hosts.files("paused-*", 2)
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


def test_a_store_that_opens_between_two_probes_is_taken_at_its_first_address(monkeypatch):
    from rankgroups._core import Clock
    from rankgroups._runtime.store import dial, network

    answers = [None, None, ConnectionRefusedError()]

    def probe(*_):
        if error := answers.pop():
            raise error

    monkeypatch.setattr(network, "probe", probe)
    assert dial.first_listening(["127.0.0.1", "::1"], 29500, Clock(1)) == "127.0.0.1"


def test_a_store_on_loopback_cannot_be_reached_from_another_host(hosts):
    ranks = [hosts.rank(0, 0, 2, "127.0.0.1", LIMIT="2"), hosts.rank(1, 1, 2, NAMES[0], LIMIT="2")]
    near, far = hosts.outcomes(ranks, 2)
    assert "rank 1: never arrived" in near
    assert "listens on loopback" in near
    assert "found no store at node-a:29500" in far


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
