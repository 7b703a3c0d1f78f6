"""The communicators of real frameworks' calls, replayed."""

import gpu
import pytest
import replay

#: The most inits and splits on a rank: routed, and shared.
COUNTS = {"megatron-core": (21, 8), "torchtitan": (8, 5), "deepspeed": (6, 4)}


@pytest.mark.skipif(gpu.REAL, reason="eight ranks' communicators do not fit one GPU")
@pytest.mark.parametrize("framework", replay.FRAMEWORKS)
def test_sharing_and_advice_leave_few_communicators(gpu_job, nccl_class, tmp_path, framework):
    trace, folder, results = replay.load(framework), tmp_path / "report", []

    def counts(variables):
        by_rank = gpu_job.run(replay.RANKS, replay.job(trace, variables), **nccl_class)
        results.append([own for _, _, own in by_rank])
        return [count for count, _, _ in by_rank]

    setups = None, {"RANKGROUPS_REPORT_DIR": str(folder)}, {"RANKGROUPS_SHARE": "1"}
    stock, routed, shared = (max(counts(variables)) for variables in setups)
    assert ((routed, shared), stock >= routed) == (COUNTS[framework], True)
    lazy, _ = replay.advised(folder)
    assert counts(lazy) == [replay.used_groups(trace, rank) for rank in range(replay.RANKS)]
    assert all(own == results[0] for own in results)
