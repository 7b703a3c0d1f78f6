"""Loads each C++ module at most once, and only if it was compiled for exactly this torch."""

import functools
import importlib.util
import sys
import types
from dataclasses import dataclass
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

__all__ = ["NativeBuild", "host", "is_linked", "load_host", "load_nccl", "nccl"]


@dataclass(frozen=True)
class NativeBuild:
    """The facts of a loaded C++ module."""

    path: str
    fingerprint: str
    torch_version: str


def recipe_for(module: str) -> Recipe:
    torch, csrc = Torch.installed(), cache.INSTALLED / "csrc"
    if module == "host":
        return host_recipe(torch, csrc)
    return nccl_recipe(torch, csrc, nccl_features.uses_nccl2())


def recipes_for(module: str) -> list[Recipe]:
    """All that a job may ask for."""
    if module == "nccl" and nccl_features.chooses_nccl_class():
        csrc = cache.INSTALLED / "csrc"
        return [nccl_recipe(Torch.installed(), csrc, nccl2) for nccl2 in (False, True)]
    return [recipe_for(module)]


def load_host() -> NativeBuild:
    return _checked(_load("host"))


def is_linked() -> bool:
    """Whether the driver can call the host module."""
    return "rankgroups._host" in sys.modules


def load_nccl() -> NativeBuild:
    build = _checked(_load("nccl"))
    ours, theirs = nccl.nccl_version, nccl_features.nccl_build_version()
    if ours != theirs:
        raise NativeUnavailable(
            f"the NCCL headers are those of {'.'.join(map(str, ours))} but torch was built with "
            f"{'.'.join(map(str, theirs))}; install the NCCL version that torch requires"
        )
    return build


def _checked(result: NativeBuild | str) -> NativeBuild:
    if isinstance(result, str):
        raise NativeUnavailable(result)
    return result


@functools.cache
def _load(module: str) -> NativeBuild | str:
    """A failure is returned as text so that it is cached too: a compile is slow to fail."""
    try:
        recipe = recipe_for(module)
        path = cache.obtain(recipe)
    except BuildError as error:
        return f"rankgroups has no {module} module: {error}"
    spec = importlib.util.spec_from_file_location(f"rankgroups._{module}", path)
    assert spec is not None
    assert spec.loader is not None
    try:
        loaded = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(loaded)
    except ImportError as error:
        return (
            f"rankgroups cannot load {path}: {error}; make torch's headers match its libraries, "
            "delete that file and run `rankgroups build`"
        )
    if module == "host":
        _core.link(loaded.functions)
    vars(host if module == "host" else nccl).update(vars(loaded))
    sys.modules[spec.name] = loaded
    return NativeBuild(str(path), path.stem.partition("-")[2], recipe.torch.version)
