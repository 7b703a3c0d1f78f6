"""Random programs of torch's own calls end the same on stock groups and on ours."""

import random
import time
from datetime import timedelta

import harness
import pytest
import torch
import torch.distributed as dist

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


def write_program(seed):
    """Steps of (operation, group's number, a member, another member)."""
    rng, groups, steps = random.Random(seed), {0: list(range(WORLD))}, []
    for number in range(1, 45):
        operation = rng.choice(
            [*COLLECTIVES, *["new_group", "exchange", "any_source"] * 2, "timeout", "destroy"]
        )
        group = rng.choice(list(groups))
        if operation == "new_group":
            groups[number] = sorted(rng.sample(range(WORLD), rng.choice([2, 3, 6, 6, 7, 7])))
            steps.append((operation, number, groups[number], None))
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


def fails(function):
    try:
        function()
    except RuntimeError:
        return True
    return False


def point_to_point(operation, number, group, first, second, own):
    rank, box, side = dist.get_rank(), torch.zeros(3), harness.side_store()
    peer = first + second - rank
    if operation == "exchange":
        for work in [dist.irecv(box, peer, group, number), dist.isend(own, peer, group, number)]:
            work.wait()
        return box.tolist()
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
        return fails(lambda: dist.send(own, peer, group))
    outcomes = [
        fails(lambda: dist.irecv(box, peer, group).wait(timedelta(seconds=0.1))) for _ in range(2)
    ]
    side.set(f"gave up {number}", "")
    return outcomes, box.tolist()


def run_program(steps, rank):
    dist.init_process_group("gloo", timeout=timedelta(seconds=1000))
    groups, outcomes = {0: dist.group.WORLD}, []
    for number, (operation, index, first, second) in enumerate(steps):
        own = torch.arange(3.0) + 10 * rank + 100 * number
        if operation == "new_group":
            groups[index] = dist.new_group(first)
            outcomes.append((dist.get_rank(groups[index]), dist.get_world_size(groups[index])))
        elif operation == "destroy":
            dist.barrier()
            dist.destroy_process_group(groups.pop(index))
        elif operation in COLLECTIVES and isinstance(groups[index], dist.ProcessGroup):
            outcomes.append(collective(operation, groups[index], first, own))
        elif operation not in COLLECTIVES:
            # A timeout fails the whole group, so all that came before it must have ended.
            if operation == "timeout":
                dist.barrier()
            if rank in (first, second):
                outcomes.append(
                    point_to_point(operation, number, groups[index], first, second, own)
                )
    dist.barrier()
    return outcomes


@pytest.mark.parametrize("seed", range(8))
def test_a_random_program_ends_as_on_stock_torch(seed):
    steps = write_program(seed)

    def routed(rank):
        _core.PREFETCH_LIMIT = 2 if seed % 2 else 64
        rg.install()
        outcomes = run_program(steps, rank)
        report = rg.routing_report()
        assert all(call.routed for call in (report.world, *report.calls))
        return outcomes

    def run(function, **env):
        with harness.Job() as job:
            return job.run(WORLD, function, **env)

    expected = run(lambda rank: run_program(steps, rank))
    for connect in ("eager", "on_demand"):
        assert run(routed, RANKGROUPS_CONNECT=connect) == expected
