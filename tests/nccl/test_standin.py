"""What NCCL refuses and waits for. `make test` holds the stand-in to this, and `make test-nccl`
holds NCCL's own library to it.
"""

import ctypes
import os
import signal
import threading
import time

import gpu
import harness
import pytest
import torch
import torch.distributed as dist

SUCCESS, INTERNAL_ERROR, INVALID_ARGUMENT, INVALID_USAGE = 0, 3, 4, 5
NOT_READY = 600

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

    def connected(self, size, key):
        self.store = dist.PrefixStore(key, self.store)
        assert self.init(size, self.shared_id()) == SUCCESS
        return ctypes.c_void_p(self.comm.value)

    def sum(self, comm, stream):
        """Of ones, on the stream with that handle."""
        tensor, floats = torch.ones(1), 7
        data = ctypes.c_void_p(tensor.data_ptr())
        arguments = data, data, ctypes.c_size_t(1), floats, 0, comm, ctypes.c_void_p(stream)
        assert self.api.ncclAllReduce(*arguments) == SUCCESS
        return tensor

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


def test_an_operation_is_enqueued_and_ends_when_its_peer_comes(gpu_job):
    def main(rank):
        nccl = Nccl(rank, rank)
        comm = nccl.connected(2, "world")
        if rank:
            nccl.store.wait(["enqueued"])
        total = nccl.sum(comm, 8)
        if not rank:
            assert (nccl.api.cudaStreamQuery(ctypes.c_void_p(8)), total.item()) == (NOT_READY, 1)
            nccl.store.set("enqueued", "")
        nccl.api.cudaStreamSynchronize(ctypes.c_void_p(8))
        return total.item()

    assert run(gpu_job, 2, main) == [2, 2]


def test_an_operation_that_cannot_finish_holds_the_device_until_it_is_aborted(gpu_job):
    def main(rank):
        nccl = Nccl(rank, rank)
        api, stuck, healthy = nccl.api, nccl.connected(2, "stuck"), nccl.connected(2, "healthy")
        if rank:
            return api.ncclCommAbort(stuck)
        stream, follower, event = map(ctypes.c_void_p, (8, 16, 24))
        total = nccl.sum(stuck, stream.value)
        api.cudaEventRecord(event, stream)
        api.cudaStreamWaitEvent(follower, event, 0)
        other_abort = result_within(1, lambda: api.ncclCommAbort(healthy))
        assert (api.cudaEventQuery(event), api.cudaStreamQuery(follower)) == (NOT_READY, NOT_READY)
        assert other_abort == []
        assert api.ncclCommAbort(stuck) == SUCCESS
        assert (api.cudaEventQuery(event), api.cudaStreamQuery(follower)) == (SUCCESS, SUCCESS)
        assert total.item() == 1
        while not other_abort:
            time.sleep(0.01)
        return other_abort[0]

    assert run(gpu_job, 2, main) == [SUCCESS] * 2


@pytest.mark.parametrize("first", ["ncclCommAbort", "ncclCommDestroy"])
def test_freeing_a_communicator_twice_is_fatal(gpu_job, first):
    def main(rank):
        if not (child := os.fork()):
            nccl = Nccl(rank, 0)
            getattr(nccl.api, first)(comm := nccl.connected(1, "world"))
            nccl.api.ncclCommAbort(comm)
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert run(gpu_job, 1, main) == [-signal.SIGABRT]
