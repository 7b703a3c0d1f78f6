"""The native engine against the torch engine, which is the oracle."""

import pytest
import torch
import torch.distributed as dist
from checks import KEEPS_ORDER, check_sum, random_layout

import rankgroups as rg
from rankgroups import _core

WORLD = 5


def every_operation(group):
    """Runs all that gloo offers on inputs that differ by rank, and returns the results."""
    ranks, size, index = dist.get_process_group_ranks(group), group.size(), group.rank()
    root, found = ranks[-1], {}

    def own(length=size):
        return torch.arange(length, dtype=torch.float64) + 10.0 ** dist.get_rank()

    def blanks():
        return [torch.zeros(size, dtype=torch.float64) for _ in ranks]

    for op in ("SUM", "PRODUCT", "MIN", "MAX"):
        dist.all_reduce(tensor := own(), getattr(dist.ReduceOp, op), group)
        found[op] = tensor
    dist.all_reduce(sparse := own().to_sparse(), group=group)
    found["sparse"] = sparse.to_dense()
    group.allreduce_coalesced(pair := [own(), own(2)]).wait()
    found["coalesced"] = pair
    dist.broadcast(tensor := own(), root, group)
    found["broadcast"] = tensor
    dist.reduce(tensor := own(), root, group=group)
    found["reduce"] = tensor if index == size - 1 else []
    dist.all_gather(gathered := blanks(), own(), group)
    found["all_gather"] = gathered
    dist.all_gather_into_tensor(flat := own(size * size), own(), group)
    found["all_gather_into_tensor"] = flat
    dist.gather(own(), gathered := blanks() if index == size - 1 else None, root, group)
    found["gather"] = gathered or []
    pieces = [own() * k for k in range(size)]
    dist.scatter(tensor := own(), pieces if index == size - 1 else None, root, group)
    found["scatter"] = tensor
    dist.reduce_scatter(tensor := own(), pieces, group=group)
    found["reduce_scatter"] = tensor
    dist.reduce_scatter_tensor(tensor := own(1), own(), group=group)
    found["reduce_scatter_tensor"] = tensor
    dist.all_to_all_single(tensor := own(), own(), group=group)
    found["all_to_all_single"] = tensor
    if hasattr(dist, "all_gather_single"):
        # Older versions of gloo have no list all-to-all.
        dist.all_to_all(gathered := blanks(), pieces, group)
        found["all_to_all"] = gathered
    if size > 1:
        for source in (ranks[index - 1], None):
            sending = dist.isend(own(), ranks[(index + 1) % size], group)
            sender = dist.recv(tensor := own(), source, group)
            sending.wait()
            found[f"recv from {source}"] = [tensor, torch.tensor(sender)]
    dist.barrier(group)
    return {name: [part.tolist() for part in value] for name, value in found.items()}


def observe(layout, **options):
    with rg.init_dist(layout, **options) as groups:
        seen = [every_operation(dist.group.WORLD)]
        for group in groups:
            for handle in (group.device_group, group.cpu_group):
                facts = dist.get_process_group_ranks(handle), dist.get_rank(handle)
                backends = dist.get_backend(handle), dist.get_backend_config(handle)
                seen.append(
                    (group.label, facts, backends, handle.group_desc, every_operation(handle))
                )
        dist.barrier()
        return seen


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("seed", range(8))
def test_engines_agree_on_random_layouts(job, seed):
    def main(rank):
        layout, mixed = random_layout(seed, WORLD, shuffled=KEEPS_ORDER), seed % 4 == 3
        expected = observe(layout, engine="torch", mixed=mixed)
        assert observe(layout, engine="native", mixed=mixed, connect="eager") == expected
        # With a limit of 2, larger groups read addresses at first use, as those above 64 do.
        _core.PREFETCH_LIMIT = 2 if seed % 2 else _core.PREFETCH_LIMIT
        assert observe(layout, engine="native", mixed=mixed, connect="on_demand") == expected

    job.run(WORLD, main)


def test_isend_and_irecv_do_not_wait_for_an_on_demand_peer(job):
    def main(rank):
        groups = rg.init_dist(rg.Layout(a=(0, 1), b=(0, 1)), connect="on_demand")
        peer = 1 - rank
        # Which side of a pair dials depends on its ports, so each rank goes first once.
        for first, label in enumerate("ab"):
            for handle in (groups[label].device_group, groups[label].cpu_group):
                inbox = [torch.zeros(1) for _ in range(3)]
                if rank != first:
                    dist.barrier()
                works = [dist.irecv(box, peer, handle) for box in inbox]
                works += [dist.isend(torch.tensor([n + 1.0]), peer, handle) for n in range(3)]
                if rank == first:
                    dist.barrier()
                for work in works:
                    work.wait()
                assert [box.item() for box in inbox] == [1, 2, 3]
                check_sum(handle, (0, 1))

    job.run(2, main, deadline=30)
