"""Find the real callable behind the variable that is being called, under any binding or partial."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import logging
from types import FunctionType, MethodType
from typing import Any

import torch

from compile_safe_log._dynamo.guessing import guess
from compile_safe_log._dynamo.guessing.evidence import Evidence, Scales
from compile_safe_log._dynamo.internals import names, releases, variables
from compile_safe_log._dynamo.internals.protocols import Source, Translator, Variable
from compile_safe_log._dynamo.internals.variables import (
    attribute_source,
    field,
    is_a,
    real_value,
    unwrap,
    variable_for,
)
from compile_safe_log._dynamo.tracing.guards import guard_not_shadowed, guard_that
from compile_safe_log._dynamo.tracing.speculative import is_method, receiver_value
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan.nodes import UNKNOWN
from compile_safe_log._policy import leaves
from compile_safe_log._policy.bytecode import LRU_CACHE_WRAPPER
from compile_safe_log._policy.leaves import Leaf


@dataclasses.dataclass
class Target:
    """A call: `function(receiver, *args, **kwargs)`, or with no receiver."""

    function: Any
    args: list[Variable]
    kwargs: dict[str, Variable]
    receiver: Variable | None = None
    leaf: Leaf | None = None
    source: Source = None  # of the function
    variable: Variable | None = None  # for the function, if Dynamo has one
    method_name: str = ""  # set if `receiver.method_name` is how the program got the function
    called_as: str = ""  # the attribute of a logger behind which it was found
    needs_tracing: bool = False  # Dynamo cannot enter it, because it takes a logger to be opaque

    @property
    def all_args(self) -> list[Variable]:
        """Return the receiver, if there is one, and the other positional arguments."""
        return self.args if self.receiver is None else [self.receiver, *self.args]

    def argument(self, parameter: str) -> Variable | None:
        """Return what a leaf is given for a parameter, by name or by position."""
        listed = self.leaf.parameters if self.leaf is not None else []
        positions = [item.name for item in listed if item.kind <= item.POSITIONAL_OR_KEYWORD]
        return (dict(zip(positions, self.args, strict=False)) | self.kwargs).get(parameter)


class _Leaves(dict[tuple[int, str], tuple[object, Leaf | None]]):
    """Proving a method unmodified is slow, and no real object changes during a trace."""

    def of_method(self, receiver: object, name: str) -> Leaf | None:
        """Return the leaf that `receiver.name` is, if it is one."""
        if (key := (id(receiver), name)) not in self:
            # The receiver is held, so that no other object gets its id.
            self[key] = receiver, leaves.method_leaf(receiver, name)
        return self[key][1]


def find(
    trace: Trace,
    tx: Translator,
    function: Variable,
    args: list[Variable],
    kwargs: dict[str, Variable],
) -> Target | None:
    """Return the real callable behind a variable, or None if that is not known."""
    function = unwrap(function)
    if is_method(function):
        owner, name, after = unwrap(function.receiver), function.method_name, function.after
        return _of_attribute(trace, tx, owner, name, after, args, kwargs)
    real = real_value(function)
    if issubclass(type(real), torch.nn.Module) and leaves.family_of(real, "__call__"):
        return _of_attribute(trace, tx, function, "__call__", None, args, kwargs)
    if type(real) is functools.partial and variables.is_unrealized(function):
        if guess.for_callable(trace, tx, function) is Evidence.NONE:
            return None
        function = function.realize()
    if is_a(function, names.FunctoolsPartialVariable):
        given = [*field(function, "args"), *args], field(function, "keywords") | kwargs
        return find(trace, tx, field(function, "func"), *given)
    unresolved, name = variables.named_attribute(function)
    if unresolved is not None and real is UNKNOWN:
        owner, after = behind_super(unresolved, name)
        return _of_attribute(trace, tx, owner, name, after, args, kwargs)
    if type(real) is MethodType and (source := function.source) is not None:
        owner = variable_for(tx, real.__self__, attribute_source(source, "__self__"))
        return _of_function(
            real.__func__, attribute_source(source, "__func__"), [owner, *args], kwargs
        )
    if method := variables.bound_method(function):
        source = attribute_source(function.source, "__func__")
        target = _of_function(method[0], source, [method[1], *args], kwargs)
        target.needs_tracing = False
        return target
    if real is UNKNOWN:
        return None
    target = _of_function(real, function.source, args, kwargs)
    target.variable, target.needs_tracing = function, False
    return target


def behind_super(owner: Variable, name: str) -> tuple[Variable, type | None]:
    """Return the logger behind a `super()`, and the class in which that was called."""
    owner = unwrap(owner)
    if is_a(owner, names.SuperVariable) and field(owner, "objvar") is not None:
        inner, after = unwrap(field(owner, "objvar")), real_value(field(owner, "typevar"))
        real = real_value(inner)
        is_ours = leaves.logger_under(real) is not None or leaves.family_of(real, name)
        if is_ours and after in type(real).__mro__:
            return inner, after
    return owner, None


def member_of(receiver: object, name: str, after: type | None) -> tuple[Any, int | None]:
    """Return an attribute before it is bound, and its class's place in the MRO, if any."""
    bases = type(receiver).__mro__
    if after is None and name in getattr(receiver, "__dict__", ()):
        return vars(receiver)[name], None
    for index in range(0 if after is None else bases.index(after) + 1, len(bases)):
        if name in vars(bases[index]):
            return vars(bases[index])[name], index
    return UNKNOWN, None


