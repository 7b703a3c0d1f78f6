"""Looks torch's private names up when they are needed, so that a dropped one costs little."""

import functools
import importlib
from typing import Any

import torch
from torch._C import _distributed_c10d

from rankgroups.errors import NativeUnavailable

c10d: Any = importlib.import_module("torch.distributed.distributed_c10d")
bindings: Any = _distributed_c10d

# What the native engine cannot do without.
_TABLES = ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag", "tags_to_pg")


def require(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise NativeUnavailable(
            f"torch {torch.__version__} has no {name}, which the native engine needs; upgrade "
            'rankgroups, or call init_dist with engine="torch"'
        ) from None


@functools.cache
def require_native_names() -> None:
    for table in (*_TABLES, "group_count"):
        require(require(c10d, "_world"), table)
    require(c10d, "_update_default_pg")
    require(c10d, "_register_process_group")
