"""All that a program can see of its groups, but for the differences that docs/routing.md lists."""

import ctypes
import os
import pickle
import socket
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh


def outcome(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except Exception as error:
        return type(error)


def alive(references, seconds=0):
    """For each weak reference, whether its object is still there once it has had so long to go."""
    deadline = time.monotonic() + seconds
    while any(each() is not None for each in references) and time.monotonic() < deadline:
        time.sleep(0.005)
    return [each() is not None for each in references]


@contextmanager
def hooked(group):
    """The name and the work of each operation meanwhile, on a torch that has hooks."""
    calls = []
    if has_hooks := hasattr(group, "register_post_hook"):
        group.register_post_hook(77, lambda call: calls.append((str(call.name), call.work)))
    yield calls
    if has_hooks:
        group.unregister_post_hook(77)


def attributes(owner, wanted):
    names = [name for name in dir(type(owner)) if wanted(name) and not name.startswith("_pybind")]
    values = {name: outcome(getattr, owner, name) for name in names}
    return {
        name: value for name, value in values.items() if type(value) is type or not callable(value)
    }


def backend(group):
    own = group._get_backend(group._device_types[0])
    options = attributes(own.options, lambda name: not name.startswith("__"))
    if "_devices" in options:
        options["_devices"] = len(options["_devices"])
    if "config" in options:
        options["config"] = attributes(options["config"], lambda name: not name.startswith("_"))
        if isinstance(name := options["config"].get("comm_name"), str):
            options["config"]["comm_name"] = name.removesuffix(group.group_name)
    # A split is a difference.
    options.pop("split_from", None), options.pop("split_color", None)
    options["group_name"] = options["group_name"] == group.group_name
    options["global_ranks_in_group"] = options["global_ranks_in_group"] or [*range(own.size())]
    supports = attributes(own, lambda name: name.startswith("supports_"))
    return {"itself": (type(own), own.name(), own.rank(), own.size()), **options, **supports}


def registered(group):
    world = c10d._world
    return {
        "class": type(group),
        "description": group.group_desc,
        "ranks": world.pg_group_ranks[group],
        "backend": (world.pg_map[group][0], world.pg_backend_config[group]),
        "tag": world.pg_to_tag[group] == f"ptd:{group.group_name}",
        "found by tag": [group in world.tags_to_pg[tag] for tag in ("", world.pg_to_tag[group])],
        "found by name": c10d._resolve_process_group(world.pg_names[group]) is group,
        "devices": (sorted(map(str, group._device_types)), group.bound_device_id),
        "supports": attributes(group, lambda name: name.startswith("supports_")),
        **{f"its backend's {name}": value for name, value in backend(group).items()},
        "pickled as": pickled_names(group),
    }


def pickled_names(group):
    mesh = DeviceMesh("cpu", dist.get_process_group_ranks(group), _init_backend=False)
    mesh._dim_group_names = [group.group_name]
    return mesh.__reduce_ex__(pickle.DEFAULT_PROTOCOL)[2]["_dim_group_names"]


def log_level():
    """Of torch's C++."""
    library = ctypes.CDLL(f"{torch.__path__[0]}/lib/libc10.so")
    return ctypes.c_int.in_dll(library, "FLAGS_caffe2_log_level").value


def in_a_child(function):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        os.write(writer, pickle.dumps(outcome(function)))
        os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        result = pickle.load(pipe)
    os.waitpid(child, 0)
    return result


def tcp_sockets():
    """The local port of each, and its peer's, which a listener lacks."""
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                with socket.socket(fileno=os.dup(descriptor)) as own:
                    if own.family in (socket.AF_INET, socket.AF_INET6):
                        peer = outcome(lambda: own.getpeername()[1])
                        found.append((own.getsockname()[1], None if peer is OSError else peer))
    return found


def everything():
    return {
        "place": (dist.get_rank(), dist.get_world_size(), dist.get_backend()),
        **{
            f"group {index}, {name}": value
            for index, group in enumerate(c10d._world.pg_names)
            for name, value in registered(group).items()
        },
        "count": dist.get_pg_count(),
        "levels": (dist.get_debug_level().name, log_level()),
        "CUDA": torch.cuda.is_initialized(),
    }


def thread_names():
    return [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
