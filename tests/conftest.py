import os

import pytest

# Stock TCPStore looks up the name of every address; no query may leave the machine.
os.environ["RES_OPTIONS"] = "attempts:0"

pytest.register_assert_rewrite("harness", "checks")

import gpu  # noqa: E402
import harness  # noqa: E402
import torch  # noqa: E402

from rankgroups._extension import loader  # noqa: E402


def pytest_sessionstart():
    import rankgroups

    # Compiles if need be, outside any test's deadline.
    rankgroups.load_native()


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
        pytest.skip("torch has no GPU support")
    # Compiles if need be. It raises, so no test passes on the fallback by accident.
    loader.load_nccl()
    return None if gpu.REAL else gpu.build_stand_in(tmp_path_factory.mktemp("standin"))


@pytest.fixture
def gpu_job(tmp_path, stand_in):
    return gpu.GpuJob(tmp_path, stand_in)


@pytest.fixture(params=[pytest.param(value, marks=pytest.mark.timeout(900)) for value in "01"])
def nccl_class(request, stand_in):
    """The variable by which torch 2.14 and 2.15 choose. Each class has a module of its own."""
    env = {"TORCH_DIST_USE_NCCL2": request.param}
    # Compiles if need be, outside the ranks' deadline.
    result = harness.command("-m", "rankgroups", "build", "--nccl", timeout=400, **env)
    assert result.returncode == 0, result.stderr
    return env
