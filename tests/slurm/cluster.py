"""A real SLURM of three nodes, in namespaces that reach nothing else and end with it.

Run as a script, this file is the first process of those namespaces.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

NODES = ["node0", "node1", "node2"]
_ADDRESSES = {name: f"10.78.0.{number}" for number, name in enumerate(["login", *NODES], 1)}
_DEADLINE = 180


def _settings(folder):
    return {
        "ClusterName": "test",
        "SlurmctldHost": "login",
        "SlurmUser": "root",
        # A requeued job may not start while its old credential is valid.
        "AuthInfo": "socket=/run/munge,cred_expire=10",
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": "/run/spool-%n",
        "SlurmdPidFile": "/run/%n.pid",
        "SlurmctldPidFile": "/run/controller.pid",
        # There are no cgroups here, and fewer cores than the nodes claim.
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "SlurmdParameters": "config_overrides",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
        "MailProg": "/bin/true",
        "MessageTimeout": 60,
        "KillWait": 2,
        "NodeName": f"{','.join(NODES)} CPUs=8",
        "PartitionName": "all Nodes=ALL Default=YES",
    }


def _serve(folder):
    def run(command):
        subprocess.run(command.split(), check=True)

    def daemon(name, command):
        log = (folder / f"{name}.log").open("w")
        subprocess.Popen(command, stdout=log, stderr=log)

    run("mount -t tmpfs none /run")
    run(f"mount --bind {folder}/hosts /etc/hosts")
    socket.sethostname("login")
    run("ip link set lo up")
    run("ip link add switch up type bridge")
    run(f"ip address add {_ADDRESSES['login']}/24 dev switch")
    files = [f"--{kind}-file=/run/munge.{kind}" for kind in ("key", "pid", "seed")]
    Path("/run/munge.key").write_bytes(os.urandom(128))
    Path("/run/munge.key").chmod(0o600)
    daemon("munge", ["munged", "--foreground", "--force", "--socket=/run/munge", *files])
    while not os.path.exists("/run/munge"):
        time.sleep(0.05)
    daemon("controller", ["slurmctld", "-D"])
    for node in NODES:
        os.mkdir(f"/run/spool-{node}")
        run(f"ip netns add {node}")
        run(f"ip link add {node} up master switch type veth peer name eth0 netns {node}")
        run(f"ip -n {node} address add {_ADDRESSES[node]}/24 dev eth0")
        for link in ("lo", "eth0"):
            run(f"ip -n {node} link set {link} up")
        own = ["nsenter", f"--net=/run/netns/{node}", "unshare", "--uts"]
        daemon(node, [*own, "sh", "-c", f"hostname {node} && exec slurmd -D"])
    print("ready", flush=True)
    while True:
        os.wait()


def until(condition, describe):
    deadline = time.monotonic() + _DEADLINE
    while not (found := condition()):
        assert time.monotonic() < deadline, describe()
        time.sleep(0.3)
    return found


class Cluster:
    def __init__(self, folder):
        (folder / "state").mkdir()
        hosts = {"localhost": "127.0.0.1", **_ADDRESSES}
        (folder / "hosts").write_text("".join(f"{a} {name}\n" for name, a in hosts.items()))
        lines = [f"{key}={value}\n" for key, value in _settings(folder).items()]
        (folder / "slurm.conf").write_text("".join(lines))
        # SLURM 22.05 loads a cgroup plug-in even so, and that of version 2 needs systemd.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        self.folder, self.workplace = folder, folder
        self._env = os.environ | {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin",
            "OMP_NUM_THREADS": "1",
            "RES_OPTIONS": "attempts:0",
        }
        private = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        self._outer = subprocess.Popen(
            [*private, sys.executable, __file__, folder], env=self._env, stdout=subprocess.PIPE
        )

    def __enter__(self):
        assert self._outer.stdout.readline(), f"SLURM did not start; see {self.folder}"
        pid = self._outer.pid
        self._first = Path(f"/proc/{pid}/task/{pid}/children").read_text().strip()
        until(
            lambda: self.run("sinfo -h -t idle -o %D").stdout.strip() == str(len(NODES)),
            lambda: f"the nodes did not come up; see {self.folder}",
        )
        return self

    def __exit__(self, *_):
        os.kill(int(self._first), signal.SIGKILL)
        self._outer.communicate()

    def run(self, command):
        """On the login host. The result's ``stdout`` holds both streams."""
        inside = ["nsenter", "-t", self._first, "-n", "-m", "-u", "-p", f"--wd={self.workplace}"]
        return subprocess.run(
            [*inside, "bash", "-c", command],
            env=self._env,
            text=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=_DEADLINE,
        )

    def submit(self, arguments):
        result = self.run(f"sbatch --parsable --open-mode=append {arguments}")
        assert result.returncode == 0, result.stdout
        return int(result.stdout)

    def output(self, job):
        path = self.workplace / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def await_text(self, job, text):
        until(lambda: text in self.output(job), lambda: self.output(job))
        return self.output(job)

    def state(self, job):
        return self.run(f"squeue -h -t all -j {job} -o %T").stdout.strip()

    def finish(self, job, expected="COMPLETED"):
        ends = ("COMPLETED", "FAILED", "CANCELLED")
        until(lambda: self.state(job) in ends, lambda: self.output(job))
        assert self.state(job) == expected, self.output(job)
        return self.output(job)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
