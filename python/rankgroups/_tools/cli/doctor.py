"""Check this installation and this host, and give the cure for each problem."""

import argparse
import os
import resource
import site
import socket
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from rankgroups import _core
from rankgroups._layout import environment
from rankgroups._tools.cli.common import Output
from rankgroups._tools.tables import table
from rankgroups.errors import NativeUnavailable

# Rank 0's store holds a descriptor per rank, and a second for each that is kept waiting.
_SPARE_DESCRIPTORS = 1024


@dataclass(frozen=True)
class Finding:
    topic: str
    status: Literal["ok", "note", "problem"]
    detail: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(options: argparse.Namespace) -> Output:
    findings = [*_torch_findings(), _switch(), _interface(), _descriptors()]
    rows = [(finding.topic, finding.status, finding.detail) for finding in findings]
    return Output(
        table(("check", "status", "detail"), rows),
        {"findings": [asdict(finding) for finding in findings]},
        ok=all(finding.status != "problem" for finding in findings),
    )


def _torch_findings() -> Iterator[Finding]:
    try:
        import torch
        import torch.distributed as dist
    except ImportError as error:
        yield Finding("torch", "problem", f"{error}; install torch 2.9.1 or later")
        return
    cuda, hip = torch.version.cuda, torch.version.hip
    flavour = f"ROCm {hip}" if hip else f"CUDA {cuda}" if cuda else "no CUDA or ROCm"
    yield Finding("torch", "ok", f"{torch.__version__}, {flavour}, in {torch.__path__[0]}")
    if not dist.is_available() or not dist.is_gloo_available():
        yield Finding("backends", "problem", "this torch has no gloo; install a build that does")
        return
    backends = [
        name for name in ("gloo", "nccl", "xccl") if getattr(dist, f"is_{name}_available")()
    ]
    gpus = torch.cuda.device_count()
    yield Finding("backends", "ok", f"{', '.join(backends)}; {gpus} GPUs visible")
    yield _module("host", needed=True)
    if "nccl" in backends:
        yield _module("nccl", needed=gpus > 0)


def _module(module: str, needed: bool) -> Finding:
    from rankgroups._build import cache, loader
    from rankgroups._build.recipe import BuildError, find_compiler

    topic = f"{module} module"
    try:
        if cache.find(name := loader.variant(module)) is not None:
            load = loader.load_host if module == "host" else loader.load_nccl
            return Finding(topic, "ok", str(load()))
        if not needed:
            return Finding(topic, "ok", "not compiled, and not needed without a GPU")
        loader.recipe_for(name)
        find_compiler()
        cache.require_permission()
    except (BuildError, NativeUnavailable) as error:
        return Finding(topic, "problem" if needed else "note", cache.explained(error))
    return Finding(topic, "note", "compiles at first use; run `rankgroups build` to do it now")


def _switch() -> Finding:
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    if any(Path(folder, "rankgroups.pth").exists() for folder in folders):
        return Finding("routing", "ok", "RANKGROUPS_INSTALL=1 switches it on")
    return Finding(
        "routing",
        "note",
        "RANKGROUPS_INSTALL does nothing, since rankgroups.pth is in no site-packages, as after "
        "`pip install --target`; start each rank with `python -m rankgroups.run`",
    )


def _interface() -> Finding:
    if names := environment.gloo_interfaces():
        present = [name for _, name in socket.if_nameindex()]
        if absent := [name for name in names if name not in present]:
            cure = f"unset it, or choose from {', '.join(present)}"
            return Finding(
                "interface", "problem", f"GLOO_SOCKET_IFNAME names {absent[0]!r}; {cure}"
            )
        return Finding("interface", "ok", f"{', '.join(names)}, from GLOO_SOCKET_IFNAME")
    if not (store := os.environ.get("MASTER_ADDR")):
        return Finding(
            "interface", "note", "the one that routes to the store; set MASTER_ADDR to see it"
        )
    try:
        source = _core.source_for(store.strip("[]"))
    except OSError as error:
        cure = "set it to an address that this host can reach"
        return Finding("interface", "problem", f"no route to MASTER_ADDR={store} ({error}); {cure}")
    return Finding("interface", "ok", f"{source}, which routes to the store at {store}")


def _descriptors() -> Finding:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    world_size = os.environ.get("WORLD_SIZE", "")
    needed = _SPARE_DESCRIPTORS + (2 * int(world_size) if world_size.isdecimal() else 0)
    if 0 <= limit < needed:
        return Finding("descriptors", "problem", f"the limit is {limit}; run `ulimit -n {needed}`")
    served = (limit - _SPARE_DESCRIPTORS) // 2
    return Finding("descriptors", "ok", f"the limit is {limit}, enough to serve {served} ranks")
