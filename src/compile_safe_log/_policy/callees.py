"""Recognise log calls from the real objects that they are made on.

Other libraries are known by the names of their classes, so that none of them is ever imported.
"""

from __future__ import annotations

import builtins
import functools
import inspect
import logging
import warnings
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from compile_safe_log._deferred import is_deferred
from compile_safe_log._policy import bytecode

LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "critical": logging.CRITICAL,
}
QUERIES = frozenset({"isEnabledFor", "getEffectiveLevel", "hasHandlers"})
LOGGING_FAMILIES = frozenset({"logging", "accelerate", "loguru", "structlog"})

_SYNONYMS = {"warn": "warning", "fatal": "critical", "exception": "error"}
_STDLIB_METHODS = frozenset({*LEVELS, *_SYNONYMS, "log", "_log"})
_LIBRARY_METHODS = {
    "loguru": _STDLIB_METHODS | {"trace", "success"},
    "structlog": _STDLIB_METHODS | {"msg", "err", "failure"},
    "tqdm": frozenset({"write"}),
    "recorder": frozenset({"record", "retire", "reset"}),
}
# Methods that return another logger, and change nothing.
_BINDERS = {"loguru": {"bind", "opt"}, "structlog": {"bind", "unbind", "try_unbind"}}
_CLASSES = {
    ("logging", "Logger"): "logging",
    ("logging", "LoggerAdapter"): "logging",
    ("accelerate", "MultiProcessAdapter"): "accelerate",
    ("loguru", "Logger"): "loguru",
    ("structlog", "BoundLoggerBase"): "structlog",
    ("structlog", "BoundLoggerLazyProxy"): "structlog",
    ("tqdm", "tqdm"): "tqdm",
    ("compile_safe_log", "FlightRecorder"): "recorder",
}
_MATH_MODULES = frozenset({"torch", "math", "np", "numpy"})
_CONFIGURES = frozenset(
    {"setLevel", "addHandler", "removeHandler", "addFilter", "removeFilter", "disabled"}
    | {"propagate", "basicConfig"}
)


@dataclass(frozen=True)
class Callee:
    """A callable that is there for what it writes, not for what it returns."""

    label: str
    family: str
    names: tuple[str, ...]  # what a mode rule may call it, the most specific first
    function: object = None
    receiver: object = None
    returns_none: bool = True

    @property
    def logger(self) -> logging.Logger | None:
        return logger_under(self.receiver)

    @property
    def is_builtin(self) -> bool:
        """Whether this is `print` or `warnings.warn` itself, and not a helper that calls it."""
        return self.function is builtins.print or self.function is warnings.warn

    @property
    def is_stdlib(self) -> bool:
        """Whether this is a method or function of `logging` that nobody has replaced."""
        function = getattr(self.function, "__func__", self.function)
        return type(function) is FunctionType and function.__globals__ is vars(logging)


def logger_under(receiver: Any) -> logging.Logger | None:
    while issubclass(type(receiver), logging.LoggerAdapter):
        receiver = vars(receiver).get("logger")
    return receiver if issubclass(type(receiver), logging.Logger) else None


def family_of(receiver: object) -> str | None:
    """The library whose logger this is, if it is one."""
    if issubclass(type(receiver), type):
        return "tqdm" if _family_of_class(receiver) == "tqdm" else None
    return _family_of_class(type(receiver))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _family_of_class(kind: type) -> str | None:
    for base in kind.__mro__:
        if family := _CLASSES.get((str(base.__module__).split(".")[0], base.__name__)):
            return family
    return None


def is_binder(receiver: object, name: str) -> bool:
    return name in _BINDERS.get(family_of(receiver) or "", ())


def method_callee(receiver: object, name: str) -> Callee | None:
    family = family_of(receiver)
    if family is None:
        return None
    if family in _LIBRARY_METHODS:
        if name not in _LIBRARY_METHODS[family]:
            return None
        names = (*_names_for(name), family) if family in LOGGING_FAMILIES else (family,)
        returns_none = family in ("loguru", "tqdm")
        return Callee(f"{family}.{name}", family, names, None, receiver, returns_none)
    if issubclass(type(inspect.getattr_static(receiver, name, None)), property):
        return None
    method = getattr(receiver, name, None)
    if not callable(method) or (name not in _STDLIB_METHODS and not _is_helper(method, name)):
        return None
    label = f"{type(receiver).__name__}.{name}"
    names = (*_names_for(name), *dict.fromkeys((family, "logging")))
    returns_none = name in _STDLIB_METHODS or _returns_none(method)
    return Callee(label, family, names, method, receiver, returns_none)


