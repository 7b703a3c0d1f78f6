"""Which parts of torch's distributed package the program has replaced.

The lists hold what torch's own calls reach and routed ones do not. Names that this torch lacks are
ignored. ``tests/ranks/test_patched_torch.py`` derives the lists anew from torch's code.
"""

import importlib
import inspect
import operator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NewType

from rankgroups import _core
from rankgroups._torch import features
from rankgroups._torch.private import bindings, c10d

# torch.distributed has a function under this module's name.
_rendezvous = importlib.import_module("torch.distributed.rendezvous")
_BoundByPybind = type(vars(bindings.Store)["set"])
#: It only catches an error that torch 2.10 and older raise on a gloo world.
_DEEPSPEEDS_WRAPPER = (
    "deepspeed.comm.torch",
    "_ensure_gloo_subgroup_split.<locals>._new_process_group_helper",
)


def is_torchs(value: Any, name: str) -> bool:
    """Whether it is what torch defines under that name. A wrapper may copy a function's name and
    module, and a proxy its class, but neither can copy its type, globals and code.
    """
    if type(value) is _BoundByPybind:
        value = value.__func__
    if type(value) is FunctionType:
        if (value.__globals__.get("__name__"), value.__qualname__) == _DEEPSPEEDS_WRAPPER:
            return is_torchs(inspect.getclosurevars(value).nonlocals.get("original"), name)
        if not value.__globals__.get("__name__", "").startswith(("torch.", "rankgroups.")):
            return False
        # The program may have put one of torch's decorators on a function of its own, and ours
        # wrap torch's.
        return value.__code__.co_name == name or is_torchs(vars(value).get("__wrapped__"), name)
    if not issubclass(type(value), (type, BuiltinFunctionType, NewType)):
        return False
    is_named = value.__name__ == name or value is getattr(bindings, name, None)
    return is_named and str(value.__module__).startswith("torch.")


class Names:
    """Functions, classes and methods of one module. A class method's path ends in ``__func__``."""

    def __init__(self, module: ModuleType, paths: str) -> None:
        self._module = module
        found = {path: self._find(path) for path in paths.split()}
        self._paths = [
            path for path, value in found.items() if value or self._find(_without_func(path))
        ]
        self.parts = [path.split(".") for path in self._paths]
        self._read = operator.attrgetter("__name__", *self._paths)
        self._unchanged: tuple[object, ...] = ()
        self._first_replaced(found)

    def replaced(self) -> str | None:
        """Returns the full name of the first that is not torch's. Every routed call asks."""
        try:
            is_unchanged = _core.are_identical(self._read(self._module), self._unchanged)
        except AttributeError:
            is_unchanged = False
        if is_unchanged:
            return None
        return self._first_replaced({path: self._find(path) for path in self._paths})

    def _first_replaced(self, found: dict[str, object]) -> str | None:
        for path in self._paths:
            name = _without_func(path)
            if not is_torchs(found[path], name.rpartition(".")[2]):
                return f"{self._module.__name__}.{name}"
        self._unchanged = self._module.__name__, *map(found.get, self._paths)
        return None

    def _find(self, path: str) -> object:
        try:
            return operator.attrgetter(path)(self._module)
        except AttributeError:
            return None


def _without_func(path: str) -> str:
    return path.removesuffix(".__func__")


#: A routed world calls these, through torch's rendezvous, if any of them has been replaced.
STORE_MAKERS = Names(
    _rendezvous,
    """_create_c10d_store _agent_store_serves _torchelastic_use_agent_store
    _get_use_libuv_from_query_dict TCPStore TCPStore.__init__ FileStore FileStore.__init__""",
)
#: These may choose the ranks too.
_RENDEZVOUS = Names(_rendezvous, "_rendezvous_helper _query_to_dict")
_TO_RENDEZVOUS = Names(c10d, "rendezvous Store.set_timeout")
WORLD = Names(c10d, "set_pytorch_distributed_envs_from_justknobs")
GROUP = Names(
    c10d,
    """_check_valid_timeout _process_group_name _hash_ranks_to_str _new_process_group_helper
    _is_barrier_after_init
    _get_default_group _get_split_source _get_backend_name_for_device _register_pg_in_world
    _get_default_backend_type_for_backend_config _rank_not_in_group get_rank is_initialized
    is_gloo_available not_none GroupName Backend Backend._ensure_backend_registered.__func__
    BackendConfig BackendConfig.__init__ BackendConfig.get_device_backend_map
    _DistributedBackendOptions _DistributedBackendOptions.__init__ PrefixStore PrefixStore.__init__
    ProcessGroup ProcessGroup.__init__ ProcessGroup.rank ProcessGroup.size
    ProcessGroup._get_backend ProcessGroup._set_default_backend ProcessGroup._register_backend
    ProcessGroup._set_group_name ProcessGroup._set_group_desc""",
)
SPLIT = Names(
    c10d, "_parse_backend_string ProcessGroup.split_group ProcessGroupNCCL.comm_split_count"
)
BY_LIBRARY = {
    "gloo": Names(
        c10d,
        """_create_gloo_process_group ProcessGroupGloo ProcessGroupGloo.__init__
        ProcessGroupGloo._set_sequence_number_for_group""",
    ),
    "nccl": Names(
        c10d,
        """_create_nccl_process_group _create_nccl2_process_group _nccl2_options _nccl2_device
        _process_group_color is_nccl_available ProcessGroupNCCL ProcessGroupNCCL.__init__
        ProcessGroupNCCL.eager_connect_single_device ProcessGroupNCCL.perform_nocolor_split
        ProcessGroupNCCL._set_sequence_number_for_group ProcessGroupNCCL2 ProcessGroupNCCL2.__init__
        ProcessGroupNCCL2.eager_connect_single_device ProcessGroupNCCL2.perform_nocolor_split
        ProcessGroupNCCL2.split""",
    ),
}


def any_for_groups() -> bool:
    return any(names.replaced() for names in (GROUP, *BY_LIBRARY.values()))


def holders_for_groups() -> list[tuple[dict[str, Any], set[str]]]:
    """Returns the dicts that hold what a ``new_group`` may reach, each with its keys for that."""
    names: set[str] = set()
    methods: dict[type, set[str]] = {}
    for each in (GROUP, *BY_LIBRARY.values()):
        for name, *rest in each.parts:
            names.add(name)
            for owner in getattr(vars(c10d).get(name), "__mro__", ())[:-1] if rest else ():
                methods.setdefault(owner, set()).add(rest[0])
                if rest[0] in vars(owner):
                    break
    return [(vars(c10d), names), *((features.namespace(own), methods[own]) for own in methods)]


def in_rendezvous(url: str) -> str | None:
    """What has been replaced on the way to the store maker, for one of torch's own schemes."""
    scheme = url.partition(":")[0].lower()
    if not is_torchs(_rendezvous._rendezvous_handlers.get(scheme), f"_{scheme}_rendezvous_handler"):
        return f"the rendezvous handler for {scheme}://"
    return _TO_RENDEZVOUS.replaced() or _RENDEZVOUS.replaced()
