"""Runs a job on stock torch, and saves the calls that made its groups and what ran on them."""

import runpy
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import probe
import torch.distributed as dist

from rankgroups._torch import patches, patching

calls: list[dict[str, Any]] = []
operations: list[str] = []
made: Counter[str] = Counter()


def watch(group: object) -> None:
    if not isinstance(group, dist.ProcessGroup) or dist.get_backend(group) == "fake":
        return
    key = f"{group.group_desc}/{made[group.group_desc]}"
    made[group.group_desc] += 1

    def note(operation: Any) -> None:
        kind = {"SEND": f" send {operation.root}", "RECV": f" recv {operation.root}"}
        if operation.name.name != "SPLIT":
            operations.append(key + kind.get(operation.name.name, ""))

    group.register_pre_hook(1000, note)


def recording(function: str) -> patching.Handler:
    def handle(given: dict[str, Any], stock: Callable[[], Any]) -> Any:
        assert not any(map(given.get, ("pg_options", "backend_options")))
        assert given.get("parent_pg") in (None, dist.group.WORLD)
        call = {name: given.get(name) for name in ("ranks", "split_ranks", "backend", "group_desc")}
        call["ranks"] = call["ranks"] and list(map(int, call["ranks"]))
        call["timeout"] = given["timeout"] and given["timeout"].total_seconds()
        group = stock()
        if function != "init_process_group" and call["backend"] != "fake":
            calls.append({name: value for name, value in call.items() if value is not None})
        watch(dist.group.WORLD if function == "init_process_group" else group)
        return group

    return handle


if __name__ == "__main__":
    for name in ("init_process_group", "new_group", "split_group"):
        getattr(patches, name).apply(recording(name))
    probe.save = lambda _: probe.write({"calls": calls, "operations": operations})
    del sys.argv[0]
    runpy.run_path(str(Path(__file__).with_name(sys.argv[0])), run_name="__main__")
