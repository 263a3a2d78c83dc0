"""The Python functions and methods that change nothing, and so can be computed after the graph."""

from __future__ import annotations

import builtins
import collections
import dataclasses
import enum
import json
import math
import os
import pprint
import sys
import time
from typing import Any, NamedTuple


class Kind(enum.Enum):
    TEXT = enum.auto()  # gives a string, whatever it is given
    READ = enum.auto()  # brings a tensor to the host, or has a size that depends on its data
    NUMBER = enum.auto()  # makes a number of a tensor or of another number
    DERIVED = enum.auto()  # worth putting off only if an operand is, or would need a guard
    SUMMARY = enum.auto()  # like DERIVED, and the items of a container count as operands
    FIXED = enum.auto()  # asks for something that cannot change during a graph
    GAUGE = enum.auto()  # reads a clock or a memory figure, which would be another after the graph


class PureFunction(NamedTuple):
    path: str  # from the plan's runtime
    kind: Kind


def _public(owner: object) -> str:
    return " ".join(n for n in dir(owner) if n[0] != "_" and callable(getattr(owner, n)))


_FUNCTIONS = {
    id(getattr(module, name)): PureFunction(f"{module.__name__}.{name}", kind)
    for module, kind, names in (
        (builtins, Kind.TEXT, "str repr ascii format"),
        (json, Kind.TEXT, "dumps"),
        (pprint, Kind.TEXT, "pformat"),
        (builtins, Kind.NUMBER, "float int bool complex"),
        (math, Kind.NUMBER, _public(math)),
        (builtins, Kind.DERIVED, "abs round pow divmod len hex bin oct chr ord type isinstance"),
        (builtins, Kind.DERIVED, "list tuple dict set frozenset zip enumerate map filter reversed"),
        (builtins, Kind.SUMMARY, "min max sum sorted any all"),
        (collections, Kind.DERIVED, "OrderedDict Counter"),
        (os, Kind.FIXED, "getpid"),
        (time, Kind.GAUGE, "time perf_counter monotonic process_time thread_time"),
        (time, Kind.GAUGE, "time_ns perf_counter_ns monotonic_ns process_time_ns thread_time_ns"),
    )
    for name in names.split()
}
_SUMMARIES = "mean std var median percentile quantile sum min max argmin argmax round exp log sqrt"
_MEMORY = "memory_allocated max_memory_allocated memory_reserved max_memory_reserved mem_get_info"
# Of modules that the package does not import.
_LOADED_FUNCTIONS = [
    (module, kind, names.split())
    for module, kind, names in (
        ("numpy", Kind.SUMMARY, f"{_SUMMARIES} isnan isfinite any all"),
        ("textwrap", Kind.DERIVED, "dedent indent fill wrap shorten"),
        ("socket", Kind.FIXED, "gethostname"),
        ("threading", Kind.FIXED, "get_ident get_native_id"),
        ("resource", Kind.GAUGE, "getrusage"),
        ("torch.cuda", Kind.GAUGE, f"{_MEMORY} memory_stats memory_summary"),
        ("torch.accelerator", Kind.GAUGE, _MEMORY),
    )
]

# For each method that only returns state: the module and the class that define it.
_READERS = {
    "get": ("_contextvars", "ContextVar"),
    "get_last_lr": ("torch.optim.lr_scheduler", "LRScheduler"),
}
TEXT_METHODS = frozenset({"format", "format_map", "join"})
_ARRAY_METHODS = f"{_SUMMARIES} any all astype flatten ravel squeeze reshape tolist item argsort"
# Every method of the types that cannot change, and those that only read of the types that can.
PURE_METHODS = frozenset(
    " ".join([*map(_public, (str, int, float, tuple, frozenset)), _ARRAY_METHODS]).split()
) | {"keys", "values", "items", "get", "most_common"}
# What a tensor, an array, a type or a named result is asked, without a call.
PURE_FIELDS = frozenset(
    {"shape", "dtype", "device", "ndim", "T", "real", "imag", "values", "indices", "__name__"}
)


def is_reader(receiver: object, name: str) -> bool:
    """Return whether `receiver.name` is a method that is known to do nothing but return state."""
    if name not in _READERS:
        return False
    module, kind = _READERS[name]
    listed = getattr(getattr(sys.modules.get(module), kind, None), name, _READERS)
    return getattr(type(receiver), name, None) is listed and name not in getattr(
        receiver, "__dict__", ()
    )


def only_stores_arguments(kind: object) -> bool:
    """Return whether this is a named tuple, or an exception with no constructor."""
    if type(kind) is type and kind.__bases__ == (tuple,):
        return "_make" in vars(kind)
    if type(kind) is not type or not issubclass(kind, BaseException):
        return False
    own = (vars(base) for base in kind.__mro__ if base.__module__ != "builtins")
    return not any("__init__" in names or "__new__" in names for names in own)


def is_plain_dataclass(kind: Any) -> bool:
    """Return whether making an instance runs only the `__init__` that `dataclass` wrote."""
    if type(kind) is not type or not dataclasses.is_dataclass(kind) or kind.__bases__ != (object,):
        return False
    code = getattr(vars(kind).get("__init__"), "__code__", None)
    if code is None or code.co_filename != "<string>":
        return False
    fields = dataclasses.fields(kind)
    has_hooks = not {"__post_init__", "__new__", "__setattr__", "__del__"}.isdisjoint(vars(kind))
    return not has_hooks and all(
        field.default_factory is dataclasses.MISSING and not hasattr(field.default, "__set__")
        for field in fields
    )


def pure_function(function: object) -> PureFunction | None:
    """Return what is known of a function that changes nothing, or None for any other."""
    if id(function) in _FUNCTIONS:
        return _FUNCTIONS[id(function)]
    for module, kind, names in _LOADED_FUNCTIONS:
        members = getattr(sys.modules.get(module), "__dict__", {})
        for name in names:
            if members.get(name, _FUNCTIONS) is function:
                return PureFunction(f"{module}:{name}", kind)
    return None
