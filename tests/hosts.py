"""Several hosts, as network namespaces joined by a veth pair. They reach nothing else."""

import ctypes
import functools
import os
import shutil
import socket
import subprocess
import time

import harness
import programs
import pytest

# CLONE_NEWUTS and CLONE_NEWNS
_NEW_NAME_AND_MOUNTS = 0x0402_0000

NAMES = ["node-a", "node-b"]
ADDRESSES = {4: ["10.77.0.1", "10.77.0.2"], 6: ["fd77::1", "fd77::2"]}

WORKER = """
import os, pathlib, sys, time, torch, rankgroups as rg
rank, folder = int(os.environ["RANK"]), pathlib.Path(sys.argv[1])
rg.load_native()
(folder / f"ready-{rank}").touch()
while len(list(folder.glob("ready-*"))) < int(os.environ["WORLD_SIZE"]):
    time.sleep(0.01)
if os.environ.get("LAST") == str(rank):
    store = torch.distributed.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store.wait(["rankgroups/status/0", "rankgroups/status/2", "rankgroups/status/3"])
    (folder / "others-waiting").touch()
    while not (folder / "resume").exists():
        time.sleep(0.01)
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
    if "SERVERS" in os.environ:
        from rankgroups._calls.world import current
        outcome += f" {[address for _, address, _ in current().session.servers()]}"
except rg.Error as error:
    outcome = f"{type(error).__name__}: {error}"
(folder / f"outcome-{rank}").write_text(outcome)
"""

SUMS = ["101 1111", "1010 1111"] * 2


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True)


def _enter(space, host_name, files_in_etc):
    libc = ctypes.CDLL(None)
    with open(f"/run/netns/{space}") as namespace:
        assert libc.setns(namespace.fileno(), 0) == 0
    assert libc.unshare(_NEW_NAME_AND_MOUNTS) == 0
    socket.sethostname(host_name)
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    for name, path in files_in_etc.items():
        subprocess.run(["mount", "--bind", path, f"/etc/{name}"], check=True)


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
        paths = {name: self.folder / f"{name}-{own}" for name in files}
        for name, text in files.items():
            if not paths[name].exists():
                paths[name].write_text(text)
        enter = functools.partial(_enter, self.spaces[host], own, paths)
        return programs.start(*arguments, enter=enter, **env)

    def torchrun(self, master, **env):
        place = [
            "--nnodes=2",
            "--nproc-per-node=2",
            f"--master-addr={master}",
            "--master-port=29500",
        ]
        worker = [*programs.FORKING, self.folder / "worker.py", self.folder]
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
                print(programs.finish(process).stderr)


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    if not shutil.which("ip"):
        harness.unavailable("network namespaces need iproute2")
    hosts, made = Hosts(tmp_path), []
    try:
        for space in hosts.spaces:
            try:
                ip("netns", "add", space)
            except subprocess.CalledProcessError as error:
                if "not permitted" not in error.stderr and "denied" not in error.stderr:
                    raise
                harness.unavailable(f"network namespaces are not permitted: {error.stderr.strip()}")
            made.append(space)
        hosts.connect()
        yield hosts
    finally:
        for space in made:
            ip("netns", "delete", space)
