"""The `deferred` decorator."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., object])

_marked: weakref.WeakSet[object] = weakref.WeakSet()


def deferred(function: _Function) -> _Function:
    """Treat calls to `function` in compiled code like log calls: run them after the graph.

    The function gets each tensor as it was at the call. It must return nothing, and the compiled
    code must not depend on what it does. Eager calls are unchanged.
    """
    if isinstance(function, (staticmethod, classmethod)):
        deferred(function.__func__)
        return function
    if not callable(function) or isinstance(function, type):
        raise TypeError(
            f"deferred() got {function!r}, which is not a function. "
            "Write @compile_safe_log.deferred, without brackets, above a def."
        )
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise TypeError(
            f"deferred() got {function!r}, whose body runs only when its result is used. "
            "Defer a plain function that returns nothing."
        )
    if isinstance(function, FunctionType):
        _marked.add(function)  # no wrapper, whose frame `stacklevel` would count
        return cast(_Function, function)

    @functools.wraps(function, updated=())
    def call(*args: object, **kwargs: object) -> object:
        return function(*args, **kwargs)

    _marked.add(call)
    return cast(_Function, call)


def is_deferred(target: object) -> bool:
    return type(target) is FunctionType and target in _marked
