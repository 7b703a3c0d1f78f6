"""Runs Python programs to the interpreter's real exit, by a deadline.

Importing torch takes seconds, so a program is forked from a process that has done only that.
"""

import contextlib
import ctypes
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import types

import harness

# These take effect as the interpreter starts.
_NEED_A_NEW_INTERPRETER = {"PYTHONPATH", "RANKGROUPS_INSTALL", "LD_PRELOAD"}


class _Forked:
    """As much of ``subprocess.Popen`` as the tests use."""

    def __init__(self, arguments, env, enter):
        self.args, self.returncode = arguments, None
        self._folder = tempfile.TemporaryDirectory()
        place = self._folder.name, os.getcwd()
        main = lambda _: _become(arguments, env, *place, enter)  # noqa: E731
        self._rank = harness.Rank(main, "program", {}, harness.fork_server("preload_torch"))
        self.pid = self._rank.process.pid

    def terminate(self):
        self._rank.process.terminate()

    def kill(self):
        self._rank.process.kill()

    def wait(self, timeout):
        self.returncode = self._rank.exit_status(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout, stderr=self._read("2"))

    def communicate(self, timeout):
        self.wait(timeout)
        return self._read("1"), self._read("2")

    def _read(self, descriptor):
        with open(os.path.join(self._folder.name, descriptor), "a+") as file:
            file.seek(0)
            return file.read()


def _become(arguments, env, folder, cwd, enter):
    os.setsid()
    for descriptor in (1, 2):
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        os.dup2(os.open(os.path.join(folder, str(descriptor)), flags), descriptor)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    enter()
    status, (first, *others) = 0, arguments
    try:
        if first == "-c":
            sys.argv = ["-c", *others[1:]]
            sys.modules["__main__"] = main = types.ModuleType("__main__")
            exec(others[0], vars(main))
        elif first == "-m":
            sys.argv = others
            runpy.run_module(others[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            runpy.run_path(first, run_name="__main__")
    except SystemExit as exit:
        status = exit.code or 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = 1
    # This frame would keep the program's variables alive through the finalisation.
    main = None
    ctypes.pythonapi.Py_Exit(status)


def start(*arguments, fresh=None, enter=lambda: None, **env):
    """Python with these arguments. Unless it is `fresh`, or by default needs to be, it finds torch
    imported.
    """
    arguments, whole = list(map(str, arguments)), {**os.environ, "OMP_NUM_THREADS": "1", **env}
    if not (env.keys() & _NEED_A_NEW_INTERPRETER if fresh is None else fresh):
        return _Forked(arguments, whole, enter)
    return subprocess.Popen(
        [sys.executable, *arguments],
        env=whole,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(process, timeout=harness.DEADLINE):
    """Waits for it, and ends its whole process group."""
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        # torchrun puts its workers in sessions of their own, and ends them on SIGTERM.
        for number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(10)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run(*arguments, timeout=harness.DEADLINE, **options):
    return finish(start(*arguments, **options), timeout)


#: Has torchrun fork its workers, for a script that needs no interpreter of its own. torchrun then
#: waits for ever for a worker that calls `os._exit(0)`.
FORKING = ("--start-method=fork", "--run-path")


def torchrun(ranks, *arguments, **options):
    """The agent serves the store, at a name that only loopback has."""
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={harness.free_port()}"]
    return run(*launcher, *address, *arguments, **{"GLOO_SOCKET_IFNAME": "lo", **options})
