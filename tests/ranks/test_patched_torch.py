"""What a program has put in place of parts of torch.distributed runs in a routed job too."""

import contextlib
import functools
import importlib
import os
import socket
import sys
import threading
import warnings
from datetime import timedelta
from pathlib import Path

import gpu
import harness
import pytest
import torch
import torch.distributed as dist
from checks import SPLITS_ON_CPU, all_are, check_sum
from torch.distributed import distributed_c10d as c10d

import rankgroups as rg

ENTRY_POINTS = {"init_process_group", "new_group", "_new_group_with_tag", "split_group"}


def rendezvous():
    return importlib.import_module("torch.distributed.rendezvous")


def names_read_by(call):
    """Each owner and name of a function, class or method that torch's code in the call reads."""
    folder, frames = os.path.dirname(dist.__file__), {}

    def note(frame, *_):
        if frame.f_code.co_filename.startswith(folder):
            frames[frame.f_code] = sys.modules[frame.f_globals["__name__"]]

    sys.setprofile(note)
    call()
    sys.setprofile(None)
    found = {
        (module, name)
        for code, module in frames.items()
        for name in set(code.co_names) - ENTRY_POINTS
        if callable(value := vars(module).get(name)) and str(value.__module__).startswith("torch")
    }
    classes = {value for module, name in found if isinstance(value := getattr(module, name), type)}
    classes |= {base for each in classes for base in each.__mro__ if "torch" in base.__module__}
    methods = {"__init__", *(name for code in frames for name in code.co_names)}
    for each in classes:
        found |= {
            (each, name) for name in methods & vars(each).keys() if callable(getattr(each, name))
        }
    return sorted(found, key=str)


@contextlib.contextmanager
def watching(owner, name):
    """Replaces it with something that does the same. The list gets an item for each call."""
    calls, stored, original = [], vars(owner)[name], getattr(owner, name)

    def wrapper(*args, **kwargs):
        calls.append(name)
        return original(*args, **kwargs)

    class Substitute(type):
        __call__ = staticmethod(wrapper)

        def __getattr__(cls, attribute):
            return getattr(original, attribute)

        def __instancecheck__(cls, instance):
            return isinstance(instance, original)

    if isinstance(original, type):
        replacement = Substitute(name, (), {})
    elif isinstance(stored, (staticmethod, classmethod)):
        replacement = staticmethod(wrapper)
    else:
        replacement = functools.wraps(original)(wrapper)
    setattr(owner, name, replacement)
    try:
        yield calls
    finally:
        setattr(owner, name, stored)


def check_patches(folder, backend, device):
    """Fails if the replacement of a name runs on stock torch, and not in a routed call."""

    def start(url=None):
        url = url or f"tcp://127.0.0.1:{harness.free_port()}"
        dist.init_process_group(backend, url, rank=0, world_size=1, device_id=device)

    def from_variables():
        os.environ["MASTER_PORT"] = str(harness.free_port())
        start("env://")

    worlds = {
        "tcp": start,
        "env": from_variables,
        "file": lambda: start(f"file://{folder}/{harness.free_port()}"),
    }
    # torch 2.9 crashes if it splits a world that is not the first in its process.
    parents = []
    groups = {
        "new_group": dist.new_group,
        "members only": lambda: dist.new_group([0], use_local_synchronization=True),
    }
    if device or SPLITS_ON_CPU:
        groups["split"] = lambda: dist.split_group(parents.pop(), [[0]])

    def run(kind, routed, around):
        rg.install() if routed else rg.uninstall()
        if kind in groups:
            start()
        if kind == "split":
            parents.append(dist.new_group())
        result = around({**worlds, **groups}[kind])
        dist.destroy_process_group()
        return result

    def is_called(owner, name, call):
        with watching(owner, name) as calls:
            call()
        return bool(calls)

    warnings.simplefilter("ignore")
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "False"
    skipped, reached = {}, set()
    for kind in (*worlds, *groups):
        run(kind, True, lambda call: call())
        report = rg.routing_report()
        assert (report.calls[-1] if "group" in kind else report.world).reason is None
        for owner, name in run(kind, False, names_read_by):
            is_reached = functools.partial(is_called, owner, name)
            if run(kind, False, is_reached):
                reached.add(name)
                if not run(kind, True, is_reached):
                    skipped.setdefault(f"{owner.__name__}.{name}", []).append(kind)
    assert {"_new_process_group_helper", "_create_c10d_store", "_register_backend"} <= reached
    assert not skipped, "\n".join(f"{name}: {kinds}" for name, kinds in skipped.items())


def test_whatever_stock_torch_reaches_on_gloo_can_be_replaced(job, tmp_path):
    job.run(1, lambda _: check_patches(tmp_path, "gloo", None), deadline=280)


@pytest.mark.parametrize("share", ["0", "1"])
def test_whatever_stock_torch_reaches_on_nccl_can_be_replaced(gpu_job, nccl_class, tmp_path, share):
    def main(rank):
        check_patches(tmp_path, "nccl", gpu.device())

    gpu_job.run(1, main, RANKGROUPS_SHARE=share, **nccl_class)


