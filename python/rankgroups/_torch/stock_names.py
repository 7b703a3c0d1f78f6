"""The names that a job's groups have when its program runs on stock torch.

Meshes are pickled with these, so that stock torch can open them. In that program, torch's
``init_device_mesh`` takes the place of ours.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup, device_mesh

from rankgroups._torch import nccl_features, patches, patching, registry

_MESH_METHODS = ("__init__", "_init_process_groups", "_init_one_process_group")


class _State:
    def __init__(self) -> None:
        #: By a group's own name, where the two differ.
        self.names: dict[str, str] = {}
        #: How many further groups torch has counted in that program, for its meshes.
        self.lead = 0
        #: Whether the world is bound to a device only because our ``init_device_mesh`` made it.
        self.is_unbound = False


_state = _State()


def forget() -> None:
    """For a new world. The names outlive the old one, whose meshes may still be saved."""
    global _state
    _state = _State()


def of(own: str) -> str:
    return _state.names.get(own, own)


def own_name(stock: str) -> str:
    """A mesh of ours has its own group for a dimension in which torch's has the world."""
    found = (own for own, name in list(_state.names.items()) if name == stock != "0")
    return next(found, stock)


def remember(own: str, stock: str) -> None:
    # The names of destroyed groups are dropped a few at a time.
    if len(_state.names) > len(groups := registry.all_groups()) + 8:
        _state.names = {
            name: of(name) for group in groups if (name := group.group_name) in _state.names
        }
    _state.names[own] = stock


def count() -> int:
    """torch's count of groups in that program."""
    return int(dist.get_pg_count()) + _state.lead


def _held() -> int:
    """How many groups a rank has in that program."""
    names = {group.group_name for group in registry.all_groups()} & _state.names.keys()
    return len({*map(of, names), *(of(group.group_name) for group in registry.torchs_groups())})


def take(ranks: Sequence[int], hashed: bool) -> str:
    """Counts a routed call as torch would, and returns the name that torch would give."""
    if not hashed:
        registry.set_group_count(dist.get_pg_count() + 1)
        return str(count() - 1)
    name, counted = patches.name_for(ranks, True, count(), _held())
    registry.set_group_count(counted - _state.lead)
    return name


@functools.cache
def _watch_torchs_names() -> None:
    """After a mesh of ours, the groups that torch names have other names in that program too."""

    def name(arguments: dict[str, Any], stock: Callable[[], str]) -> str:
        if not dist.get_pg_count():
            forget()
        ranks, hashed = arguments["ranks"], arguments["use_hashed_name"]
        theirs = patches.name_for(ranks, True, count(), _held())[0] if hashed else str(count())
        remember(own := stock(), theirs)
        return own

    patches.group_name.apply(name)


def add_mesh(groups: list[ProcessGroup], counted: int, *arguments: Any, **options: Any) -> None:
    """Finds the names of a mesh's groups by a dry run of ``DeviceMesh(*arguments, **options)``.

    ``counted`` is what ``count`` gave before the groups were made: 0 if the world was made too.
    """
    if not counted:
        counted, _state.is_unbound = 1, not nccl_features.binds_nccl_always()
    # With these gone, `_held` is what it was before.
    for group in groups:
        remember(group.group_name, "0")
    held, rank = _held(), dist.get_rank()

    def make(ranks: list[int], hashed: bool) -> object:
        nonlocal counted, held
        if rank not in ranks and not hashed:
            counted += 1
            return dist.GroupMember.NON_GROUP_MEMBER
        name, counted = patches.name_for(ranks, hashed, counted, held)
        held += rank in ranks
        return SimpleNamespace(group_name=name)

    def new_group(ranks: list[int], **_: object) -> object:
        return make(ranks, False)

    def split_group(split_ranks: list[list[int]], **_: object) -> object:
        own = next((part for part in split_ranks if rank in part), split_ranks[0])
        return make(own, patches.hashes_splits())

    names = [group.group_name for group in groups]
    # A torch or a program that builds meshes in another way leaves them with our names.
    with contextlib.suppress(Exception):
        names = _mesh_class(new_group=new_group, split_group=split_group)(
            *arguments, **options
        )._dim_group_names
        _watch_torchs_names()
    _state.lead = counted - dist.get_pg_count()
    for group, name in zip(groups, names, strict=False):
        remember(group.group_name, name)


def _mesh_class(**stubs: object) -> Any:
    """torch's class, calling these functions in place of those that make groups."""
    scope = {**vars(device_mesh), **stubs, "_resolve_process_group": lambda name: None}
    if _state.is_unbound:
        world = SimpleNamespace(group_name="0", bound_device_id=None)
        scope |= {"_get_default_group": lambda: world, "get_backend": lambda *_: "undefined"}
    members: dict[str, Any] = {"_setup_world_group_and_device": lambda mesh: None}
    for name, method in vars(device_mesh.DeviceMesh).items():
        if name in _MESH_METHODS:
            twin = patching.copy_of(getattr(method, "__func__", method), scope)
            members[name] = staticmethod(twin) if isinstance(method, staticmethod) else twin
    scope["DeviceMesh"] = type("DeviceMesh", (device_mesh.DeviceMesh,), members)
    return scope["DeviceMesh"]
