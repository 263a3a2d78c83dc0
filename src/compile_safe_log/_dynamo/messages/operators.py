"""The f-strings and operators that give a value for a message, and can be put off.

Each function is given an instruction whose operands are on the stack, and returns whether it has
carried that out.
"""

from __future__ import annotations

import re

import torch

from compile_safe_log._dynamo.internals import names, variables
from compile_safe_log._dynamo.internals.protocols import Translator, Variable
from compile_safe_log._dynamo.internals.variables import is_tensor, real_value, unwrap
from compile_safe_log._dynamo.messages import readers
from compile_safe_log._dynamo.messages.host_values import Builder, is_table, put_off, unpacked
from compile_safe_log._dynamo.tracing.call_stack import next_opname
from compile_safe_log._dynamo.tracing.speculative import is_host
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan.nodes import Items, Literal, Node, Operation, method_call, runtime_call
from compile_safe_log._policy.operations import Kind

_CONVERSIONS = {1: "builtins.str", 2: "builtins.repr", 3: "builtins.ascii"}
_IMMUTABLE = (str, int, float, bool, tuple)
_NEVER_RAISE = ("+", "-", "*", "<", "<=", "==", "!=", ">", ">=", "is", "is not", "in", "not in")
_MAY_RAISE = ("/", "//", "%", "**", "<<", ">>")
_ONLY_SAFE_FORMATS = re.compile(r"(?:[^%]|%(?:\([^)]*\))?[-+ #0-9.]*[srafFeEgG%])*")


def format_value(trace: Trace, tx: Translator, conversion: int, has_spec: bool) -> bool:
    """Put off one field of an f-string."""

    def build(values: list[Node], _: object) -> Node:
        subject, *spec = values
        if conversion:
            subject = runtime_call(_CONVERSIONS[conversion], subject)
        return runtime_call("builtins.format", subject, *spec)

    is_safe = not has_spec or type(variables.literal_value(tx.stack[-1])) is str
    return _replace(trace, tx, 1 + has_spec, Kind.TEXT, build, is_safe)


def build_string(trace: Trace, tx: Translator, count: int) -> bool:
    """Put off the joining of an f-string, if one of its parts is put off."""

    def build(values: list[Node], _: object) -> Node:
        return method_call(Literal(""), "join", Items(tuple, values))

    has_host_part = bool(count) and any(map(is_host, tx.stack[-count:]))
    return has_host_part and _replace(trace, tx, count, Kind.TEXT, build, True)


def binary(trace: Trace, tx: Translator, symbol: str) -> bool:
    """Put off a binary operator. One that ends in "=" is an augmented assignment."""
    left, right = map(unwrap, tx.stack[-2:])
    left_type = type(left.step.example if is_host(left) else real_value(left))
    if symbol.endswith("="):
        if left_type not in _IMMUTABLE:
            return False  # it may change the left operand, which others can see
        symbol = symbol[:-1]
    kind, is_safe = Kind.DERIVED, symbol in _NEVER_RAISE
    if symbol == "%" and left_type is str:
        template = variables.literal_value(left)  # `%d` raises on a NaN
        kind = Kind.TEXT
        is_safe = type(template) is str and bool(_ONLY_SAFE_FORMATS.fullmatch(template))
    elif is_tensor(left) and _needs_host(trace, symbol, right):
        kind = Kind.READ
    elif trace.condition and symbol in _MAY_RAISE and variables.is_a(right, names.SymNodeVariable):
        kind = kind if is_tensor(left) else Kind.READ
    elif symbol == "[]" and is_table(left) and not is_tensor(right):
        if (item := readers.read(trace, tx, left, "__getitem__", [right])) is not None:
            tx.stack[-2:] = [item]
            return True
    if kind is Kind.DERIVED and symbol == "[]" and not any(map(is_host, (left, right))):
        if left_type is not str:
            return False
    is_done = _replace(trace, tx, 2, kind, lambda values, _: Operation(symbol, values), is_safe)
    if is_done and symbol == "[]" and is_host(left) and is_host(result := tx.stack[-1]):
        is_fixed = left.step.has_fixed_length and not variables.is_unrealized(right)
        result.step.has_fixed_length = is_fixed and not any(
            map(is_host, variables.variables_in([right]))
        )
    return is_done


def compare(trace: Trace, tx: Translator, symbol: str) -> bool:
    """Put off a comparison."""
    has_host_operand = any(map(is_host, tx.stack[-2:]))
    if symbol in ("is", "is not"):
        # Only None is the same object after the graph as in it.
        is_open = has_host_operand or not trace.has_guards
        if not is_open or not any(real_value(item) is None for item in tx.stack[-2:]):
            return False
    is_read = symbol in ("in", "not in") and is_tensor(tx.stack[-1])
    kind = Kind.READ if is_read else Kind.DERIVED
    return _replace(trace, tx, 2, kind, lambda values, _: Operation(symbol, values), True)


def unary(trace: Trace, tx: Translator, symbol: str) -> bool:
    """Put off a unary operator."""
    kind = Kind.NUMBER if symbol == "not" and is_tensor(tx.stack[-1]) else Kind.DERIVED
    return _replace(trace, tx, 1, kind, lambda values, _: Operation(symbol, values), True)


def skip_truth(trace: Trace, tx: Translator) -> bool:
    """Skip Python 3.13's instruction for the truth of a value, which the next one repeats."""
    return is_host(tx.stack[-1]) and next_opname(tx).startswith(("UNARY_NOT", "POP_JUMP"))


def before_raise(tx: Translator, count: int) -> bool:
    """Hand back to Dynamo what is about to be raised. It cannot start again in mid-raise."""
    for operand in filter(is_host, tx.stack[len(tx.stack) - count :]):
        operand.realize()
    return False


def unpack(trace: Trace, tx: Translator, count: int | None = None) -> bool:
    """Split a value that is put off into its items, for the instruction to go through."""
    tx.stack[-1] = unpacked(trace, tx, tx.stack[-1], count)
    return False


def _replace(
    trace: Trace, tx: Translator, count: int, kind: Kind, build: Builder, is_safe: bool
) -> bool:
    result = put_off(trace, tx, kind, build, tx.stack[-count:], is_safe=is_safe)
    if result is not None:
        tx.popn(count)
        tx.push(result)
    return result is not None


def _needs_host(trace: Trace, symbol: str, right: Variable) -> bool:
    """Return whether a tensor operator cannot be in the graph: at all, or under a test."""
    if symbol != "[]":
        is_power = symbol == "**" and is_tensor(right)
        return trace.condition is not None and (is_power or symbol in ("//", "%", "@", "<<", ">>"))
    indexes = [item for item in variables.variables_in([right]) if is_tensor(item)]
    return any(trace.condition is not None or _dtype(index) is torch.bool for index in indexes)


def _dtype(tensor: Variable) -> torch.dtype:
    found = real_value(tensor) if variables.is_unrealized(tensor) else variables.fake_of(tensor)
    return found.dtype  # type: ignore[no-any-return]
