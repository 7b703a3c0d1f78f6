"""How a function of torch's is patched. Like ``patches``, it imports no torch at its top."""

from __future__ import annotations

import functools
import gc
import importlib
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from rankgroups.errors import NativeUnavailable

#: Takes a call's arguments by name, defaults included, and what makes the call as torch would.
Handler = Callable[[dict[str, Any], Callable[[], Any]], Any]
#: Takes a call's positional and named arguments as they were passed.
Dispatch = Callable[[tuple[Any, ...], dict[str, Any]], Any]


@functools.cache
def c10d() -> types.ModuleType:
    return importlib.import_module("torch.distributed.distributed_c10d")


def _forward(*args: Any, _rankgroups: Callable[..., Any], **kwargs: Any) -> Any:
    return _rankgroups(args, kwargs)


def _hide_from_dynamo(code: types.CodeType) -> None:
    """Under ``torch.compile`` it skips torch's own frames here, and would trace ours."""
    frames = sys.modules["torch._C"]._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


def copy_of(
    function: types.FunctionType, scope: dict[str, Any] | None = None
) -> types.FunctionType:
    twin = types.FunctionType(
        function.__code__, scope or function.__globals__, function.__name__, function.__defaults__
    )
    twin.__kwdefaults__, twin.__annotations__ = function.__kwdefaults__, function.__annotations__
    return twin


def _arguments() -> dict[str, Any]:
    return locals()


def _binder(function: types.FunctionType) -> Callable[..., dict[str, Any]]:
    """Takes what ``function`` takes, and returns it by name, defaults included. ``inspect`` would
    need longer for this than torch does for a non-member's whole call.
    """
    code, binder = function.__code__, copy_of(function, globals())
    stars = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    count = code.co_argcount + code.co_kwonlyargcount + stars.bit_count()
    binder.__code__ = _arguments.__code__.replace(
        co_argcount=code.co_argcount,
        co_posonlyargcount=code.co_posonlyargcount,
        co_kwonlyargcount=code.co_kwonlyargcount,
        co_nlocals=count,
        co_varnames=code.co_varnames[:count],
        co_flags=_arguments.__code__.co_flags | stars,
    )
    return binder


def _within(wrapper: Any) -> Iterator[object]:
    """A function and what it holds, nearest first. Not every wrapper says what it wraps."""
    yield inspect.unwrap(wrapper) if hasattr(wrapper, "__wrapped__") else wrapper
    queue, seen = [wrapper], {id(wrapper)}
    for held in itertools.islice(queue, 200_000):
        yield held
        for inner in () if isinstance(held, types.ModuleType) else gc.get_referents(held):
            if id(inner) not in seen:
                seen.add(id(inner))
                queue.append(inner)


class Patch:
    """Hands the calls of one function of ``distributed_c10d`` to a handler.

    It replaces the function's code and not its name. So it also catches callers that imported the
    function earlier, and lies beneath every wrapper, whether that came before it or comes after.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._target: types.FunctionType | None = None
        self._original: types.FunctionType | None = None
        self.is_applied = False
        #: Gets the arguments before torch's own code runs, with or without a handler.
        self.prepare: Callable[[dict[str, Any]], None] | None = None

    def original(self) -> types.FunctionType | None:
        """The function as torch wrote it, if this torch has it."""
        if self._original is None and hasattr(c10d(), self.name):
            found: Any = next(filter(self._is_torchs, _within(getattr(c10d(), self.name))), None)
            self._target, self._original = found, found and copy_of(found)
        return self._original

    def _is_torchs(self, function: object) -> bool:
        return (
            isinstance(function, types.FunctionType)
            and function.__globals__ is vars(c10d())
            and function.__code__.co_name == self.name
        )

    def apply(self, handler: Handler) -> None:
        original, target = self.original(), self._target
        if original is None or target is None:
            raise NativeUnavailable(
                f"this torch has no {self.name}, so its calls cannot be routed; upgrade "
                "rankgroups, or call init_dist"
            )
        self._binder = _binder(original)

        def dispatch(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            stock = functools.partial(original, *args, **kwargs)
            if (arguments := self.bind(args, kwargs)) is None:
                return stock()
            if (prepare := self.prepare) is None:
                return handler(arguments, stock)
            return handler(arguments, lambda: (prepare(arguments), stock())[1])

        self.is_applied, self._dispatch = True, dispatch
        target.__kwdefaults__ = {"_rankgroups": dispatch}
        target.__code__ = _forward.__code__.replace(co_name=self.name)
        _hide_from_dynamo(target.__code__)
        vars(target)["__wrapped__"] = original

    def put_first(self, shortcut: Callable[..., Any]) -> None:
        """Until the next ``apply``, each call goes to ``shortcut``, after the ``Dispatch`` that
        would have taken it.
        """
        if self.is_applied and self._target is not None:
            self._target.__kwdefaults__ = {
                "_rankgroups": types.MethodType(shortcut, self._dispatch)
            }

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """Returns a call's arguments by name, or ``None`` if they do not fit the function."""
        try:
            return self._binder(*args, **kwargs)
        except TypeError:
            return None

    def leave_to_torch(self) -> None:
        """Has torch's own code take the calls, after ``prepare`` if there is one."""
        if self.prepare is not None:
            self.apply(lambda _, stock: stock())
        elif self._target is not None and self._original is not None:
            self._target.__code__ = self._original.__code__
            self._target.__kwdefaults__ = self._original.__kwdefaults__
            vars(self._target).pop("__wrapped__", None)
        self.is_applied = False

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        """Of the arguments that have one."""
        original = self.original()
        assert original is not None
        code, values = original.__code__, original.__defaults__ or ()
        names = code.co_varnames[code.co_argcount - len(values) : code.co_argcount]
        return dict(zip(names, values, strict=True)) | (original.__kwdefaults__ or {})
