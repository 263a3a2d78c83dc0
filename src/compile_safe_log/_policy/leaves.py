"""Recognise leaves: the callables that are known by identity to do nothing but write.

Only a leaf is deferred or dropped. Anything else, an override or a wrapper of one included, is a
helper, and is traced down to the leaves that it calls.
"""

from __future__ import annotations

import inspect
import itertools
import logging
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType
from typing import Any

from compile_safe_log import _state
from compile_safe_log._deferred import is_deferred
from compile_safe_log._policy import bytecode
from compile_safe_log._policy.families import (
    DEFERRED,
    FAMILIES,
    LOGGING,
    QUERIES,
    SYNONYMS,
    Family,
)

_FUNCTIONS = [(path, family) for family in FAMILIES for path in family.functions]
_FACTORIES = [(path, family) for family in FAMILIES for path in family.factories]
_STREAMS = [(name, family) for family in FAMILIES for name in family.streams]


@dataclass(frozen=True)
class Leaf:
    family: Family
    name: str
    function: Any = None  # None for a method that is looked up only when it is called
    receiver: Any = None

    @property
    def label(self) -> str:
        """Return its name in reports and notices."""
        if self.logger is not None and not self.is_function:
            return f"{type(self.receiver).__name__}.{self.name}"
        is_bare = self.family is DEFERRED or self.name == self.family.name
        return self.name if is_bare else f"{self.family.name}.{self.name}"

    @property
    def rule_names(self) -> tuple[str, ...]:
        """Return what a mode rule may call it, the most specific first."""
        family = self.family
        has_own_name = family.is_logging or family is DEFERRED
        own = (self.name.lower(), SYNONYMS.get(self.name, self.name.lower())) * has_own_name
        return tuple(dict.fromkeys((*own, family.name, *family.other_names)))

    @property
    def logger(self) -> logging.Logger | None:
        """Return the stdlib logger that it writes to, if there is one."""
        return logger_under(self.receiver)

    @property
    def is_function(self) -> bool:
        """Return whether it is called without a receiver."""
        is_loggers = bool(self.family.logger) or self.function is vars(logging).get(self.name)
        return self.receiver is None or is_loggers

    @property
    def parameters(self) -> list[inspect.Parameter]:
        """Return its parameters after the receiver, if they are known."""
        if type(self.function) is not FunctionType:
            return []
        return list(inspect.signature(self.function).parameters.values())[not self.is_function :]


def logger_under(receiver: Any) -> logging.Logger | None:
    """Return the stdlib logger that this is, or that its adapters lead to."""
    while issubclass(type(receiver), logging.LoggerAdapter):
        receiver = vars(receiver).get("logger")
    return receiver if issubclass(type(receiver), logging.Logger) else None


def family_of(receiver: Any, method: str = "") -> Family | None:
    """Return the library whose logger or writer this is, or its row that has the method."""
    for family in _families_of(receiver):
        if not method or method in family.methods:
            return family
    return None


def is_instance(value: object, paths: Iterable[str]) -> bool:
    """Return whether a value belongs to one of these classes, without importing any."""
    return any(_loaded(path) is base for path in paths for base in _bases(type(value)))


def method_leaf(receiver: object, name: str) -> Leaf | None:
    """Return the leaf that `receiver.name` is, if it is one."""
    if (first := family_of(receiver)) is None:
        return None
    family = family_of(receiver, name) or first
    if family.streams or family.trusts_overrides:
        return Leaf(family, name, None, receiver) if name in family.methods else None
    member = inspect.getattr_static(receiver, name, None)
    if member is None:
        is_made = name in family.methods and _is_own(_function(receiver, "__getattr__"), family)
        return Leaf(family, name, None, receiver) if is_made else None
    if issubclass(type(receiver), type) and type(member) is not classmethod:
        return None
    is_on_class = member is inspect.getattr_static(type(receiver), name, None)
    is_bound = is_on_class or type(member) is classmethod
    return applied_leaf(_function(receiver, name), receiver, name) if is_bound else None


def applied_leaf(function: Any, receiver: object, called_as: str = "") -> Leaf | None:
    """Return the leaf that `function(receiver, ...)` is, if it is one."""
    for family in _families_of(receiver) if type(function) is FunctionType else ():
        # A decorator may have left the function without its name.
        found = (name for name in family.methods if _function(receiver, name) is function)
        given = (name for name in (function.__name__, called_as) if name in family.methods)
        if name := next(itertools.chain(given, found), ""):
            is_own = _is_own(function, family) and _is_own(inspect.unwrap(function), family)
            is_leaf = is_own and _is_unmodified(function, receiver, family, {name})
            return Leaf(family, name, function, receiver) if is_leaf else None
    return None


