"""Loads each C++ module at most once, and only if it was compiled for exactly this torch."""

import functools
import importlib.util
import sys
import types
from pathlib import Path
from typing import TYPE_CHECKING

from rankgroups import _core
from rankgroups._build import cache
from rankgroups._build.recipe import BuildError, Recipe, Torch, host_recipe, nccl_recipe
from rankgroups._torch import nccl_features
from rankgroups.errors import NativeUnavailable

#: Each has the names of its compiled module, once that has been loaded.
if TYPE_CHECKING:
    from rankgroups import _host as host
    from rankgroups import _nccl as nccl
else:
    host, nccl = types.ModuleType("host"), types.ModuleType("nccl")

__all__ = ["host", "is_linked", "load_host", "load_nccl", "nccl"]


def variant(module: str) -> str:
    """Each of torch's NCCL classes has a module of its own."""
    return "nccl2" if module == "nccl" and nccl_features.uses_nccl2() else module


def variants(module: str) -> list[str]:
    """Returns all that a job may ask for."""
    has_both = module == "nccl" and nccl_features.chooses_nccl_class()
    return ["nccl", "nccl2"] if has_both else [variant(module)]


def recipe_for(name: str) -> Recipe:
    torch, csrc = Torch.installed(), cache.INSTALLED / "csrc"
    if name == "host":
        return host_recipe(torch, csrc)
    return nccl_recipe(torch, csrc, name == "nccl2", nccl_features.nccl_build_version())


def load_host() -> Path:
    return _checked(_load("host"))


def is_linked() -> bool:
    """Whether the driver can call the host module."""
    return "rankgroups._host" in sys.modules


def load_nccl() -> Path:
    return _checked(_load("nccl"))


def _checked(result: Path | str) -> Path:
    if isinstance(result, str):
        raise NativeUnavailable(result)
    return result


@functools.cache
def _load(module: str) -> Path | str:
    """A failure is returned as text so that it is cached too: a compile is slow to fail."""
    try:
        path = cache.find(name := variant(module)) or cache.obtain(recipe_for(name))
    except BuildError as error:
        return f"rankgroups has no {module} module: {cache.explained(error)}"
    spec = importlib.util.spec_from_file_location(f"rankgroups._{module}", path)
    assert spec is not None
    assert spec.loader is not None
    try:
        loaded = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(loaded)
    except ImportError as error:
        is_shipped = path.parent == cache.INSTALLED / "prebuilt"
        cure = "install rankgroups again" if is_shipped else "delete it and run `rankgroups build`"
        return (
            f"rankgroups cannot load {path}: {error}; {cure}. If that does not help, torch's "
            "headers do not match its libraries"
        )
    if module == "host":
        _core.link(loaded.functions)
    vars(host if module == "host" else nccl).update(vars(loaded))
    sys.modules[spec.name] = loaded
    return path
