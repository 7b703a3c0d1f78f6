import os

import pytest

# Stock TCPStore looks up the name of every address; no query may leave the machine.
os.environ["RES_OPTIONS"] = "attempts:0"

pytest.register_assert_rewrite("harness", "checks")

import harness  # noqa: E402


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
