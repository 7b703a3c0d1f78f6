import fcntl
import os
from pathlib import Path

import pytest

# Stock TCPStore looks up the name of every address; no query may leave the machine.
os.environ["RES_OPTIONS"] = "attempts:0"

pytest.register_assert_rewrite("harness", "checks", "hosts")

import gpu  # noqa: E402
import harness  # noqa: E402
import programs  # noqa: E402
import torch  # noqa: E402
from hosts import hosts  # noqa: E402, F401

from rankgroups._build import loader  # noqa: E402
from rankgroups._torch import nccl_features  # noqa: E402


def pytest_sessionstart():
    import rankgroups

    # Compiles if need be, outside any test's deadline.
    rankgroups.load_native()


def pytest_itemcollected(item):
    if "stand_in" in item.fixturenames:
        item.add_marker("nccl")


@pytest.fixture
def job():
    with harness.Job() as job:
        yield job


@pytest.fixture(params=["native", "torch"])
def engine(request):
    return request.param


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    if not (torch.version.cuda or (gpu.REAL and torch.version.hip)):
        harness.unavailable("torch has no GPU support")
    # Compiles if need be. It raises, so no test passes on the fallback by accident.
    loader.load_nccl()
    if gpu.REAL:
        return None
    own = tmp_path_factory.getbasetemp()
    # pytest-xdist's workers share the folder above theirs, and one of them compiles.
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "standin"
    folder.mkdir(exist_ok=True)
    with (folder / "built").open("a+") as built:
        fcntl.flock(built, fcntl.LOCK_EX)
        built.seek(0)
        if not (library := built.read()):
            built.write(library := str(gpu.build_stand_in(folder)))
    return Path(library)


@pytest.fixture
def gpu_job(tmp_path, stand_in):
    return gpu.GpuJob(tmp_path, stand_in)


def pytest_generate_tests(metafunc):
    if "nccl_class" in metafunc.fixturenames:
        classes = {"0": "ProcessGroupNCCL", "1": "nccl2"}
        # 2.14 and 2.15 have both, and choose by a variable.
        both = (2, 14) <= tuple(map(int, torch.__version__.split(".")[:2])) <= (2, 15)
        values = list(classes) if both else ["1" if nccl_features.uses_nccl2() else "0"]
        timeout = metafunc.definition.get_closest_marker("timeout")
        marks = pytest.mark.timeout(600 + (timeout.args[0] if timeout else 300))
        params = [pytest.param(value, marks=marks, id=classes[value]) for value in values]
        metafunc.parametrize("nccl_class", params, indirect=True, scope="session")


@pytest.fixture(scope="session")
def nccl_class(request, stand_in):
    """The variable, if any, that chooses one of this torch's classes. Each has its own module."""
    env = {"TORCH_DIST_USE_NCCL2": request.param}
    if nccl_features.uses_nccl2() == (request.param == "1"):
        return {}
    # Compiles if need be, outside the ranks' deadline.
    result = programs.run("-m", "rankgroups", "build", "--nccl", timeout=400, **env)
    assert result.returncode == 0, result.stderr
    return env
