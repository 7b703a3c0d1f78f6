"""The communicators of real frameworks' calls, replayed."""

import inspect

import gpu
import pytest
import replay
import torch.distributed as dist

#: The most inits and splits on a rank: routed, and shared.
COUNTS = {"megatron-core": (21, 8), "torchtitan": (8, 5), "deepspeed": (6, 4)}


@pytest.mark.skipif(gpu.REAL, reason="eight ranks' communicators do not fit one GPU")
@pytest.mark.parametrize("framework", replay.FRAMEWORKS)
def test_sharing_and_advice_leave_few_communicators(gpu_job, nccl_class, tmp_path, framework):
    trace, folder, results = replay.load(framework), tmp_path / "report", []

    def counts(variables):
        by_rank = gpu_job.run(replay.RANKS, replay.job(trace, variables), **nccl_class)
        results.append([own.results for own in by_rank])
        return [own.waits for own in by_rank]

    setups = None, {"RANKGROUPS_REPORT_DIR": str(folder)}, {"RANKGROUPS_SHARE": "1"}
    stock, routed, shared = (max(counts(variables)) for variables in setups)
    assert ((routed, shared), stock >= routed) == (COUNTS[framework], True)
    lazy, _ = replay.advised(folder)
    assert counts(lazy) == [replay.used_groups(trace, rank) for rank in range(replay.RANKS)]
    assert all(own == results[0] for own in results)


@pytest.mark.skipif(gpu.REAL, reason="eight ranks' communicators do not fit one GPU")
def test_stock_torch_holds_as_many_communicators_and_reaches_ours_with_an_edit(gpu_job, nccl_class):
    trace, is_nccl2 = replay.load("megatron-core"), gpu.is_nccl2(nccl_class)
    # Older versions of torch split the NCCL world for other ranks' gloo groups too.
    goes_by_backend = len(inspect.signature(dist.distributed_c10d._get_split_source).parameters) > 1

    def counts(edit):
        return gpu_job.run(replay.RANKS, replay.job(trace, None, edit), **nccl_class)[0][:2]

    assert counts(None) == (84 if goes_by_backend else 93, 21)
    expected = {replay.LAZY_WORLD: 21, replay.LAZY_GROUPS: 6, replay.UNBOUND: 6}
    if not is_nccl2 or hasattr(dist.ProcessGroupNCCL.Options, "lazy_init"):
        for edit in replay.stock_edits(is_nccl2):
            assert counts(edit) == (expected[edit],) * 2
