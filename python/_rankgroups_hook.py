"""Switches routing on as soon as the program has imported torch.

rankgroups.pth imports this at the start of each interpreter that has RANKGROUPS_INSTALL set. It
lies outside the package so that nothing else is imported until then.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def _route() -> None:
    # The program may have unset it since, and a build of torch may lack torch.distributed.
    if _is_on() and sys.modules["torch"].distributed.is_available():
        from rankgroups._adapters.routing import switch_on

        switch_on()


def _is_on() -> bool:
    value = os.environ.get("RANKGROUPS_INSTALL", "")
    if value.lower() not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ValueError(f"RANKGROUPS_INSTALL is {value!r}; set it to 1 or 0")
    return value.lower() in ("1", "true", "yes", "on")


class _Loader:
    """Stands in for torch's loader until the module is executed."""

    def __init__(self, spec: "ModuleSpec") -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        _route()


class _Finder:
    """Stays, because a program may look torch up long before it imports it."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "ModuleSpec | None":
        if name != "torch" or self._searching:
            return None
        import importlib.util

        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


def route_once_torch_is_imported() -> None:
    if "torch" in sys.modules:
        _route()
    elif not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
