"""Bad arguments to init_dist raise before any connection."""

import socket
from datetime import timedelta

import pytest
import torch.distributed as dist

import rankgroups as rg


@pytest.fixture
def untouched_store(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        place = {"RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"}
        for name, value in {**place, "MASTER_PORT": listener.getsockname()[1]}.items():
            monkeypatch.setenv(name, str(value))
        yield
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert not dist.is_initialized()


@pytest.mark.usefixtures("untouched_store")
@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"layout": [(0, 2)]}, "rank 2 in"),
        ({"layout": rg.Mesh(tp=4)}, "has 4 ranks but the world has 2"),
        ({"layout": rg.Mesh(dp=-1, tp=4)}, "cannot cover the 2 ranks of the world"),
        ({"rank": 2}, "rank 2 is outside"),
        ({"rank": "1"}, "rank is '1'"),
        ({"world_size": 2**24 + 1}, "16777217"),
        ({"init_method": "tcp://127.0.0.1"}, "'tcp://127.0.0.1' is malformed"),
        ({"init_method": "tcp://127.0.0.1:port"}, "127.0.0.1:port' is malformed"),
        ({"init_method": "tcp://127.0.0.1:70000"}, "70000' is malformed"),
        ({"init_method": "tcp://127.0.0.1:0"}, "has port 0"),
        ({"init_method": "127.0.0.1:1234"}, "'127.0.0.1:1234' is malformed"),
        ({"init_method": "file:///no/such/folder/store"}, "existing folder"),
        ({"init_method": 5}, "init_method is 5"),
        ({"init_method": "tcp://127.0.0.1:1", "store": dist.HashStore()}, "pass only one"),
        ({"store": "here"}, "store is 'here'"),
        ({"timeout": 0}, "timeout is 0"),
        ({"timeout": float("nan")}, "timeout is nan"),
        ({"timeout": "5"}, "timeout is '5'"),
        ({"startup_timeout": timedelta(seconds=-1)}, "startup_timeout is datetime.timedelta"),
        ({"engine": "rust"}, "engine='rust'.*auto, native, torch"),
        ({"connect": "lazy"}, "connect='lazy'.*on_demand"),
        ({"device": "gpu"}, "device 'gpu'"),
        ({"pg_options": {"tp": None}}, "pg_options names 'tp'"),
    ],
)
def test_a_bad_argument_is_named(arguments, text):
    with pytest.raises(rg.LayoutError, match=text):
        rg.init_dist(**{"layout": [], "device": "cpu", **arguments})


@pytest.mark.usefixtures("untouched_store")
@pytest.mark.parametrize("variable", ["RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"])
def test_a_missing_variable_is_named(variable, monkeypatch):
    monkeypatch.delenv(variable)
    with pytest.raises(rg.LayoutError, match=f"{variable} is not set.*torchrun"):
        rg.init_dist([], device="cpu")


@pytest.mark.usefixtures("untouched_store")
def test_a_device_mesh_infers_no_size():
    with pytest.raises(rg.LayoutError, match=r"mesh_shape \(-1, 2\) holds -1"):
        rg.init_device_mesh("cpu", (-1, 2))


@pytest.mark.usefixtures("untouched_store")
def test_a_garbled_variable_is_named(monkeypatch):
    monkeypatch.setenv("RANK", "one")
    with pytest.raises(rg.LayoutError, match="RANK is 'one'"):
        rg.init_dist([], device="cpu")
