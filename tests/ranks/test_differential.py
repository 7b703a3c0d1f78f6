"""Random programs of torch's own calls end, and look, the same on stock groups and on ours."""

import random
import time
import weakref
from datetime import timedelta

import harness
import observe
import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

import rankgroups as rg
from rankgroups import _core

WORLD = 7
COLLECTIVES = (
    "all_reduce",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "all_gather",
    "all_to_all",
    "barrier",
)
#: Every rank takes part in these.
UPHEAVALS = ("new_default", "swap_default", "reconfigure", "fork", "observe")


def write_program(seed):
    """Steps of (operation, group's number, a member, another member)."""
    rng, groups, steps = random.Random(seed), {0: list(range(WORLD))}, []
    for number in range(1, 60):
        often = ["new_group", "exchange", "any_source"] * 2
        operation = rng.choice([*COLLECTIVES, *often, *UPHEAVALS, "timeout", "destroy"])
        group = rng.choice(list(groups))
        if operation == "new_group":
            groups[number] = sorted(rng.sample(range(WORLD), rng.choice([2, 3, 6, 6, 7, 7])))
            steps.append((operation, number, groups[number], None))
        elif operation == "swap_default":
            whole = [index for index, ranks in groups.items() if len(ranks) == WORLD]
            steps.append((operation, whole[-1], sorted(rng.sample(range(WORLD), 3)), None))
        elif operation == "reconfigure" and not group and number < 40:
            # From then on, the world's groups are left to torch.
            continue
        elif group or operation not in ("timeout", "destroy"):
            steps.append((operation, group, *rng.sample(groups[group], 2)))
            if operation in ("timeout", "destroy"):
                del groups[group]
    return steps


def collective(operation, group, root, own):
    size, is_root = dist.get_world_size(group), dist.get_rank() == root
    boxes, spread = [torch.zeros(3) for _ in range(size)], own[:1].repeat(size)
    {
        "all_reduce": lambda: dist.all_reduce(own, group=group),
        "broadcast": lambda: dist.broadcast(own, root, group),
        "reduce": lambda: dist.reduce(own if is_root else own.clone(), root, group=group),
        "gather": lambda: dist.gather(own, boxes if is_root else None, root, group),
        "scatter": lambda: dist.scatter(
            own, [own + n for n in range(size)] if is_root else None, root, group
        ),
        "all_gather": lambda: dist.all_gather(boxes, own, group),
        "all_to_all": lambda: dist.all_to_all_single(spread, spread.clone(), group=group),
        "barrier": lambda: dist.barrier(group),
    }[operation]()
    return [tensor.tolist() for tensor in (own, spread, *boxes)]


def exchange(number, group, peer, own):
    """Also says which tensors are alive while their works are held, and afterwards."""
    sent, box = own.clone(), torch.zeros(3)
    with observe.hooked(group) as calls:
        works = [dist.irecv(box, peer, group, number), dist.isend(sent, peer, group, number)]
    hooked = [(name, work is mine) for (name, work), mine in zip(calls, works, strict=False)]
    ended = [work.wait() for work in works]
    received, tensors = box.tolist(), [weakref.ref(each.untyped_storage()) for each in (sent, box)]
    del sent, box, calls
    held = observe.alive(tensors)
    del works
    return received, ended, hooked, held, observe.alive(tensors)


def point_to_point(operation, number, group, first, second, own):
    rank, box, side = dist.get_rank(), torch.zeros(3), harness.side_store()
    peer = first + second - rank
    if operation == "exchange":
        return exchange(number, group, peer, own)
    if operation == "any_source":
        return (
            dist.send(own, peer, group, number)
            if rank == first
            else (dist.recv(box, None, group, number), box.tolist())
        )
    # The first gives up and tries again; the second sends only then.
    if rank == second:
        side.wait([f"gave up {number}"])
        # On stock gloo too, a send waits out its timeout if it overtakes the news of the close.
        time.sleep(0.5)
        return observe.outcome(dist.send, own, peer, group)
    outcomes = [
        observe.outcome(lambda: dist.irecv(box, peer, group).wait(timedelta(seconds=0.1)))
        for _ in range(2)
    ]
    side.set(f"gave up {number}", "")
    received, tensor = box.tolist(), weakref.ref(box.untyped_storage())
    box = None
    return outcomes, received, observe.alive([tensor], 10)


