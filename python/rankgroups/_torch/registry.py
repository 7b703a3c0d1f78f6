"""torch's tables of process groups."""

import itertools
import re
import sys
import weakref
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from rankgroups._core import getenv
from rankgroups._torch import features, patches
from rankgroups._torch.private import bindings, c10d

# As torch names a group by its count, by its hash and as a split, and as rankgroups names a split.
_GIVEN_NAME = r"\d+|[0-9a-f]{40}|.*:split:.*|rg_.*_split"
# Groups that rankgroups has entered in torch's tables, each with whether stock torch would have it.
_ours: weakref.WeakKeyDictionary[ProcessGroup, bool] = weakref.WeakKeyDictionary()


def store_of(group: ProcessGroup) -> Store:
    if type(group) is ProcessGroup:
        store: Store = group.get_group_store()
        return store
    # A plug-in's own class may have been made without one.
    return cast(Store, c10d._world.pg_map[group][1])


def is_registered(group: ProcessGroup) -> bool:
    try:
        dist.get_backend(group)
    except ValueError:
        return False
    return True


def register(group: ProcessGroup, backend: str, ranks: Sequence[int], is_routed: bool) -> None:
    """Enters a group in torch's tables as ``new_group`` would."""
    _enter(group, backend, ranks)
    _ours[group] = True
    if not is_routed:
        _keep_out_of_salt(group)


def _keep_out_of_salt(group: ProcessGroup) -> None:
    _ours[group] = False
    patches.salt_with(torchs_groups)


class _OwnRanks(dict[int, int]):
    """A group between jobs has only its own ranks. When a collective fails, torch also looks this
    process's rank in the default group up here, and would raise that in place of the failure.
    """

    def __init__(self, group: ProcessGroup) -> None:
        super().__init__(_indices(range(group.size())))
        self._own = group.rank()

    def __contains__(self, rank: object) -> bool:
        return super().__contains__(rank) or (dist.is_initialized() and rank == dist.get_rank())

    def __missing__(self, rank: int) -> int:
        return self._own


def register_between_jobs(group: ProcessGroup, backend: str) -> None:
    """Its ranks are not the job's, so nothing may find it by them or record them."""
    _list(group, backend, _OwnRanks(group), [f"user:{group.group_name}"])
    _keep_out_of_salt(group)


def is_between_jobs(group: ProcessGroup) -> bool:
    return isinstance(c10d._world.pg_group_ranks.get(group), _OwnRanks)


def is_another_world(group: ProcessGroup) -> bool:
    """Whether the program has made it with torch's private helper, for ranks that are not the
    job's. SGLang and the RL frameworks make their groups for weights so.
    """
    if group in _ours or re.fullmatch(_GIVEN_NAME, group.group_name):
        return False
    options = [getattr(backend, "options", None) for backend in features.backends_of(group)]
    return any(getattr(each, "global_ranks_in_group", None) == [] for each in options)


def reaches_another_job(group: ProcessGroup) -> bool:
    return is_between_jobs(group) or is_another_world(group)


def register_world(group: ProcessGroup, backend: str, init_method: str | None) -> None:
    """Makes a group the default one, with every side effect of ``init_process_group``."""
    _enter(group, backend, range(group.size()))
    _ours[group] = True
    c10d._update_default_pg(group)
    c10d._world.group_count = 1
    c10d._backend, c10d._default_pg_init_method = dist.Backend(backend), init_method
    if "torch._dynamo" in sys.modules:
        # Its rules were cached while torch.distributed was not initialised.
        torch._dynamo.trace_rules.clear_lru_cache()
    patches.prefix_tracebacks(group.rank())


@features.cached
def _described(backend: str) -> tuple[str, str]:
    return dist.Backend(backend), str(features.backend_config(backend))


def _enter(group: ProcessGroup, backend: str, ranks: Sequence[int]) -> None:
    _list(group, backend, _indices(ranks), [f"ptd:{group.group_name}", ""])
    _attach_flight_recorder(group, backend, ranks)


def _attach_flight_recorder(group: ProcessGroup, backend: str, ranks: Sequence[int]) -> None:
    if hasattr(c10d, "_maybe_attach_flight_recorder"):
        c10d._maybe_attach_flight_recorder(group, features.backend_config(backend), list(ranks))


def detach_from_backends(group: ProcessGroup) -> None:
    """Removes the flight recorder's hook, which points into backends that are to be replaced."""
    if hook := getattr(c10d._world, "pg_flight_recorder_hooks", {}).pop(group, None):
        hook.remove()


