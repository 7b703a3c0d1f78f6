"""Finding, compiling and refusing the C++ module. scripts/check_installs.py compiles for real."""

import os
import signal
import tempfile
import time
import warnings
from pathlib import Path

import harness
import programs
import pytest
from checks import all_are, check_groups, raised

import rankgroups as rg
from rankgroups._build import cache, loader, recipe

# Another flag makes another fingerprint, for which nothing has been compiled.
UNSEEN = {"RANKGROUPS_CXXFLAGS": "-DUNSEEN"}

COMPILER = """#!/bin/sh
echo run >> {folder}/runs
while [ -e {folder}/hold ]; do sleep 0.05; done
if [ -e {folder}/broken ]; then echo "all.cpp:1: error: out of luck" >&2; exit 1; fi
while [ "$1" != -o ]; do shift; done
cp {module} "$2"
"""


@pytest.fixture
def env(tmp_path):
    """A compiler that counts its runs, and hands out a copy of the real module."""
    compiler = tmp_path / "compiler"
    compiler.write_text(COMPILER.format(folder=tmp_path, module=rg.load_native().path))
    compiler.chmod(0o755)
    return {**UNSEEN, "CXX": str(compiler), "RANKGROUPS_CACHE_DIR": str(tmp_path / "cache")}


def obtain(_rank):
    return cache.obtain(loader.recipe_for("host"))


def await_a_run(folder):
    while not (folder / "runs").exists():
        time.sleep(0.05)


@pytest.mark.any_torch
@pytest.mark.parametrize("broken", [False, True])
def test_racing_ranks_compile_once(job, env, tmp_path, broken):
    def main(rank):
        harness.gather_ranks()
        try:
            return obtain(rank).name
        except recipe.BuildError as error:
            return str(error)

    for name in ["hold", *["broken"] * broken]:
        (tmp_path / name).touch()
    ranks = [job.start(main, rank, 8, **env) for rank in range(8)]
    await_a_run(tmp_path)
    time.sleep(1)
    (tmp_path / "hold").unlink()
    (outcome,) = set(harness.results(ranks))
    assert outcome.endswith("out of luck" if broken else ".so")
    assert (tmp_path / "runs").read_text() == "run\n"


@pytest.mark.any_torch
def test_a_killed_compile_leaves_no_lock_and_no_module(job, env, tmp_path):
    (tmp_path / "hold").touch()
    process = programs.start("-m", "rankgroups", "build", "--no-nccl", **env)
    await_a_run(tmp_path)
    os.killpg(process.pid, signal.SIGKILL)
    programs.finish(process)
    assert not list((tmp_path / "cache").glob("*.so"))
    (tmp_path / "hold").unlink()
    (path,) = job.run(1, obtain, **env)
    assert sorted((tmp_path / "cache").iterdir()) == [path.with_suffix(".lock"), path]


def test_an_unwritable_home_falls_back_to_a_private_folder(job, env, tmp_path):
    def main(rank):
        tempfile.tempdir = str(tmp_path)
        return obtain(rank)

    env.update(RANKGROUPS_CACHE_DIR="", XDG_CACHE_HOME="/proc/no-home")
    (path,) = job.run(1, main, **env)
    assert path.parent == tmp_path / f"rankgroups-{os.getuid()}"
    assert path.parent.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("mode", [0o777, 0o770])
def test_a_default_folder_that_others_can_write_to_is_never_loaded(job, env, tmp_path, mode):
    def main(rank):
        tempfile.tempdir = str(tmp_path)
        first = obtain(rank)
        first.parent.chmod(mode)
        return first, obtain(rank)

    env.update(RANKGROUPS_CACHE_DIR="", XDG_CACHE_HOME=str(tmp_path / "home"))
    ((first, second),) = job.run(1, main, **env)
    assert first.parent == tmp_path / "home/rankgroups"
    assert second.parent == tmp_path / f"rankgroups-{os.getuid()}"


