"""The XPU path, against a recording torch.distributed: no XPU has run it."""

import types

import pytest
import torch
import torch.distributed as dist

import rankgroups as rg

BOTH = "cpu:gloo,xpu:xccl"


def record_calls(calls):
    """Pretends to have four XPUs, and passes torch's calls on as gloo ones."""

    def set_device_index(device):
        calls.append(("set_device", str(device)))
        torch.xpu.is_initialized, torch.xpu.current_device = lambda: True, lambda: device.index

    accelerator = types.SimpleNamespace(
        current_accelerator=lambda check_available=False: torch.device("xpu"),
        device_count=lambda: 4,
        set_device_index=set_device_index,
    )
    real_accelerator, real_init, real_new = (
        torch.accelerator,
        dist.init_process_group,
        dist.new_group,
    )

    def on_gloo(function, *args, **kwargs):
        torch.accelerator = real_accelerator
        try:
            return function(*args, **{**kwargs, "backend": "gloo", "device_id": None})
        finally:
            torch.accelerator = accelerator

    def init_process_group(backend, **kwargs):
        calls.append(("init", backend, str(kwargs["device_id"]), kwargs["timeout"].seconds))
        return on_gloo(real_init, **kwargs)

    def new_group(ranks, **kwargs):
        assert not kwargs.get("use_local_synchronization")
        calls.append(("new_group", ranks, kwargs["backend"], kwargs["timeout"].seconds))
        return on_gloo(real_new, ranks, **kwargs)

    torch.accelerator, dist.init_process_group, dist.new_group = (
        accelerator,
        init_process_group,
        new_group,
    )


def test_every_rank_makes_one_mixed_group_per_tuple_in_one_order(job):
    def main(rank):
        record_calls(calls := [])
        groups = rg.init_dist(rg.Mesh(sp=2, tp=2), timeout=50)
        assert groups.engine == "torch"
        assert BOTH in groups.report.fallbacks[0]
        assert all(group.cpu_group is group.device_group for group in groups)
        assert groups["tp"].all_reduce(torch.tensor([2**rank])).item() == (3 if rank < 2 else 12)
        groups["sp"].barrier()
        return calls

    for rank, calls in enumerate(job.run(4, main)):
        assert calls == [
            # On the caller's thread, and on the one that builds, which starts on device 0.
            *[("set_device", f"xpu:{rank}")] * (2 if rank else 1),
            ("init", BOTH, f"xpu:{rank}", 50),
            *[("new_group", ranks, BOTH, 50) for ranks in ([0, 1], [2, 3], [0, 2], [1, 3])],
        ]


def test_the_native_engine_is_refused(job):
    def main(rank):
        record_calls([])
        with pytest.raises(rg.NativeUnavailable, match=f'not {BOTH}; use engine="torch"'):
            rg.init_dist([], engine="native")

    job.run(1, main)
