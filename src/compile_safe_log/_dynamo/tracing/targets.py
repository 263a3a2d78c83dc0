"""Find the log callable behind the variable that is being called."""

from __future__ import annotations

import dataclasses
import functools
from types import MethodType
from typing import Any

from torch._dynamo.source import AttrSource
from torch._dynamo.variables.functions import FunctoolsPartialVariable
from torch._dynamo.variables.lazy import LazyVariableTracker

from compile_safe_log._dynamo.tracing.speculative import HostValue, MethodReference
from compile_safe_log._dynamo.tracing.variables import (
    bound_method,
    is_a,
    is_unread,
    named_attribute,
    real_value,
    settled,
)
from compile_safe_log._plan.nodes import UNKNOWN
from compile_safe_log._policy.callees import Callee, family_of, function_callee, method_callee


@dataclasses.dataclass
class Target:
    """A log call: `receiver.method_name(...)`, or else `function(...)`."""

    callee: Callee
    args: list[Any]
    kwargs: dict[str, Any]
    receiver: Any = None
    method_name: str = ""
    function: Any = None  # its variable, if it has one
    passes_receiver: bool = False  # as in `Logger.info(log, ...)`
    method_source: Any = None  # of the function in a bound method that came from outside


def receiver_value(variable: Any) -> Any:
    """The logger, or the like, that a variable stands for. UNKNOWN if it is none."""
    variable = settled(variable)
    if is_a(variable, HostValue):
        value = variable.step.example
    elif "New" in type(variable.mutation_type).__name__:
        return UNKNOWN  # made by the compiled code: Dynamo holds a blank instance
    else:
        value = real_value(variable)
    return value if family_of(value) else UNKNOWN


def is_log_function(variable: Any) -> bool:
    variable = settled(variable)
    if is_a(variable, FunctoolsPartialVariable):
        return is_log_function(variable.func)
    real = real_value(variable)
    while type(real) is functools.partial:
        real = real.func
    if type(real) is MethodType:
        return bool(_class_method(real.__func__, real.__self__) or function_callee(real.__func__))
    return function_callee(real) is not None or find_target(variable, [], {}) is not None


def find_target(function: Any, args: list[Any], kwargs: dict[str, Any]) -> Target | None:
    function = settled(function)
    if is_a(function, MethodReference):
        if function.callee is None:
            return None
        return Target(function.callee, args, kwargs, function.receiver, function.method_name)
    real = real_value(function)
    if type(real) is functools.partial and is_unread(function):
        function = function.realize()
    if is_a(function, FunctoolsPartialVariable):
        return find_target(function.func, [*function.args, *args], function.keywords | kwargs)

    owner, name = named_attribute(function)
    if name and (callee := method_callee(receiver_value(owner), name)):
        return Target(callee, args, kwargs, owner, name)
    if type(real) is MethodType and (source := function.source) is not None:
        if not (_class_method(real.__func__, real.__self__) or function_callee(real.__func__)):
            return None
        owner = LazyVariableTracker.create(real.__self__, AttrSource(source, "__self__"))
        target = _function_target(real.__func__, None, [owner, *args], kwargs)
        return target and dataclasses.replace(target, method_source=AttrSource(source, "__func__"))
    if real is not UNKNOWN:
        return _function_target(real, function, args, kwargs)
    real, owner = bound_method(function)
    return None if real is UNKNOWN else _function_target(real, None, [owner, *args], kwargs)


def _function_target(
    real: Any, function: Any, args: list[Any], kwargs: dict[str, Any]
) -> Target | None:
    if args and (callee := _class_method(real, receiver_value(args[0]))):
        return Target(callee, args[1:], kwargs, args[0], "", function, passes_receiver=True)
    callee = function_callee(real)
    return Target(callee, args, kwargs, function=function) if callee else None


def _class_method(function: Any, receiver: Any) -> Callee | None:
    """The callee, if `function` is a logging method of one of the receiver's classes."""
    if family_of(receiver) is None:
        return None
    kind = receiver if isinstance(receiver, type) else type(receiver)
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if member is function or (type(member) is classmethod and member.__func__ is function):
                callee = method_callee(receiver, name)
                return callee and dataclasses.replace(callee, function=function)
    return None