def attach_to_backends(group: ProcessGroup) -> None:
    detach_from_backends(group)
    if group in c10d._world.pg_map:
        _attach_flight_recorder(group, backend_of(group), ranks_of(group))


def notice_store(group: ProcessGroup) -> None:
    """Enters the store that a group has been given."""
    if entry := c10d._world.pg_map.get(group):
        c10d._world.pg_map[group] = entry[0], store_of(group)


def forget_batch(group: ProcessGroup) -> None:
    """torch never ends a batch that has failed, and would queue later collectives in it."""
    getattr(c10d._world, "pg_coalesce_state", {}).pop(group, None)


def backend_of(group: ProcessGroup) -> str:
    """Returns "fake", which holds nothing, for a group that has been destroyed."""
    return str(c10d._world.pg_map.get(group, ["fake"])[0])


def ranks_of(group: ProcessGroup) -> list[int]:
    """Returns none for a group that has been destroyed."""
    return list(c10d._world.pg_group_ranks.get(group, ()))


def _list(group: ProcessGroup, backend: str, indices: dict[int, int], tags: list[str]) -> None:
    world, name = c10d._world, group.group_name
    spelt, config = _described(backend)
    # A signal handler may have cut a first try short.
    if is_again := group in world.pg_map:
        bindings._unregister_process_group(name)
    world.pg_map[group] = (spelt, store_of(group))
    world.pg_names[group] = name
    world.pg_group_ranks[group] = indices
    world.pg_backend_config[group] = config
    world.pg_to_tag[group] = tags[0]
    by_tag = world.tags_to_pg
    for tag in tags:
        if not (is_again and group in by_tag.get(tag, ())):
            by_tag.setdefault(tag, []).append(group)
    c10d._register_process_group(name, group)

    if hasattr(c10d, "NanCheckHook") and getenv("TORCH_DIST_NAN_CHECK") == "1":
        c10d.NanCheckHook.attach(group)
    if hasattr(c10d, "HealthCheckHook"):
        c10d.HealthCheckHook.attach(group)


def non_member(ranks: Sequence[int]) -> Any:
    """What a rank outside ``ranks`` gets. torch's rooted collectives look its ranks up first."""
    outsider = dist.GroupMember.NON_GROUP_MEMBER
    c10d._world.pg_group_ranks[outsider] = _indices(ranks)
    return outsider


def count_non_member(indices: dict[int, int]) -> Any:
    """As ``non_member``, for a call that torch would count. It takes each rank's index."""
    world, outsider = c10d._world, dist.GroupMember.NON_GROUP_MEMBER
    world.group_count += 1
    world.pg_group_ranks[outsider] = indices
    return outsider


def _indices(ranks: Sequence[int]) -> dict[int, int]:
    return dict(zip(ranks, itertools.count(), strict=False))


def abort(group: ProcessGroup) -> None:
    """As ``destroy_process_group``, but NCCL waits for no peer."""
    is_world = group is dist.group.WORLD
    if any("nccl" in dist.get_backend_config(g) for g in (all_groups() if is_world else [group])):
        getattr(c10d, "_abort_process_group", dist.destroy_process_group)(group)
    else:
        dist.destroy_process_group(group)


def all_groups() -> list[ProcessGroup]:
    """Returns the groups in the order made."""
    return list(getattr(getattr(c10d, "_world", None), "pg_names", ()))


def jobs_groups() -> list[ProcessGroup]:
    """Returns the default group and all others, except groups between jobs."""
    return [group for group in all_groups() if not is_between_jobs(group)]


def first_default() -> ProcessGroup | None:
    """The oldest live group that was made as the default, which a program may set aside."""
    made_so = (group for group in all_groups() if group.group_desc == "default_pg")
    return next(itertools.filterfalse(is_between_jobs, made_so), None)


def set_group_count(count: int) -> None:
    c10d._world.group_count = count


def our_groups() -> list[ProcessGroup]:
    """Those that still exist, destroyed or not."""
    return list(_ours)


def torchs_groups() -> list[ProcessGroup]:
    """The live groups that come from torch's own calls, routed or not."""
    return [group for group in all_groups() if _ours.get(group, True)]


def name_counters(members_only: bool) -> str:
    """The counters that torch's next group names depend on."""
    text = f"{dist.get_pg_count()} made"
    if members_only and patches.salt_is_table_size():
        text += f", {len(torchs_groups())} held"
    return text
