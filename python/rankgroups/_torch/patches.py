"""Every change that rankgroups makes to torch. docs/design.md lists them.

It imports no torch at its top, so that it can be used while an import of torch is finishing.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import io
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rankgroups._torch.patching import Patch, c10d, copy_of
from rankgroups.errors import Error

Renamer = Callable[[str], str]


init_process_group = Patch("init_process_group")
#: Below ``new_group``, ``new_subgroups`` and the functional collectives' own groups.
new_group = Patch("_new_group_with_tag")
split_group = Patch("split_group")
group_name = Patch("_process_group_name")
_hash_ranks = Patch("_hash_ranks_to_str")
_split_source = Patch("_get_split_source")
_destroy = Patch("destroy_process_group")


class _Thread(threading.local):
    unrouted = False


this_thread = _Thread()


@contextlib.contextmanager
def unrouted() -> Iterator[None]:
    """Within it, this thread's calls are meant for torch, whatever is installed."""
    before, this_thread.unrouted = this_thread.unrouted, True
    try:
        yield
    finally:
        this_thread.unrouted = before


def salt_is_table_size() -> bool:
    """Up to 2.13 torch salts its hashed names with the number of groups that a rank holds."""
    original = _hash_ranks.original()
    return original is not None and "pg_names" in original.__code__.co_names


def name_for(ranks: Sequence[int], hashed: bool, count: int, held: int) -> tuple[str, int]:
    """What torch would name a group, having counted and holding so many; and its count then."""
    world = types.SimpleNamespace(group_count=count, pg_names=range(held))
    scope = {**vars(c10d()), "_world": world}
    if (hash_ranks := _hash_ranks.original()) is not None:
        scope[_hash_ranks.name] = copy_of(hash_ranks, scope)
    name = copy_of(group_name.original() or c10d()._process_group_name, scope)(ranks, hashed)
    return str(name), world.group_count


def split_naming(arguments: dict[str, Any], name: Callable[[Sequence[int], bool], str]) -> Any:
    """torch's own ``split_group``, with ``name`` in place of the function that names the group."""
    original = split_group.original()
    assert original is not None
    if split_group.prepare is not None:
        split_group.prepare(arguments)
    scope = {
        **vars(c10d()),
        group_name.name: lambda ranks, use_hashed_name: name(ranks, use_hashed_name),
    }
    return copy_of(original, scope)(**arguments)


@functools.cache
def _split_has(text: str) -> bool:
    original = split_group.original()
    return original is not None and text in inspect.getsource(original)


def hashes_splits() -> bool:
    """Whether torch names a split group by its ranks, rather than by its count."""
    return _split_has("use_hashed_name=True")


def sorts_splits() -> bool:
    """Whether torch puts the ranks of a split group in their parent's order."""
    return _split_has("sorted(split_group)")


@functools.cache
def salt_with(groups: Callable[[], list[Any]]) -> None:
    """Makes such a torch count only these groups. Ranks hold different numbers of the others."""
    original = _hash_ranks.original()

    def hash_ranks(arguments: dict[str, Any], _: object) -> Any:
        assert original is not None
        scope = {**vars(c10d()), "_world": types.SimpleNamespace(pg_names=groups())}
        return copy_of(original, scope)(**arguments)

    if salt_is_table_size():
        _hash_ranks.apply(hash_ranks)


@functools.cache
def never_split(is_lazy: Callable[[Any], bool]) -> None:
    """Up to 2.15 torch splits its groups from any bound world, which fails if that has not
    connected yet. For a lazy world, this has it initialise them afresh, as later versions do.
    """
    meshes = importlib.import_module("torch.distributed.device_mesh")
    split = meshes.split_group

    def split_for_mesh(parent_pg: Any, split_ranks: list[list[int]], **options: Any) -> Any:
        if not is_lazy(parent_pg):
            return split(parent_pg=parent_pg, split_ranks=split_ranks, **options)
        made = [c10d().new_group(ranks, **options) for ranks in split_ranks]
        outsider = c10d().GroupMember.NON_GROUP_MEMBER
        return next((group for group in made if group != outsider), outsider)

    _split_source.apply(lambda arguments, stock: None if is_lazy(arguments["pg"]) else stock())
    vars(meshes)["split_group"] = split_for_mesh


