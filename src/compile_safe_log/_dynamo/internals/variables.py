"""Look at Dynamo's variables without realizing them, which would add guards.

A value from outside the frame starts as a lazy variable, and is realized when Dynamo needs it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from compile_safe_log._dynamo.internals import names, releases
from compile_safe_log._dynamo.internals.protocols import (
    Fake,
    Source,
    Translator,
    Variable,
)
from compile_safe_log._plan.nodes import SCALARS, UNKNOWN

_ATTRIBUTES = names.GetAttrVariable, names.CallMethodVariable, names.BoundBuiltinMethodVariable


def is_a(variable: object, *kinds: type) -> bool:
    """Return what `isinstance` would, without realizing a lazy variable."""
    return issubclass(type(variable), kinds)


def field(variable: object, name: str) -> Any:
    """Return a field that `names` lists for the variable's class."""
    return vars(variable)[name]


def unwrap(variable: Any) -> Variable:
    """Return the variable behind a lazy one that has been realized already."""
    while issubclass(type(variable), names.LazyVariableTracker) and variable.is_realized():
        variable = variable.unwrap()
    return variable  # type: ignore[no-any-return]


def is_unrealized(variable: object) -> bool:
    """Return whether this stands for a value from outside that has no guards yet."""
    cache: Any = vars(variable).get("_cache")
    is_pending = type(cache) is names.LazyCache and cache.vt is None
    return is_pending and type(cache.value) is not names.LazySymNodeFormatString


def is_unrealized_scalar(variable: object) -> bool:
    """Return whether this is an unrealized number, string or None."""
    return is_unrealized(variable) and type(field(variable, "_cache").value) in SCALARS


def lazy_arithmetic(variable: object) -> tuple[Any, list[Variable]] | None:
    """Return the operator and operands, if Dynamo has put off a sum of unrealized numbers."""
    cache: Any = vars(variable).get("_cache")
    return (cache.op, cache.args) if type(cache) is names.ComputedLazyCache else None


def is_tensor(variable: object) -> bool:
    """Return whether a variable stands for a tensor, and not a NumPy array."""
    if is_unrealized(variable):
        return issubclass(type(real_value(variable)), torch.Tensor)
    return is_a(unwrap(variable), names.TensorVariable) and not is_a(
        unwrap(variable), names.NumpyNdarrayVariable
    )


def is_new(variable: Variable) -> bool:
    """Return whether the compiled code has made this object, so that there is no real one."""
    return is_a(variable.mutation_type, names.AttributeMutationNew, names.ValueMutationNew)


def is_iterator(variable: object) -> bool:
    """Return whether a variable stands for an iterator or a generator."""
    return is_a(
        unwrap(variable),
        names.IteratorVariable,
        names.ListIteratorVariable,
        names.LocalGeneratorObjectVariable,
    )


def real_value(variable: object) -> Any:
    """Return the Python object that a variable stands for, or UNKNOWN."""
    found = unwrap(variable)
    return _reader_for(type(found))(found)


@functools.cache
def _reader_for(kind: type) -> Callable[[Variable], Any]:
    """Return how to read a class of variable. It is cached, because every call is asked."""
    if issubclass(kind, names.LazyVariableTracker):
        return lambda found: field(found, "_cache").value if is_unrealized(found) else UNKNOWN
    if issubclass(kind, (names.BuiltinVariable, names.BaseBuiltinVariable)):
        return lambda found: found.as_python_constant()
    if issubclass(kind, (names.UserMethodVariable, names.WrapperUserMethodVariable)):
        return lambda _: UNKNOWN
    if issubclass(kind, names.WrapperUserFunctionVariable):
        return lambda found: field(found, "wrapper_obj")
    if issubclass(kind, (names.UserFunctionVariable, names.PolyfilledFunctionVariable)):
        return lambda found: field(found, "fn")
    if issubclass(kind, names.UserDefinedObjectVariable):
        return lambda found: UNKNOWN if is_new(found) else _held_value(found)
    return _attribute_value if issubclass(kind, _ATTRIBUTES) else _held_value


def _held_value(variable: Variable) -> Any:
    return vars(variable).get("value", UNKNOWN)