def test_a_replacement_is_named_once_and_only_where_it_matters(job):
    def main(rank):
        rg.install()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with watching(c10d, "ProcessGroupNCCL"), watching(c10d, "barrier"):
                dist.init_process_group("gloo")
            with watching(c10d, "_new_process_group_helper") as calls:
                groups = [dist.new_group([0, 1]) for _ in range(2)]
        for group in (*groups, dist.new_group()):
            check_sum(group, (0, 1))
        report = rg.routing_report()
        assert [call.routed for call in (report.world, *report.calls)] == [True, False, False, True]
        return len(calls), [str(each.message) for each in caught]

    for count, (warning,) in job.run(2, main):
        assert count == 2
        assert "replaced torch.distributed.distributed_c10d._new_process_group_helper" in warning


class Proxy:
    """As tracing libraries make them."""

    __class__ = property(lambda self: type(self.inner))
    __hash__ = None

    def __init__(self, inner, calls):
        self.inner, self.calls = inner, calls

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __eq__(self, other):
        return self.inner == other

    def __call__(self, *args, **kwargs):
        self.calls.append(None)
        return self.inner(*args, **kwargs)


@pytest.mark.parametrize("disguise", ["torch's decorator", "proxy"])
def test_a_replacement_that_looks_like_torchs_function_runs(job, disguise):
    def main(rank):
        rg.install()
        dist.init_process_group("gloo")
        dist.new_group()
        with watching(c10d, "_new_process_group_helper") as calls:
            helper = c10d._new_process_group_helper
            c10d._new_process_group_helper = (
                Proxy(helper.__wrapped__, calls) if disguise == "proxy" else torch.no_grad()(helper)
            )
            with pytest.warns(RuntimeWarning, match="has replaced"):
                dist.new_group()
        return len(calls)

    assert job.run(1, main) == [1]


def listen_on_loopback_only():
    torchs = rendezvous()._create_c10d_store

    def make(host, port, rank, size, timeout, *rest):
        assert threading.current_thread() is threading.main_thread()
        if rank:
            return torchs(host, port, rank, size, timeout, *rest)
        listener = socket.create_server(("127.0.0.1", port)).detach()
        return dist.TCPStore(host, port, size, True, timeout, master_listen_fd=listener)

    rendezvous()._create_c10d_store = make


def listening_addresses(port):
    text = "".join(Path("/proc/net", kind).read_text() for kind in ("tcp", "tcp6"))
    rows = map(str.split, text.splitlines())
    return [row[1][:-5] for row in rows if row[3] == "0A" and row[1].endswith(f":{port:04X}")]


@pytest.mark.parametrize("patched", [(0, 1, 2), (0,), (1,)])
def test_the_programs_store_maker_runs_and_the_job_stays_routed(job, patched):
    def main(rank):
        from rankgroups._calls.world import current

        rg.install()
        if rank in patched:
            listen_on_loopback_only()
        dist.init_process_group("gloo")
        group = dist.new_group()
        with rg.suspended():
            pass
        check_sum(group, range(3))
        assert rg.routing_report().world.routed
        seen = listening_addresses(int(os.environ["MASTER_PORT"])), current().session.servers()
        dist.barrier()
        return seen

    job.let_rank_0_serve()
    for addresses, servers in job.run(3, main, RANKGROUPS_RANKS_PER_STORE="1"):
        assert (addresses == ["0100007F"], not servers) == (0 in patched, 0 in patched)


def test_a_new_rank_0_serves_through_the_programs_store_maker(job):
    def main(rank, is_new=False):
        rg.install()
        listen_on_loopback_only()
        dist.init_process_group("gloo")
        if not is_new:
            harness.gather_ranks()
            if rank == 0:
                os._exit(0)
            harness.await_the_stores_end()
            harness.side_store().set("the store has gone", "")
            rg.abort()
        assert rg.resume() == [0]
        check_sum(None, (0, 1))
        addresses = listening_addresses(int(os.environ["MASTER_PORT"]))
        dist.barrier()
        return addresses

    job.let_rank_0_serve()
    victim, survivor = (job.start(main, rank, 2) for rank in range(2))
    victim.exit_status(60)
    # Otherwise the survivor could take the new store for the old one.
    job.store.wait(["the store has gone"])
    new = job.start(lambda rank: main(rank, True), 0, 2)
    assert harness.results([new, survivor]) == [["0100007F"]] * 2


def test_an_absent_rank_is_named_although_the_store_maker_waits_for_it(job):
    def main(rank):
        rg.install()
        listen_on_loopback_only()
        harness.gather_ranks(2)
        with pytest.raises(dist.DistError) as caught:
            dist.init_process_group("gloo", timeout=timedelta(seconds=3 if rank else 8))
        return caught.value.with_traceback(None) if rank else None

    job.let_rank_0_serve()
    _, error = job.run(3, main, [0, 1])
    all_are([error], rg.StartupTimeout, "rank 2: never arrived", "Rank 0's store answers")
    assert error.missing_ranks == [2]
