"""What routed calls remember of each other never outlasts what it was worked out from."""

import gc
import inspect
import json
import os
import weakref
from datetime import timedelta
from unittest import mock

import gpu
import harness
import numpy
import programs
import pytest
import torch
import torch.distributed as dist
from checks import check_sum
from observe import outcome
from test_asks_torch import beside_stock
from test_patched_torch import watching
from torch.distributed import distributed_c10d as c10d

import rankgroups as rg
from rankgroups._torch import replaced


def warm():
    """After this, rank 0 has answered a call for rank 1's group from memory."""
    for _ in range(3):
        dist.new_group([1])


def is_left_to_torch():
    before = rg.routing_report()
    dist.new_group([1])
    after = rg.routing_report()
    assert (after.skipped - before.skipped) + (len(after.calls) - len(before.calls)) == 1
    return after.skipped == before.skipped and not after.calls[-1].routed


@pytest.mark.filterwarnings("ignore:the program has replaced")
def test_each_replacement_is_noticed_by_a_warm_call(job):
    def main(rank):
        rg.install()
        dist.init_process_group("gloo")
        paths = [*replaced.GROUP.parts, *replaced.BY_LIBRARY["gloo"].parts]
        assert len(paths) > 20
        for first, *rest in paths:
            owner, name = (getattr(c10d, first), rest[0]) if rest else (c10d, first)
            owner = next(own for own in getattr(owner, "__mro__", [owner]) if name in vars(own))
            warm()
            with watching(owner, name):
                assert is_left_to_torch(), (first, rest)
            assert not is_left_to_torch(), (first, rest)

    job.run(2, main)


def test_a_variable_is_noticed_by_a_warm_call(job):
    def main(rank):
        rg.install()
        dist.init_process_group("gloo")
        warm()
        os.environ["TORCH_DIST_INIT_BARRIER"] = "1"
        assert is_left_to_torch()
        del os.environ["TORCH_DIST_INIT_BARRIER"]
        assert not is_left_to_torch()
        groups = [dist.new_group() for _ in range(2)]
        os.environ["GLOO_SOCKET_IFNAME"] = "no-such-interface"
        with pytest.raises(RuntimeError, match="no-such-interface"):
            dist.new_group()
        check_sum(groups[1], (0, 1))

    job.run(2, main)


def test_a_backend_that_is_registered_is_noticed_by_a_warm_call(job):
    def main(rank):
        rg.install()
        dist.init_process_group("gloo")
        warm()
        dist.Backend._plugins["GLOO"] = dist.Backend._BackendPlugin(lambda *_: None, False)
        assert rank == 1 or is_left_to_torch()

    job.run(2, main)


def test_warm_calls_leave_what_stocks_do():
    calls = [
        ([1, 2], {}),
        ((2, 1), {}),
        ([2, 1], {"sort_ranks": False}),
        ([1, 3], {}),
        ([-1, 1], {}),
        ([True, 2], {}),
        ([1.0], {}),
        ([1, 2**70], {}),
        (range(1, 3), {}),
        ([1, 2], {"timeout": 5}),
        ([1, 2], {"timeout": timedelta(seconds=50), "group_desc": "pair"}),
        ([1, 2], {"timeout": timedelta(seconds=50)}),
        ([1, 2], {"timeout": numpy.timedelta64(50, "s")}),
        ([1, 2], {"timeout": numpy.zeros(2)}),
        ([1, 2], {"timeout": torch.zeros(2)}),
        ([1, 2], {"backend": "no-such-backend"}),
        ([1, 2], {"use_local_synchronization": True}),
    ]
    # Older versions of torch wait for the second rank 1.
    if "must not contain duplicate" in inspect.getsource(c10d):
        calls.append(([1, 1], {}))

    def program(rank):
        seen = []
        for attempt in range(2):
            store = dist.PrefixStore(str(attempt), harness.side_store())
            # In the second world, the process that was a non-member is a member.
            dist.init_process_group("gloo", store=store, rank=(rank + attempt) % 3, world_size=3)
            for ranks, options in (each for each in calls for _ in range(3)):
                made = outcome(lambda: type(dist.new_group(ranks, **options)))  # noqa: B023
                indices = c10d._world.pg_group_ranks.get(dist.GroupMember.NON_GROUP_MEMBER)
                seen.append((made, dist.get_pg_count(), indices))
            dist.barrier()
            dist.destroy_process_group()
        return seen

    beside_stock(3, program)