@pytest.mark.parametrize(
    ("change", "cure"),
    [({"CXX": "no-such-c++"}, "install g++"), ({"RANKGROUPS_NO_COMPILE": "1"}, "rankgroups build")],
)
def test_without_a_module_auto_warns_once_and_native_raises(job, env, change, cure):
    def main(rank):
        loader._load.cache_clear()
        all_are([raised(rg.init_dist, [], engine="native")], rg.NativeUnavailable, cure)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                groups = rg.init_dist([(0,)])
        assert [cure in str(warning.message) for warning in caught] == [True]
        assert groups.engine == "torch"
        assert cure in groups.report.fallbacks[0]
        check_groups(groups)

    job.run(1, main, **{**env, **change})


def test_a_module_that_cannot_be_loaded_gets_a_cure_that_works(job, env):
    def main(rank):
        loader._load.cache_clear()
        (path := obtain(rank)).write_text("")
        all_are([raised(loader.load_host)], rg.NativeUnavailable, str(path), "delete it and run")
        path.unlink()
        assert obtain(rank).stat().st_size > 0

    job.run(1, main, **env, RANKGROUPS_NO_COMPILE="false")


def test_a_class_of_another_size_is_refused(tmp_path, monkeypatch):
    """The guard's header alone, over a class that torch has bound at another size."""
    (folder := tmp_path / "csrc/probe").mkdir(parents=True)
    (folder / "module.cpp").write_text("""
        #include <pybind11/pybind11.h>
        #include <c10/util/StringUtil.h>
        #include <c10/util/Type.h>
        #include "size_guard.h"
        namespace c10d { struct Store { char other[3]; }; }
        PYBIND11_MODULE(_probe, module) { rankgroups::require_same_sizes<c10d::Store>(); }
    """)
    guard = (harness.ROOT / "csrc/size_guard.h").read_text()
    (folder / "size_guard.h").write_text(guard)
    (folder / "torch_compat.h").write_text("namespace rankgroups { namespace py = pybind11; }")
    build = recipe.Recipe(
        "probe",
        recipe.Torch.installed(),
        folder.parent,
        ("probe",),
        (),
        loader.recipe_for("host").includes,
        (),
    )
    monkeypatch.setenv("RANKGROUPS_CXXFLAGS", "-O0")
    build.compile(tmp_path / "_probe.so")
    result = programs.run("-c", "import torch.distributed, _probe", PYTHONPATH=str(tmp_path))
    assert "ImportError: c10d::Store has" in result.stderr
    assert "but 3 by the headers used" in result.stderr


@pytest.mark.parametrize("where", ["the installation", "a chosen folder", "after a first use"])
def test_what_build_makes_is_for_every_user(job, env, tmp_path, where):
    def main(rank):
        os.umask(0o022)
        cache.SHARED = tmp_path / "modules"
        if where == "after a first use":
            obtain(rank)
        built = cache.install(loader.recipe_for("host"))
        os.environ.update(XDG_CACHE_HOME="/proc/other-user", RANKGROUPS_NO_COMPILE="1")
        assert obtain(rank) == built
        return built

    if where != "a chosen folder":
        env.update(RANKGROUPS_CACHE_DIR="", XDG_CACHE_HOME=str(tmp_path / "home"))
    (built,) = job.run(1, main, **env)
    assert built.parent.name == ("cache" if where == "a chosen folder" else "modules")
    assert [path.stat().st_mode & 0o066 for path in (built, built.parent)] == [0o044] * 2
    assert (tmp_path / "runs").read_text() == "run\n"


def test_a_folder_that_this_user_cannot_read_is_named(job, env):
    def main(rank):
        wanted = loader.recipe_for("host")
        with tempfile.TemporaryDirectory() as scratch:
            os.chmod(scratch, 0o777)
            (folder := Path(scratch, "closed")).mkdir(0)
            os.environ.update(RANKGROUPS_CACHE_DIR=str(folder), RANKGROUPS_NO_COMPILE="1")
            if os.getuid() == 0:
                # Access is checked by the real id, and torch's files are read by the other.
                os.setreuid(65534, 0)
            with pytest.raises(recipe.BuildError, match=r"may not read what is in .*chmod"):
                cache.obtain(wanted)

    job.run(1, main, **env)