def function_callee(target: object) -> Callee | None:
    if target is builtins.print:
        return Callee("print", "print", ("print",), target)
    if target is warnings.warn:
        return Callee("warnings.warn", "warnings", ("warnings",), target)
    if is_deferred(target):
        name = getattr(target, "__name__", "function")
        names = name.lower(), "deferred"
        return Callee(name, "deferred", names, target, None, _returns_none(target))
    if type(target) is FunctionType and target.__globals__ is vars(logging):
        name = target.__name__
        if name in _STDLIB_METHODS and target is getattr(logging, name, None):
            rule_names = (*_names_for(name), "logging")
            return Callee(f"logging.{name}", "logging", rule_names, target, logging.root)
    if type(target) is bytecode.LRU_CACHE_WRAPPER:
        return _once_function(target)
    return None


def is_logger_factory(target: object) -> bool:
    """Whether this returns the stdlib logger of a given name, the same one every time."""
    if type(target) is not FunctionType:
        return False
    return (target.__module__, target.__qualname__) in (
        ("logging", "getLogger"),
        ("transformers.utils.logging", "get_logger"),
        ("diffusers.utils.logging", "get_logger"),
    )


def is_inside_log_call(code: CodeType, namespace: dict[str, Any], local: dict[str, Any]) -> bool:
    """Whether a frame is that of a logging library, or of a logging method of a user's logger."""
    if str(namespace.get("__name__")).partition(".")[0] in ("logging", "loguru", "structlog"):
        return True
    receiver = local.get(code.co_varnames[0]) if code.co_argcount else None
    callee = method_callee(receiver, code.co_name)
    return callee is not None and callee.family != "recorder"


def mentions_logging(target: object) -> bool:
    function = bytecode.python_function(target)
    return function is not None and _writes(function) is not None


def _names_for(method: str) -> tuple[str, ...]:
    """`warning_once` also answers to `warning`."""
    stem = method.strip("_").split("_")[0]
    is_level = stem in _STDLIB_METHODS
    names = (method.lower(), stem, _SYNONYMS.get(stem, stem)) if is_level else (method.lower(),)
    return tuple(dict.fromkeys(names))


def _returns_none(target: object) -> bool:
    function = bytecode.python_function(target)
    return function is not None and bytecode.only_returns(function.__code__, None)


def _is_helper(method: object, name: str) -> bool:
    """Whether a method that was added to a logger logs, and leaves the logger as it is."""
    if name in vars(logging.Handler) or name in QUERIES or name.startswith("__"):
        return False
    function = bytecode.python_function(method)
    if function is None:
        return name.split("_")[0] in _STDLIB_METHODS
    if function.__globals__ is vars(logging):  # an alias, or a partial of `log`
        return function.__name__ in _STDLIB_METHODS
    if bytecode.suspends(function.__code__) or _CONFIGURES & bytecode.names_in(function.__code__):
        return False
    return name.split("_")[0] in _STDLIB_METHODS or _writes(function) is not None


def _once_function(target: object) -> Callee | None:
    """A cached function that logs. Dynamo would trace through the cache, and log every time."""
    function = bytecode.python_function(target)
    if function is None or not _returns_none(function):
        return None
    family = _writes(function)
    mentioned = bytecode.names_in(function.__code__)
    if family is None or _CONFIGURES & mentioned:
        return None
    levels = sorted(mentioned & LEVELS.keys()) if family == "logging" else []
    names = (function.__name__.lower(), *(levels if len(levels) == 1 else ()), family)
    loggers = [value for name in mentioned if logger_under(value := function.__globals__.get(name))]
    receiver = loggers[0] if len(loggers) == 1 else None
    return Callee(function.__name__, family, names, target, receiver)


def _writes(function: FunctionType, depth: int = 2) -> str | None:
    """The family of the log calls that a function appears to make."""
    mentioned = bytecode.names_in(function.__code__)
    found = [function.__globals__[name] for name in mentioned if name in function.__globals__]
    if any(value is warnings or value is warnings.warn for value in found):
        return "warnings"
    stems = {name.split("_")[0] if name.endswith("_once") else name for name in mentioned}
    takes_a_logarithm = mentioned & _MATH_MODULES and not any(map(logger_under, found))
    if stems & (_STDLIB_METHODS - {"log"} if takes_a_logarithm else _STDLIB_METHODS):
        return "logging"
    if "print" in mentioned:
        return "print"
    for value in found if depth else ():
        inner = bytecode.python_function(value)
        is_neighbour = inner is not None and inner.__globals__ is function.__globals__
        if inner and is_neighbour and (family := _writes(inner, depth - 1)):
            return family
    return None
