"""What a function's bytecode shows about it, without running it.

Each answer that a decision rests on names the opcodes that it knows. Any other opcode gives the
answer that leaves the call to PyTorch.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from collections.abc import Iterable
from types import CodeType, FunctionType, MethodType
from typing import Any

from compile_safe_log import _state

LRU_CACHE_WRAPPER = type(functools.cache(len))
# A variable and the attributes that are read from it in turn: `self.log.info`.
DottedName = tuple[str, ...]

VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")
ADDS_TO_CONTAINER = ("append", "appendleft", "extend", "insert", "add", "update", "setdefault")
PRINTERS = ("__str__", "__repr__", "__format__")
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_COMPUTES = (*VARIABLE_LOADS, "LOAD_ATTR", "LOAD_SMALL_INT", "CALL", "BINARY_", "BUILD_", "UNARY_")
_CATCHES = ("CHECK_EXC_MATCH", "CHECK_EG_MATCH", "JUMP_IF_NOT_EXC_MATCH")


def python_function(target: Any) -> FunctionType | None:
    """Return the function under any bound method, partial, cache or decorator."""
    for _ in range(10):
        kind = type(target)
        if kind in (MethodType, classmethod, staticmethod):
            target = target.__func__
        elif issubclass(kind, (functools.partial, functools.partialmethod)):
            target = target.func
        elif kind in (FunctionType, LRU_CACHE_WRAPPER) and "__wrapped__" in vars(target):
            target = vars(target)["__wrapped__"]
        else:
            break
    return target if type(target) is FunctionType else None


@_state.cached
def names_in(code: CodeType) -> frozenset[str]:
    """Return the globals and attributes that the code, or code nested in it, mentions."""
    nested = (names_in(const) for const in code.co_consts if isinstance(const, CodeType))
    return frozenset(code.co_names).union(*nested)


def dotted_names(instructions: Iterable[Any]) -> list[DottedName]:
    """Return what the instructions read. A computed value's attribute begins with ""."""
    found: list[DottedName] = []
    is_open = False
    for item in instructions:
        if item.opname.startswith(VARIABLE_LOADS):
            names = item.argval if isinstance(item.argval, tuple) else (item.argval,)
            found += [(name,) for name in names]
            is_open = True
        elif item.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            owner = found.pop() if is_open and item.opname != "LOAD_SUPER_ATTR" else ("",)
            found.append((*owner, item.argval))
            is_open = True
        elif item.opname == "LOAD_CONST" and isinstance(item.argval, CodeType):
            found += dotted_names_in(item.argval)
            is_open = False
        elif item.opname not in ("EXTENDED_ARG", "PUSH_NULL"):
            is_open = False
    return list(dict.fromkeys(found))


@_state.cached
def dotted_names_in(code: CodeType) -> list[DottedName]:
    """Return what a function's code reads."""
    return dotted_names(dis.get_instructions(code))


@_state.cached
def has_raise(code: CodeType) -> bool:
    """Return whether the code has a `raise` statement."""
    return any(instruction.opname == "RAISE_VARARGS" for instruction in dis.get_instructions(code))


@_state.cached_by_class
def changes_when_printed(kind: type) -> bool:
    """Return whether making text of an instance seems to set something."""
    printers = (python_function(getattr(kind, name)) for name in PRINTERS)
    own = [function.__code__ for function in printers if function is not None]
    methods = (python_function(vars(kind).get(name)) for code in own for name in code.co_names)
    codes = [*own, *(method.__code__ for method in methods if method is not None)]
    opnames = {instruction.opname for code in codes for instruction in dis.get_instructions(code)}
    return not opnames.isdisjoint(("STORE_ATTR", "STORE_GLOBAL"))


def catches(opnames: Iterable[str]) -> bool:
    """Return whether these instructions, in this order, test an exception or stop it."""
    return any(
        name in _CATCHES or (name == "POP_EXCEPT" and following != "RERAISE")
        for name, following in itertools.pairwise([*opnames, ""])
    )


@_state.cached
def has_except(code: CodeType) -> bool:
    """Return whether the code has a block that may stop an exception."""
    return catches(instruction.opname for instruction in dis.get_instructions(code))


def suspends(code: CodeType) -> bool:
    """Return whether the code is a generator's or a coroutine's."""
    return bool(code.co_flags & _SUSPENDS)


def only_returns(code: CodeType, *constants: object) -> bool | None:
    """Return whether every way out returns one of the constants, or None if not known."""
    answers: set[bool | None] = {not suspends(code)}
    for previous, item in itertools.pairwise([None, *dis.get_instructions(code)]):
        if item is None or not item.opname.startswith("RETURN_"):
            continue
        last = item if item.opname == "RETURN_CONST" or previous is None else previous
        if last is not item and item.is_jump_target:
            answers.add(False)
        elif last.opname in ("LOAD_CONST", "RETURN_CONST", "LOAD_COMMON_CONSTANT"):
            answers.add(any(last.argval is constant for constant in constants))
        else:
            answers.add(False if last.opname.startswith(_COMPUTES) else None)
    return False if False in answers else (None if None in answers else True)