def is_cached_method(trace: Trace, owner: Variable, name: str) -> bool:
    """Return whether this is a cached method that logs, and Dynamo cannot call it."""
    if releases.BINDS_CACHED_METHODS or (real := real_value(owner)) is UNKNOWN:
        return False
    member, index = member_of(real, name, None)
    is_cached = type(member) is LRU_CACHE_WRAPPER and index is not None
    return is_cached and trace.part(Scales).of_callable(member, real) > Evidence.NONE


def member_source(
    trace: Trace, owner: Variable, name: str, after: type | None, index: int | None
) -> Source:
    """Return the source of what `member_of` found, and guard against an override."""
    if owner.source is None or index is None:
        return attribute_source(owner.source, name)
    kind, real = names.TypeSource(owner.source), real_value(owner)
    if after is None:
        if hasattr(real, "__dict__"):
            guard_not_shadowed(trace, owner.source, name)
        return attribute_source(kind, name)
    bases = type(real).__mro__
    if between := bases[bases.index(after) + 1 : index]:
        claim = f"super().{name} in {after.__qualname__} is that of {bases[index].__qualname__}"
        guard_that(trace, kind, None, claim, lambda _: all(name not in vars(b) for b in between))
    return attribute_source(names.GetItemSource(attribute_source(kind, "__mro__"), index), name)


def _of_attribute(
    trace: Trace,
    tx: Translator,
    owner: Variable,
    name: str,
    after: type | None,
    args: list[Variable],
    kwargs: dict[str, Variable],
) -> Target | None:
    is_cached = is_cached_method(trace, owner, name)
    receiver = real_value(owner) if is_cached else receiver_value(owner)
    if receiver is UNKNOWN:
        return None
    if after is None and (leaf := trace.part(_Leaves).of_method(receiver, name)):
        return Target(leaf.function, args, kwargs, owner, leaf, method_name=name, called_as=name)
    if not (
        is_cached or after or leaves.logger_under(receiver) or leaves.is_helper(receiver, name)
    ):
        return None
    member, index = member_of(receiver, name, after)
    source = member_source(trace, owner, name, after, index)
    if index is None and member is not UNKNOWN:
        if owner.source is None and type(member) not in (FunctionType, LRU_CACHE_WRAPPER):
            return None
        if owner.source is None:
            target: Target | None = _of_function(member, None, args, kwargs)
        else:
            target = find(trace, tx, variable_for(tx, member, source), args, kwargs)
    elif type(member) is functools.partialmethod and _are_plain(member):
        fixed = [variables.constant(item) for item in member.args]
        keywords = {key: variables.constant(item) for key, item in member.keywords.items()}
        target = _of_function(member.func, None, [owner, *fixed, *args], keywords | kwargs)
    elif type(member) is staticmethod:
        target = _of_function(member.__func__, source, args, kwargs)
    elif type(member) in (FunctionType, LRU_CACHE_WRAPPER):
        target = _of_function(member, source, [owner, *args], kwargs)
    else:
        return None
    return target and dataclasses.replace(target, called_as=name, needs_tracing=True)


def _of_function(
    function: Any, source: Source, args: list[Variable], kwargs: dict[str, Variable]
) -> Target:
    receiver = receiver_value(args[0]) if args and inspect.isroutine(function) else UNKNOWN
    if receiver is not UNKNOWN and leaves.function_leaf(function) is None:
        leaf = leaves.applied_leaf(function, receiver)
        is_opaque = isinstance(receiver, logging.Logger)
        return Target(function, args[1:], kwargs, args[0], leaf, source, needs_tracing=is_opaque)
    return Target(function, args, kwargs, None, leaves.function_leaf(function), source)


def _are_plain(method: functools.partialmethod[Any]) -> bool:
    values = (*method.args, *method.keywords.values())
    return type(method.func) is FunctionType and all(type(v) in (int, str, bool) for v in values)
