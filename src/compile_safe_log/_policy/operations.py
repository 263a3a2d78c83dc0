"""The functions and methods that change nothing, and so can be computed after the graph."""

from __future__ import annotations

import builtins
import enum
import json
import math
import pprint
import sys


class Kind(enum.Enum):
    TEXT = enum.auto()  # gives a string, whatever it is given
    READ = enum.auto()  # brings a tensor to the host, or has a size that depends on its data
    NUMBER = enum.auto()  # makes a number of a tensor or of another number
    DERIVED = enum.auto()  # worth putting off only if an operand is, or would need a guard
    SUMMARY = enum.auto()  # like DERIVED, and the items of a container count as operands


_FUNCTIONS = {
    id(getattr(module, name)): (f"k.{module.__name__}.{name}", kind)
    for module, kind, names in (
        (builtins, Kind.TEXT, "str repr ascii format"),
        (json, Kind.TEXT, "dumps"),
        (pprint, Kind.TEXT, "pformat"),
        (builtins, Kind.NUMBER, "float int bool complex"),
        (math, Kind.NUMBER, "exp log log2 log10 sqrt pow floor ceil isnan isinf isfinite"),
        (builtins, Kind.DERIVED, "abs round pow divmod len any all hex bin"),
        (builtins, Kind.DERIVED, "list tuple dict set zip enumerate map reversed"),
        (builtins, Kind.SUMMARY, "min max sum sorted"),
    )
    for name in names.split()
}
_NUMPY_SUMMARIES = ("mean", "std", "median", "percentile", "sum", "min", "max", "round", "exp")

TENSOR_METHODS = frozenset({"item", "tolist", "numpy", "cpu", "nonzero", "unique"})
TEXT_METHODS = frozenset({"format", "format_map", "join"})
# Of strings, lists, arrays and tensors.
PURE_METHODS = frozenset(
    {"upper", "lower", "title", "capitalize", "strip", "lstrip", "rstrip", "replace", "split"}
    | {"ljust", "rjust", "center", "zfill", "removeprefix", "removesuffix", "splitlines"}
    | {"startswith", "endswith", "count"}
    | {"round", "mean", "sum", "min", "max", "std", "astype", "flatten", "ravel", "squeeze"}
    | {"detach", "float", "double", "abs", "norm", "numel", "size", "any", "all"}
    | TENSOR_METHODS
    | TEXT_METHODS
)


def is_plain_exception(kind: object) -> bool:
    """Whether this is a class of exception or warning that only stores its arguments."""
    if type(kind) is not type or not issubclass(kind, BaseException):
        return False
    own = (vars(base) for base in kind.__mro__ if base.__module__ != "builtins")
    return not any("__init__" in names or "__new__" in names for names in own)


def pure_function(function: object) -> tuple[str, Kind] | None:
    """How a plan refers to a function, and its kind, if it is one of these."""
    if id(function) in _FUNCTIONS:
        return _FUNCTIONS[id(function)]
    if numpy := sys.modules.get("numpy"):
        for name in _NUMPY_SUMMARIES:
            if function is getattr(numpy, name):
                return f"k.numpy().{name}", Kind.SUMMARY
    return None