def upheaval(operation, number, group, ranks, own):
    if operation == "new_default":
        c10d.default_pg_timeout = timedelta(seconds=1000 + number)
    elif operation == "swap_default":
        usual, dist.group.WORLD = dist.group.WORLD, group
        made = dist.new_group(ranks)
        dist.all_reduce(own)
        dist.group.WORLD = usual
        return collective("all_reduce", made, 0, own) if dist.get_rank() in ranks else own.tolist()
    elif operation == "fork":
        return observe.in_a_child(lambda: (dist.get_rank(), len(c10d._world.pg_names)))
    elif operation == "observe":
        return observe.everything()
    elif hasattr(dist, "_reconfigure") and isinstance(group, dist.ProcessGroup):
        handles = [None] * group.size()
        dist.all_gather_object(handles, dist._get_reconfigure_handle(group), group)
        dist._reconfigure(number, handles, group).wait()
        return [handle.split(":")[:4] for handle in handles]
    return None


def run_program(steps, rank):
    dist.init_process_group("gloo", timeout=timedelta(seconds=1000))
    groups, outcomes = {0: dist.group.WORLD}, []
    for number, (operation, index, first, second) in enumerate(steps):
        own = torch.arange(3.0) + 10 * rank + 100 * number
        if operation == "new_group":
            # One member is late.
            time.sleep(0.2 * (rank == first[number % len(first)]))
            groups[index] = dist.new_group(first)
            outcomes.append((dist.get_rank(groups[index]), dist.get_world_size(groups[index])))
        elif operation == "destroy":
            dist.barrier()
            dist.destroy_process_group(groups[index])
            if isinstance(groups[index], dist.ProcessGroup):
                outcomes.append(observe.alive([weakref.ref(groups.pop(index))], 10))
        elif operation in UPHEAVALS:
            outcomes.append(upheaval(operation, number, groups[index], first, own))
        elif operation in COLLECTIVES and isinstance(groups[index], dist.ProcessGroup):
            with observe.hooked(groups[index]) as calls:
                outcomes.append(collective(operation, groups[index], first, own))
            outcomes.append([name for name, _ in calls])
            tensor, own, calls = weakref.ref(own.untyped_storage()), None, None
            outcomes.append(observe.alive([tensor], 10))
        elif operation not in COLLECTIVES:
            # A timeout fails the whole group, so all that came before it must have ended.
            if operation == "timeout":
                dist.barrier()
            if rank in (first, second):
                outcomes.append(
                    point_to_point(operation, number, groups[index], first, second, own)
                )
    dist.barrier()
    return [*outcomes, observe.everything()]


@pytest.mark.parametrize("seed", range(8))
def test_a_random_program_ends_as_on_stock_torch(seed):
    steps, interfaces = write_program(seed), "lo,lo" if seed % 4 > 1 else "lo"

    def routed(rank):
        _core.PREFETCH_LIMIT = 2 if seed % 2 else 64
        rg.install()
        outcomes = run_program(steps, rank)
        report = rg.routing_report()
        for call in (report.world, *report.calls):
            assert call.routed or "reconfigured" in call.reason or "in place of" in call.reason
        return outcomes

    def run(function, **env):
        with harness.Job() as job:
            return job.run(WORLD, function, GLOO_SOCKET_IFNAME=interfaces, **env)

    expected = run(lambda rank: run_program(steps, rank))
    for connect in ("eager", "on_demand"):
        for ours, stocks in zip(run(routed, RANKGROUPS_CONNECT=connect), expected, strict=True):
            for own, stock in zip(ours, stocks, strict=True):
                assert own == stock