def _attribute_value(variable: Variable) -> Any:
    owner, name = named_attribute(variable)
    if issubclass(type(kind := real_value(owner)), type):
        return vars(kind).get(name, UNKNOWN)
    return _held_value(variable)


def named_attribute(variable: object) -> tuple[Variable | None, str]:
    """Return the owner and the name, if this is an attribute that Dynamo has not resolved."""
    if not issubclass(type(variable), _ATTRIBUTES):
        return None, ""
    if is_a(variable, names.GetAttrVariable):
        return field(variable, "obj"), field(variable, "name")
    if is_a(variable, names.CallMethodVariable):
        return field(variable, "obj"), field(variable, "method_name")
    return field(variable, "obj"), field(variable, "descriptor").__name__


def bound_method(variable: object) -> tuple[Any, Variable] | None:
    """Return the real function and the variable for `self`, if this is a Python method."""
    fields = vars(variable)
    if is_a(variable, names.UserMethodVariable):
        function, owner = fields[names.METHOD_FUNCTION], fields[names.METHOD_SELF]
    elif is_a(variable, names.WrapperUserMethodVariable):
        function, owner = fields.get("wrapper_obj") or fields["fn"], fields["obj"]
    else:
        return None
    return real_value(function) if is_a(function, names.VariableTracker) else function, owner


def builtin_part(variable: Variable) -> Variable:
    """Return the dict, list, set or exception inside an instance of a subclass of one."""
    parts = (vars(variable).get(name) for name in names.BUILTIN_PARTS)
    return next((part for part in parts if part is not None), variable)


def python_type(variable: Variable) -> type | None:
    """Return the type of the value, or None if Dynamo does not know it."""
    if is_a(variable, names.ExceptionVariable):
        return field(variable, "exc_type")  # type: ignore[no-any-return]
    if is_a(variable, names.LoggingLoggerVariable):
        return type(field(variable, "value"))
    try:
        return variable.python_type()
    except NotImplementedError:
        return None


def literal_value(variable: object) -> Any:
    """Return the value of a constant that needs no further guard, or UNKNOWN."""
    found = unwrap(variable)
    return field(found, "value") if is_a(found, names.ConstantVariable) else UNKNOWN


def constant(value: object) -> Variable:
    """Return the variable for a constant."""
    return names.ConstantVariable.create(value)  # type: ignore[no-any-return]


def variable_for(tx: Translator, value: object, source: Source) -> Variable:
    """Return a variable for a value. It is unrealized if there is a source."""
    if source is None:
        return names.VariableTracker.build(tx, value)  # type: ignore[no-any-return]
    return names.LazyVariableTracker.create(value, source)  # type: ignore[no-any-return]


def attribute_source(source: Source, *path: str) -> Source:
    """Return the source of an attribute, or None if its owner has none."""
    for name in path:
        source = source and names.AttrSource(source, name)
    return source


def last_name(source: Source) -> str:
    """Return the attribute, the key or the global in which a source ends."""
    found = (getattr(source, key, None) for key in ("member", "index", "global_name"))
    return next((name for name in found if isinstance(name, str)), "")


def items_of(tx: Translator, iterable: Any) -> list[Variable]:
    """Return the variables that iterating gives."""
    if releases.HAS_UNPACK_ITERABLE:
        return list(names.unpack_iterable(tx, iterable))
    return list(iterable.force_unpack_var_sequence(tx))


def entries_of(table: Variable, which: str = "items") -> dict[Any, Variable]:
    """Return the entries of a dict or a set. Each key has its variable as `vt`."""
    return field(table, which)  # type: ignore[no-any-return]


def variables_in(roots: Iterable[object]) -> list[Variable]:
    """Return every variable in or under `roots`."""
    found: list[Variable] = []
    names.VariableTracker.visit(found.append, list(roots))
    return found


def fake_of(variable: Variable) -> Fake:
    """Return the fake tensor of a tensor's variable."""
    return variable.as_proxy().node.meta["example_value"]


def source_name(source: Source) -> str:
    """Return the expression by which guards reach a source, such as `L['self'].log`."""
    return source.name() if releases.SOURCE_NAME_IS_METHOD else source.name  # type: ignore[no-any-return]