def function_leaf(target: Any) -> Leaf | None:
    """Return the leaf that a function is, if it is one."""
    if is_deferred(target):
        return Leaf(DEFERRED, target.__name__, target)
    family = _listed(target, _FUNCTIONS)
    if family is LOGGING:
        name = target.__name__
        return method_leaf(logging.root, name) and Leaf(family, name, target, logging.root)
    return None if family is None else Leaf(family, target.__name__, target, _loaded(family.logger))


def factory_family(target: object) -> Family | None:
    """Return the family whose loggers a function returns."""
    return _listed(target, _FACTORIES)


def is_binder(receiver: object, name: str) -> bool:
    """Return whether `receiver.name` is a library's own method that gives another logger."""
    family = family_of(receiver)
    if family is None or name not in family.binders:
        return False
    return _is_own(_function(receiver, name), family)


def is_helper(receiver: object, name: str) -> bool:
    """Return whether the receiver's row lists this method as one to trace."""
    family = family_of(receiver)
    return family is not None and name in family.helpers


def is_query(function: Any, receiver: object) -> bool:
    """Return whether `function(receiver, ...)` only asks a logger for its level or its child."""
    if logger_under(receiver) is None or not _is_own(function, LOGGING):
        return False
    is_asking = function.__name__ in (*QUERIES, "getChild")
    return is_asking and _is_unmodified(function, receiver, LOGGING, set())


def is_logging_module(name: str) -> bool:
    """Return whether a module holds the insides of a logging library."""
    return any(_is_under(name, family.packages) for family in FAMILIES if family.is_logging)


def _families_of(receiver: Any) -> Sequence[Family]:
    """Return the rows of an object, or of a class, for its classmethods."""
    rows = _families_of_class(receiver if issubclass(type(receiver), type) else type(receiver))
    if rows or receiver is None:
        return rows
    return [family for name, family in _STREAMS if vars(sys).get(name) is receiver]


@_state.cached_by_class
def _families_of_class(kind: type) -> Sequence[Family]:
    bases = _bases(kind)
    return [
        family
        for family in FAMILIES
        if any(_loaded(path) is base for path in family.classes for base in bases)
    ]


def _bases(kind: type) -> Sequence[type]:
    return type.mro(kind) if kind is type else kind.__mro__


def _loaded(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def _listed(target: Any, table: Iterable[tuple[str, Family]]) -> Family | None:
    if type(target) is BuiltinFunctionType:
        # By its own name: programs put a wrapper in the place of `print`, and call this from it.
        own = f"{str(target.__module__).lstrip('_')}:{target.__name__}"
        return next((family for path, family in table if path == own), None)
    if type(target) is not FunctionType:
        return None
    module = str(target.__globals__.get("__name__"))
    for path, family in table if _may_be_listed(module) else ():
        if _loaded(path) is target and _is_under(module, _homes(path, family)):
            return family
    return None


@_state.cached
def _may_be_listed(module: str) -> bool:
    return any(_is_under(module, _homes(*row)) for row in (*_FUNCTIONS, *_FACTORIES))


def _homes(path: str, family: Family) -> tuple[str, ...]:
    """Return the packages in which a listed function may have been defined."""
    return *family.packages, path.partition(":")[0]


def _function(receiver: object, name: str) -> Any:
    member = inspect.getattr_static(receiver, name, None)
    return member.__func__ if type(member) in (classmethod, staticmethod) else member


def _is_own(function: Any, family: Family) -> bool:
    """Return whether a function is a library's, by its globals, which `wraps` does not copy."""
    is_function = type(function) is FunctionType
    return is_function and _is_under(str(function.__globals__.get("__name__")), family.packages)


def _is_under(module: str, packages: Iterable[str]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def _is_unmodified(function: Any, receiver: Any, family: Family, seen: set[str]) -> bool:
    """Return whether all the methods that a method goes through are the library's own."""
    names = bytecode.names_in(function.__code__)
    for name in names.intersection((*family.methods, *family.passes_through)) - seen:
        seen.add(name)
        inner = _function(receiver, name)
        if inner is not None and not (
            _is_own(inner, family) and _is_unmodified(inner, receiver, family, seen)
        ):
            return False
    if issubclass(type(receiver), logging.LoggerAdapter):
        return method_leaf(vars(receiver).get("logger"), "log") is not None
    return True