@functools.cache
def before_methods(owner: type, notice: Callable[..., object], names: tuple[str, ...]) -> None:
    """``notice`` gets the name and the arguments, before each of these methods that the class has.
    If it returns true, it has done the method's work.
    """

    def noticed(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            return None if notice(name, *args, *kwargs.values()) else method(*args, **kwargs)

        return call

    for name in names:
        if isinstance(member := getattr(owner, name, None), property):
            setattr(owner, name, property(noticed(name, member.__get__)))
        elif member is not None:
            setattr(owner, name, noticed(name, member))


@functools.cache
def before_splitting(prepare: Callable[[Any], None]) -> None:
    """``prepare`` gets the parent of each split that torch makes, whether that is routed or not."""

    def prepare_parent(arguments: dict[str, Any]) -> None:
        if parent := arguments["parent_pg"] or c10d().GroupMember.WORLD:
            prepare(parent)

    split_group.prepare = prepare_parent
    if not split_group.is_applied:
        split_group.leave_to_torch()


@functools.cache
def before_destroying(notice: Callable[[Any], bool]) -> None:
    """``notice`` gets each group that the program destroys, and returns true if it has gone."""

    def destroy(arguments: dict[str, Any], stock: Callable[[], None]) -> None:
        if not notice(arguments["group"] or c10d().GroupMember.WORLD):
            stock()

    _destroy.apply(destroy)


_NAMES, _OWN_NAMES = "_dim_group_names", "_rankgroups_names"


def around_pickling_a_mesh(save: Renamer, load: Renamer, loaded: Callable[[Any], None]) -> None:
    """``save`` and ``load`` each translate the names of a mesh's groups."""
    mesh_class = importlib.import_module("torch.distributed.device_mesh").DeviceMesh
    state_of = getattr(mesh_class, "__getstate__", vars)
    restore = getattr(mesh_class, "__setstate__", lambda mesh, state: mesh.__dict__.update(state))

    def __getstate__(mesh: Any) -> dict[str, Any]:
        state: dict[str, Any] = state_of(mesh)
        if not (names := state.get(_NAMES)):
            return state
        saved = list(map(save, names))
        # Several groups may be saved under one name, and a copy of the mesh must get its own.
        exact = {} if list(map(load, saved)) == list(names) else {_OWN_NAMES: list(names)}
        return state | {_NAMES: saved} | exact

    def __setstate__(mesh: Any, state: dict[str, Any]) -> None:
        state = dict(state)
        if names := state.get(_NAMES):
            state[_NAMES] = state.pop(_OWN_NAMES, None) or list(map(load, names))
        restore(mesh, state)
        loaded(mesh)

    mesh_class.__getstate__, mesh_class.__setstate__ = __getstate__, __setstate__


class _RankPrefix:
    """Marks each line of an uncaught error with the rank, as ``init_process_group`` has it."""

    def __init__(self) -> None:
        self.rank = 0
        self.inner: Callable[..., Any] = sys.excepthook

    def __call__(self, *error: Any) -> None:
        with contextlib.redirect_stderr(io.StringIO()) as text:
            self.inner(*error)
        lines = (line and f"[rank{self.rank}]: {line}" for line in text.getvalue().split("\n"))
        print("\n".join(lines), end="", file=sys.stderr, flush=True)


def _abridged(kind: Any, error: BaseException, traceback: Any) -> None:
    if isinstance(error, Error) and error.brief:
        sys.stderr.write(f"{error.brief}\n")
    else:
        sys.__excepthook__(kind, error, traceback)


def abridge_errors() -> None:
    """Has an uncaught error printed in one line, if another rank prints all of it. A hook of the
    program's own may be there to collect errors, and stays as it is.
    """
    hook = sys.excepthook
    if hook is sys.__excepthook__:
        sys.excepthook = _abridged
    elif isinstance(hook, _RankPrefix) and hook.inner is sys.__excepthook__:
        hook.inner = _abridged


def prefix_tracebacks(rank: int) -> None:
    hook = sys.excepthook if isinstance(sys.excepthook, _RankPrefix) else _RankPrefix()
    hook.rank, sys.excepthook = rank, hook
