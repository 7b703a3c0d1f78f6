"""Turns each routed call of torch's into a request, or leaves it to torch.

Each function takes the call's arguments, what makes the call as torch would, and a ``Record``.
"""

from rankgroups._adapters.routes.errors import add_torchs_class
from rankgroups._adapters.routes.group import new_group
from rankgroups._adapters.routes.outsiders import Shortcut
from rankgroups._adapters.routes.world import init_process_group
from rankgroups._calls.engines import choice

__all__ = ["Shortcut", "add_torchs_class", "init_process_group", "load", "new_group"]


def load() -> None:
    choice.load(["gloo"])
