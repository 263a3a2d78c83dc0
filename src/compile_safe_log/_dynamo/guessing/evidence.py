"""Weigh the signs that a name leads to a log call.

This only chooses what is tried. A wrong answer costs a second trace or a break, never a record.
"""

from __future__ import annotations

import builtins
import contextlib
import enum
import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import Any

from compile_safe_log._plan.nodes import UNKNOWN
from compile_safe_log._policy import bytecode, leaves
from compile_safe_log._policy.bytecode import DottedName
from compile_safe_log._policy.families import FAMILIES, LEVELS, QUERIES, SYNONYMS
from compile_safe_log._policy.leaves import logger_under

_WORDS = frozenset({*LEVELS, *SYNONYMS, "log", "logger", "print", "write", "report", "record"})
_LOGGER_WORDS = frozenset({"log", "logger", "logging", "getlogger", "getchild", "writer"})
# Not `update` or `add`, which are far more often a container's or a tensor's.
_METHODS = {name for family in FAMILIES for name in family.methods} - {
    *dir(set),
    "set",
    "forward",
    "__call__",
}
_DEEPEST_HELPER = 3


class Evidence(enum.IntEnum):
    NONE = 0
    WEAK = 1  # it is handed to a call whose result is thrown away
    LIKELY = 2  # a name reads like logging
    CERTAIN = 3  # a name leads to a leaf


def is_log_call(name: DottedName, look_up: Callable[[str], Any]) -> bool:
    """Return whether calling this is itself logging, and not something that may log."""
    receiver, value = resolve(name, look_up)
    while issubclass(type(value), functools.partial):
        value = value.func
    if type(value) is MethodType:
        receiver, value = value.__self__, value.__func__
    if leaves.function_leaf(value) or leaves.factory_family(value) or logger_under(receiver):
        return True
    if receiver is not UNKNOWN or len(name) == 1:
        return bool(leaves.method_leaf(receiver, name[-1]) or leaves.is_binder(receiver, name[-1]))
    is_known = name[-1].removesuffix("_once") in (*_METHODS, *QUERIES)
    return is_known and bool(_LOGGER_WORDS.intersection(name[-2].lower().split("_")))


def resolve(name: DottedName, look_up: Callable[[str], Any]) -> tuple[Any, Any]:
    """Return the owner and the value of a dotted name, with no code of the user's run."""
    receiver, value = UNKNOWN, look_up(name[0])
    for attribute in name[1:]:
        receiver = value
        if value is not UNKNOWN:
            value = inspect.getattr_static(value, attribute, UNKNOWN)
            value = UNKNOWN if issubclass(type(value), property) else value
    return receiver, value


class Scales:
    """Remembers the helpers that it has weighed, so it serves one trace."""

    def __init__(self) -> None:
        self._helpers: dict[tuple[int, int, int], tuple[Evidence, object, object]] = {}

    def of_names(
        self, names: Iterable[DottedName], look_up: Callable[[str], Any], depth: int = 0
    ) -> Evidence:
        """Return the best evidence that calling one of these names logs."""
        best = Evidence.NONE
        for name in names:
            if (best := max(best, self._of_name(name, look_up, depth))) is Evidence.CERTAIN:
                break
        return best

    def of_callable(self, target: Any, receiver: Any = UNKNOWN, depth: int = 0) -> Evidence:
        """Return the evidence that calling a function logs."""
        if type(target) is MethodType:
            target, receiver = target.__func__, target.__self__
        elif issubclass(type(target), (functools.partial, functools.partialmethod)):
            return self.of_callable(target.func, receiver, depth)
        if leaves.function_leaf(target) or leaves.factory_family(target) or logger_under(target):
            return Evidence.CERTAIN
        function = bytecode.python_function(target)
        if function is None or depth == _DEEPEST_HELPER:
            return Evidence.NONE
        if leaves.applied_leaf(function, receiver):
            return Evidence.CERTAIN
        key = id(function), id(receiver), depth
        if key not in self._helpers:  # the values are kept so that their ids stay theirs
            self._helpers[key] = self._of_body(function, receiver, depth + 1), function, receiver
        return self._helpers[key][0]

    def _of_name(self, name: DottedName, look_up: Callable[[str], Any], depth: int) -> Evidence:
        receiver, value = resolve(name, look_up)
        tests = leaves.method_leaf, leaves.is_binder, leaves.is_helper
        if leaves.family_of(receiver) and any(test(receiver, name[-1]) for test in tests):
            return Evidence.CERTAIN
        if value is not UNKNOWN:
            return self.of_callable(value, receiver, depth)
        is_known_method = len(name) > 1 and name[-1] in _METHODS
        has_word = _WORDS.intersection(name[-1].lower().split("_"))
        return Evidence.LIKELY if is_known_method or has_word else Evidence.NONE

    def _of_body(self, function: FunctionType, receiver: Any, depth: int) -> Evidence:
        package = str(function.__globals__.get("__name__")).partition(".")[0]
        if package == "logging":
            return Evidence.LIKELY
        if package in ("torch", "numpy") or package in sys.stdlib_module_names:
            return Evidence.NONE
        code = function.__code__
        known = dict.fromkeys((*code.co_varnames, *code.co_cellvars), UNKNOWN)
        known.update(zip(code.co_varnames[: code.co_argcount], [receiver], strict=False))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            known[name] = UNKNOWN
            with contextlib.suppress(ValueError):
                known[name] = cell.cell_contents

        def look_up(name: str) -> Any:
            scopes = known, function.__globals__, vars(builtins)
            return next((scope[name] for scope in scopes if name in scope), UNKNOWN)

        return self.of_names(bytecode.dotted_names_in(code), look_up, depth)
