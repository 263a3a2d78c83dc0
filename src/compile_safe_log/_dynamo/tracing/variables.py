"""Look at Dynamo's variables without realising them, which would add guards."""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo import utils, variables
from torch._dynamo.variables.lazy import LazyVariableTracker

from compile_safe_log._dynamo.tracing.speculative import Speculative
from compile_safe_log._plan.nodes import UNKNOWN

_SCALARS = (int, float, bool, str, type(None))


def is_a(variable: Any, *kinds: type) -> bool:
    """Like `isinstance`, which realises a lazy variable."""
    return issubclass(type(variable), kinds)


def settled(variable: Any) -> Any:
    """The variable behind a lazy one that has been realised already."""
    while is_a(variable, LazyVariableTracker) and variable.is_realized():
        variable = variable.unwrap()
    return variable


def is_unread(variable: Any) -> bool:
    """Whether this is a value from outside the frame that nothing has looked at so far."""
    return (
        is_a(variable, LazyVariableTracker)
        and not is_a(variable, Speculative)
        and not variable.is_realized()
        and getattr(variable._cache, "source", None) is not None
        and type(variable._cache.value).__name__ != "LazySymNodeFormatString"
    )


def is_unread_scalar(variable: Any) -> bool:
    return is_unread(variable) and type(variable._cache.value) in _SCALARS


def is_tensor(variable: Any) -> bool:
    if is_unread(variable):
        return issubclass(type(variable._cache.value), torch.Tensor)
    return is_a(settled(variable), variables.TensorVariable)


def real_value(variable: Any) -> Any:
    """The Python object that a variable stands for, or UNKNOWN."""
    variable = settled(variable)
    if is_a(variable, LazyVariableTracker):
        return variable._cache.value if is_unread(variable) else UNKNOWN
    fields = vars(variable)
    if "obj" in fields or "im_self" in fields:
        owner, name = named_attribute(variable)
        kind = real_value(owner) if name else None
        is_class = issubclass(type(kind), type)
        return vars(kind).get(name, UNKNOWN) if is_class else UNKNOWN
    if type(variable).__name__.endswith("BuiltinVariable"):
        return variable.as_python_constant()
    return _first(fields, "wrapper_obj", "fn", "value")


def named_attribute(variable: Any) -> tuple[Any, str]:
    """The owner and the name, if this is an attribute that Dynamo has not resolved."""
    fields = vars(variable)
    name = fields.get("name") or fields.get("method_name")
    return (fields["obj"], name) if "obj" in fields and isinstance(name, str) else (None, "")


def bound_method(variable: Any) -> tuple[Any, Any]:
    """The real function and the variable for `self`, if this is a method. Else UNKNOWN twice."""
    fields = vars(variable)
    function = _first(fields, "wrapper_obj", "fn", "im_func")
    if is_a(function, variables.VariableTracker):
        function = real_value(function)
    owner = _first(fields, "obj", "im_self")
    return (UNKNOWN, UNKNOWN) if function is UNKNOWN or owner is UNKNOWN else (function, owner)


def constant_value(variable: Any) -> Any:
    """The value of a constant, which is guarded from now on, or UNKNOWN."""
    if is_a(variable, Speculative) or not variable.realize().is_python_constant():
        return UNKNOWN
    return variable.as_python_constant()


def items_of(tx: Any, iterable: Any) -> list[Any]:
    if hasattr(utils, "unpack_iterable"):
        return list(utils.unpack_iterable(tx, iterable))
    return list(iterable.force_unpack_var_sequence(tx))


def leaves(roots: Any) -> list[Any]:
    """Every variable in or under `roots`."""
    found: list[Any] = []
    variables.VariableTracker.visit(found.append, roots)
    return found


def _first(fields: dict[str, Any], *names: str) -> Any:
    for name in names:
        if name in fields:
            return fields[name]
    return UNKNOWN
