"""Look at Dynamo's variables without realizing them, which would add guards.

A value from outside the frame starts as a lazy variable. It is *unrealized* until something needs to
know what it is.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from compile_safe_log._dynamo.internals import names, releases
from compile_safe_log._dynamo.internals.protocols import (
    Fake,
    SideEffects,
    Source,
    Translator,
    Variable,
)
from compile_safe_log._plan.nodes import SCALARS, UNKNOWN

_ATTRIBUTES = names.GetAttrVariable, names.CallMethodVariable, names.BoundBuiltinMethodVariable


def is_a(variable: object, *kinds: type) -> bool:
    """Like `isinstance`, which realizes a lazy variable."""
    return issubclass(type(variable), kinds)


def field(variable: object, name: str) -> Any:
    """A field that `names` lists for the variable's class."""
    return vars(variable)[name]


def unwrap(variable: Any) -> Variable:
    """The variable behind a lazy one that has been realized already."""
    while issubclass(type(variable), names.LazyVariableTracker) and variable.is_realized():
        variable = variable.unwrap()
    return variable  # type: ignore[no-any-return]


def is_unrealized(variable: object) -> bool:
    cache: Any = vars(variable).get("_cache")
    is_pending = type(cache) is names.LazyCache and cache.vt is None
    return is_pending and type(cache.value) is not names.LazySymNodeFormatString


def is_unrealized_scalar(variable: object) -> bool:
    return is_unrealized(variable) and type(field(variable, "_cache").value) in SCALARS


def lazy_arithmetic(variable: object) -> tuple[Any, list[Variable]] | None:
    """The operator and the operands, if Dynamo itself has put off a sum of unrealized numbers."""
    cache: Any = vars(variable).get("_cache")
    return (cache.op, cache.args) if type(cache) is names.ComputedLazyCache else None


def is_tensor(variable: object) -> bool:
    if is_unrealized(variable):
        return issubclass(type(real_value(variable)), torch.Tensor)
    return is_a(unwrap(variable), names.TensorVariable) and not is_a(
        unwrap(variable), names.NumpyNdarrayVariable
    )


def is_new(variable: Variable) -> bool:
    """Whether the compiled code has made this object, so that there is no real one."""
    return is_a(variable.mutation_type, names.AttributeMutationNew, names.ValueMutationNew)


def is_iterator(variable: object) -> bool:
    return is_a(
        unwrap(variable),
        names.IteratorVariable,
        names.ListIteratorVariable,
        names.LocalGeneratorObjectVariable,
    )


def real_value(variable: object) -> Any:
    """The Python object that a variable stands for, or UNKNOWN."""
    found = unwrap(variable)
    return _reader_for(type(found))(found)


@functools.cache
def _reader_for(kind: type) -> Callable[[Variable], Any]:
    """Chosen once for each class, because every call and attribute that Dynamo traces is asked."""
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
    """The owner and the name, if this is an attribute that Dynamo has not resolved."""
    if not issubclass(type(variable), _ATTRIBUTES):
        return None, ""
    if is_a(variable, names.GetAttrVariable):
        return field(variable, "obj"), field(variable, "name")
    if is_a(variable, names.CallMethodVariable):
        return field(variable, "obj"), field(variable, "method_name")
    return field(variable, "obj"), field(variable, "descriptor").__name__


def bound_method(variable: object) -> tuple[Any, Variable] | None:
    """The real function and the variable for `self`, if this is a method written in Python."""
    fields = vars(variable)
    if is_a(variable, names.UserMethodVariable):
        function, owner = fields[names.METHOD_FUNCTION], fields[names.METHOD_SELF]
    elif is_a(variable, names.WrapperUserMethodVariable):
        function, owner = fields.get("wrapper_obj") or fields["fn"], fields["obj"]
    else:
        return None
    return real_value(function) if is_a(function, names.VariableTracker) else function, owner


def builtin_part(variable: Variable) -> Variable:
    """The dict, list, set or exception inside an instance of a subclass of one."""
    parts = (vars(variable).get(name) for name in names.BUILTIN_PARTS)
    return next((part for part in parts if part is not None), variable)


def store_field(effects: SideEffects, owner: Variable, name: str, value: Variable) -> None:
    """Set an attribute that no descriptor stands behind."""
    has_dict = is_a(owner, names.UserDefinedObjectVariable) and hasattr(
        field(owner, "value"), "__dict__"
    )
    store = getattr(effects, names.STORE_IN_DICT) if has_dict and names.STORE_IN_DICT else None
    (store or effects.store_attr)(owner, name, value)


def python_type(variable: Variable) -> type | None:
    if is_a(variable, names.ExceptionVariable):
        return field(variable, "exc_type")  # type: ignore[no-any-return]
    if is_a(variable, names.LoggingLoggerVariable):
        return type(field(variable, "value"))
    try:
        return variable.python_type()
    except NotImplementedError:
        return None


def literal_value(variable: object) -> Any:
    """The value of a constant that needs no further guard, or UNKNOWN."""
    found = unwrap(variable)
    return field(found, "value") if is_a(found, names.ConstantVariable) else UNKNOWN


def constant(value: object) -> Variable:
    return names.ConstantVariable.create(value)  # type: ignore[no-any-return]


def variable_for(tx: Translator, value: object, source: Source) -> Variable:
    """An unrealized variable, if there is a source."""
    if source is None:
        return names.VariableTracker.build(tx, value)  # type: ignore[no-any-return]
    return names.LazyVariableTracker.create(value, source)  # type: ignore[no-any-return]


def attribute_source(source: Source, *path: str) -> Source:
    for name in path:
        source = source and names.AttrSource(source, name)
    return source


def last_name(source: Source) -> str:
    """The attribute, the key or the global in which a source ends."""
    found = (getattr(source, key, None) for key in ("member", "index", "global_name"))
    return next((name for name in found if isinstance(name, str)), "")


def items_of(tx: Translator, iterable: Any) -> list[Variable]:
    if releases.HAS_UNPACK_ITERABLE:
        return list(names.unpack_iterable(tx, iterable))
    return list(iterable.force_unpack_var_sequence(tx))


def entries_of(table: Variable, which: str = "items") -> dict[Any, Variable]:
    """Those of a dict or a set. Each key has its variable as `vt`."""
    return field(table, which)  # type: ignore[no-any-return]


def variables_in(roots: Iterable[object]) -> list[Variable]:
    """Every variable in or under `roots`."""
    found: list[Variable] = []
    names.VariableTracker.visit(found.append, list(roots))
    return found


def fake_of(variable: Variable) -> Fake:
    return variable.as_proxy().node.meta["example_value"]