def test_a_start_up_loads_only_what_it_needs():
    program = (
        "import json, sys, torch.distributed as dist, rankgroups;"
        "rankgroups.install(); loaded = set(sys.modules);"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1);"
        "dist.new_group(); print(json.dumps([list(loaded), list(sys.modules.keys() - loaded)]))"
    )
    result = programs.run("-c", program, GLOO_SOCKET_IFNAME="lo")
    loaded, later = json.loads(result.stdout.splitlines()[-1])
    assert not [name for name in later if name.startswith("rankgroups")]
    unused = "report", "routed_calls", "split", "stock", "usage_log", "layout", "resuming", "links"
    assert not [name for name in loaded if "rankgroups." in name and name.split(".")[-1] in unused]


@pytest.mark.filterwarnings("ignore:the program has replaced")
def test_nothing_of_a_patch_outlasts_it():
    def program(rank):
        dist.init_process_group("cpu:gloo")
        with mock.patch.object(c10d, "_is_barrier_after_init", return_value=1):
            dist.new_group()
        with mock.patch.object(
            c10d.BackendConfig, "get_device_backend_map", return_value={"cpu": "gloo"}
        ):
            dist.new_group(backend="gloo")
        # Only one rank would work everything out again.
        os.environ.update({"TORCHINDUCTOR_CACHE_DIR": "/nowhere"} if rank else {})
        check_sum(dist.new_group(), (0, 1))
        devices = sorted(map(str, dist.new_group(backend="gloo")._device_types))
        warm()
        with mock.patch.object(c10d, "get_rank", wraps=c10d.get_rank) as spy:
            warm()
        spy = weakref.ref(spy)
        gc.collect()
        dist.barrier()
        return devices, spy() is None

    assert beside_stock(2, program)[0][1]


@pytest.mark.filterwarnings("ignore:the program has replaced")
def test_an_inherited_method_is_noticed_in_a_class_that_has_kept_its_size(job):
    def main(rank):
        rg.install()
        dist.init_process_group("gloo")
        gloo, name = dist.ProcessGroupGloo, "_set_sequence_number_for_group"
        with mock.patch.object(gloo, "is_traced", True, create=True):
            warm()
        with mock.patch.object(gloo, name):
            assert is_left_to_torch()

    job.run(2, main)


@pytest.mark.parametrize("change", ["reconfigure", "split_share"])
def test_a_warm_non_member_joins_a_split_that_is_left_to_torch(gpu_job, nccl_class, change):
    def main(rank):
        rg.install()
        dist.init_process_group("nccl", device_id=gpu.device())
        on_gloo, handles = dist.new_group(backend="gloo"), [None] * 3
        for _ in range(3):
            dist.new_group([0, 1])
        if change == "reconfigure" and getattr(dist.group.WORLD, "supports_reconfigure", False):
            dist.all_gather_object(handles, dist._get_reconfigure_handle(), on_gloo)
            dist._reconfigure(5, handles).wait()
        else:
            dist.group.WORLD._get_backend(gpu.device()).options.config.split_share = 1
        pair = dist.new_group([0, 1])
        assert not rg.routing_report().calls[-1].routed
        if rank < 2:
            check_sum(pair, (0, 1), gpu.device())
        dist.barrier(on_gloo)

    gpu_job.run(3, main, **nccl_class)


def test_a_compiled_function_may_make_groups():
    def program(rank):
        dist.init_process_group("gloo")

        @torch.compile(backend="eager")
        def step(tensor):
            dist.new_group([1])
            return tensor + 1

        seen = [(step(torch.ones(1)).item(), dist.get_pg_count()) for _ in range(3)]
        dist.barrier()
        return seen

    beside_stock(2, program)
