"""What NCCL refuses and waits for. `make test` holds the stand-in to this, and `make test-nccl`
holds NCCL's own library to it.
"""

import ctypes
import os
import threading
import time

import gpu
import harness
import pytest
import torch.distributed as dist

SUCCESS, INTERNAL_ERROR, INVALID_ARGUMENT, INVALID_USAGE = 0, 3, 4, 5

pytestmark = pytest.mark.skipif(gpu.REAL, reason="it calls the stand-in's symbols")


class Id(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class Nccl:
    def __init__(self, rank, device):
        self.api, self.rank, self.comm = ctypes.CDLL(None), rank, ctypes.c_void_p()
        self.store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        self.api.ncclGetLastError.restype = ctypes.c_char_p
        assert self.api.cudaSetDevice(device) == SUCCESS

    def make_id(self, target):
        return self.api.ncclGetUniqueId(ctypes.byref(target))

    def shared_id(self):
        if self.rank == 0:
            made = Id()
            assert self.make_id(made) == SUCCESS
            self.store.set("id", bytes(made))
        return Id.from_buffer_copy(self.store.get("id"))

    def init(self, size, shared, rank=None):
        rank = self.rank if rank is None else rank
        return self.api.ncclCommInitRankConfig(ctypes.byref(self.comm), size, shared, rank, None)

    def error(self):
        return self.api.ncclGetLastError(None).decode()


def result_within(seconds, function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()), daemon=True)
    thread.start()
    thread.join(seconds)
    return results


def run(gpu_job, size, function):
    return gpu_job.launch(lambda: gpu.run_ranks(size, function))


def test_two_ranks_on_one_gpu_are_refused_and_the_others_wait_for_them_to_go(gpu_job):
    def main(rank):
        # Ranks 1 and 3 know one GPU by different numbers.
        os.environ["CUDA_VISIBLE_DEVICES"] = "6,5" if rank == 3 else "4,6,7"
        nccl = Nccl(rank, [0, 1, 2, 0][rank])
        outcome = nccl.init(4, nccl.shared_id()), nccl.error()
        if rank in (1, 3):
            time.sleep(1)
            nccl.store.set("going", "")
        return *outcome, nccl.store.check(["going"])

    for rank, (status, error, has_waited) in enumerate(run(gpu_job, 4, main)):
        assert has_waited
        if rank in (1, 3):
            assert status == INVALID_USAGE
            assert f"Duplicate GPU detected : rank {rank} and rank {4 - rank} both on" in error
        else:
            assert status != SUCCESS
            assert "Connection" in error


def test_one_device_number_is_fine_on_another_host_or_for_another_gpu(gpu_job):
    def main(rank):
        os.environ.update(NCCL_HOSTID=f"host-{rank // 2}", CUDA_VISIBLE_DEVICES=str(rank % 2))
        nccl = Nccl(rank, 0)
        status = nccl.init(4, nccl.shared_id())
        finalized = [nccl.api.ncclCommFinalize(nccl.comm) for _ in range(2)]
        return status, finalized, nccl.api.ncclCommDestroy(nccl.comm)

    assert run(gpu_job, 4, main) == [(SUCCESS, [SUCCESS, INVALID_ARGUMENT], SUCCESS)] * 4


def test_an_interface_that_is_not_there_fails_the_id_and_the_init(gpu_job):
    def main(rank):
        if rank:
            os.environ["NCCL_SOCKET_IFNAME"] = "absent0"
        nccl = Nccl(rank, rank)
        shared = nccl.shared_id()
        # A process gets one try: NCCL 2.14 keeps a lock after this error.
        if rank:
            status = nccl.init(3, shared) if rank == 1 else nccl.make_id(Id())
            assert (status, "no socket interface found" in nccl.error()) == (INTERNAL_ERROR, True)

    run(gpu_job, 3, main)


def test_a_rank_out_of_range_is_refused(gpu_job):
    def main(rank):
        nccl = Nccl(rank, 0)
        return nccl.init(2, nccl.shared_id(), rank=2), nccl.error().strip()

    assert run(gpu_job, 1, main) == [(INVALID_ARGUMENT, "Invalid rank requested : 2/2")]


def test_an_id_serves_one_init(gpu_job):
    def main(rank):
        nccl = Nccl(rank, 0)
        shared = nccl.shared_id()
        assert nccl.init(1, shared) == SUCCESS
        # NCCL tries the closed port for some 20 s.
        assert SUCCESS not in result_within(2, lambda: nccl.init(1, shared))

    run(gpu_job, 1, main)


@pytest.mark.parametrize("sizes", [(3, 3), (2, 3)])
def test_an_init_waits_for_an_absent_rank_and_where_sizes_differ(gpu_job, sizes):
    def main(rank):
        nccl = Nccl(rank, rank)
        shared = nccl.shared_id()
        results = result_within(2, lambda: nccl.init(sizes[rank], shared))
        os.environ["JOB_STORE_PORT"] = os.environ["MASTER_PORT"]
        harness.gather_ranks()
        return results

    assert run(gpu_job, 2, main) == [[], []]


def test_a_destroy_waits_for_no_rank_that_has_aborted(gpu_job):
    def main(rank):
        nccl = Nccl(rank, rank)
        assert nccl.init(2, nccl.shared_id()) == SUCCESS
        status = (nccl.api.ncclCommAbort if rank else nccl.api.ncclCommDestroy)(nccl.comm)
        nccl.store.wait(["destroyed"]) if rank else nccl.store.set("destroyed", "")
        return status, gpu.calls("hang")

    assert run(gpu_job, 2, main) == [(SUCCESS, [])] * 2
