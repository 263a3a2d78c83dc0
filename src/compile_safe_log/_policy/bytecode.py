"""What a function's bytecode shows about it, without running it."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
from types import CodeType, FunctionType, MethodType

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
LRU_CACHE_WRAPPER = type(functools.cache(len))


def python_function(target: object) -> FunctionType | None:
    """The function that does the work, under any bound method, partial, cache or decorator."""
    for _ in range(10):
        kind = type(target)
        if type(target) is MethodType:
            target = target.__func__
        elif issubclass(kind, (functools.partial, functools.partialmethod)):
            target = target.func  # type: ignore[attr-defined]
        elif kind in (FunctionType, LRU_CACHE_WRAPPER) and "__wrapped__" in vars(target):
            target = vars(target)["__wrapped__"]
        else:
            break
    return target if type(target) is FunctionType else None


def is_stdlib(module_name: object) -> bool:
    return isinstance(module_name, str) and module_name.split(".")[0] in sys.stdlib_module_names


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that the code, or code nested in it, mentions."""
    nested = (names_in(const) for const in code.co_consts if isinstance(const, CodeType))
    return frozenset(code.co_names).union(*nested)


@functools.lru_cache(maxsize=1024)
def has_raise(code: CodeType) -> bool:
    return any(instruction.opname == "RAISE_VARARGS" for instruction in dis.get_instructions(code))


@functools.lru_cache(maxsize=1024)
def has_except(code: CodeType) -> bool:
    previous = ""
    for instruction in dis.get_instructions(code):
        pair = previous, instruction.opname
        if pair[1] in ("CHECK_EXC_MATCH", "JUMP_IF_NOT_EXC_MATCH"):
            return True
        if pair in (("PUSH_EXC_INFO", "POP_TOP"), ("POP_TOP", "POP_EXCEPT")):  # a bare `except:`
            return True
        previous = instruction.opname
    return False


def suspends(code: CodeType) -> bool:
    return bool(code.co_flags & _SUSPENDS)


def only_returns(code: CodeType, *constants: object) -> bool:
    """Whether every way out of the code returns one of the constants."""
    previous = None
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("RETURN_VALUE", "RETURN_CONST"):
            last = instruction if instruction.opname == "RETURN_CONST" else previous
            if last is None or last.opname not in ("LOAD_CONST", "RETURN_CONST"):
                return False
            if last is not instruction and instruction.is_jump_target:
                return False
            if not any(last.argval is constant for constant in constants):
                return False
        previous = instruction
    return not suspends(code)
