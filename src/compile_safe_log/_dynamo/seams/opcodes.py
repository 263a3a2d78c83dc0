"""Seam: the opcodes of f-strings and operators, which do not go through `call_function`."""

from __future__ import annotations

import dis
import functools
import opcode
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import symbolic_convert

from compile_safe_log._dynamo.internals.patches import Patches, require
from compile_safe_log._dynamo.messages.host_values import Builder, put_off, unpacked
from compile_safe_log._dynamo.tracing.call_stack import next_opname
from compile_safe_log._dynamo.tracing.speculative import HostValue
from compile_safe_log._dynamo.tracing.trace import Trace, trace_of
from compile_safe_log._dynamo.tracing.variables import (
    is_a,
    is_tensor,
    is_unread,
    real_value,
    settled,
)
from compile_safe_log._plan import nodes
from compile_safe_log._plan.nodes import Value
from compile_safe_log._policy.operations import Kind

# A handler returns whether it has carried the instruction out.
_Handler = Callable[[Trace, Any, Any], bool]

_CONVERSIONS = {1: "k.builtins.str", 2: "k.builtins.repr", 3: "k.builtins.ascii"}
_SYMBOLS = {  # Python 3.10 has an opcode for each
    "ADD": "+",
    "SUBTRACT": "-",
    "MULTIPLY": "*",
    "TRUE_DIVIDE": "/",
    "FLOOR_DIVIDE": "//",
    "MODULO": "%",
    "POWER": "**",
}
_IMMUTABLE = (str, int, float, bool)


def patch(patches: Patches) -> None:
    base = symbolic_convert.InstructionTranslatorBase
    require(base, "dispatch_table", "push", "popn")
    classes = [base]
    for translator in classes:
        classes += translator.__subclasses__()
        table = vars(translator)["dispatch_table"]
        for name, handler in _handlers().items():
            if name in dis.opmap and dis.opmap[name] < len(table):
                original = table[dis.opmap[name]]
                patches.replace_item(table, dis.opmap[name], _before(original, handler))


def _handlers() -> dict[str, _Handler]:
    handlers: dict[str, _Handler] = {
        "FORMAT_VALUE": lambda trace, tx, i: _format(trace, tx, i.arg & 3, bool(i.arg & 4)),
        "FORMAT_SIMPLE": lambda trace, tx, _: _format(trace, tx, 0, False),
        "FORMAT_WITH_SPEC": lambda trace, tx, _: _format(trace, tx, 0, True),
        "CONVERT_VALUE": lambda trace, tx, i: _format(trace, tx, i.arg, False),
        "BUILD_STRING": _build_string,
        "BINARY_OP": lambda trace, tx, i: _binary(vars(opcode)["_nb_ops"][i.arg][1], trace, tx, i),
        "BINARY_SUBSCR": functools.partial(_binary, "[]"),
        "COMPARE_OP": _compare,
        "CONTAINS_OP": _compare,
        "UNARY_NEGATIVE": functools.partial(_unary, "-"),
        "UNARY_NOT": functools.partial(_unary, "not "),
        "TO_BOOL": _skip_before_not,
        "LIST_EXTEND": _unpack,
        "GET_ITER": _unpack,
        "UNPACK_SEQUENCE": _unpack,
        "RAISE_VARARGS": _before_raise,
    }
    for name, symbol in _SYMBOLS.items():
        handlers[f"BINARY_{name}"] = functools.partial(_binary, symbol)
        handlers[f"INPLACE_{name}"] = functools.partial(_binary, f"{symbol}=")
    return handlers


def _before(original: Callable[[Any, Any], Any], handler: _Handler) -> Callable[[Any, Any], Any]:
    def run(tx: Any, instruction: Any) -> Any:
        trace = trace_of(tx)
        if trace is None or not handler(trace, tx, instruction):
            return original(tx, instruction)
        return None

    return run


def _replace(
    trace: Trace, tx: Any, count: int, kind: Kind, build: Builder, *, is_safe: bool = True
) -> bool:
    """Replace the top of the stack by a host value, if it can be one."""
    result = put_off(trace, tx, kind, build, tx.stack[-count:], {}, is_safe=is_safe)
    if result is not None:
        tx.popn(count)
        tx.push(result)
    return result is not None


def _format(trace: Trace, tx: Any, conversion: int, has_spec: bool) -> bool:
    def build(values: list[Value], _: object) -> Value:
        subject, *spec = values
        if conversion:
            subject = nodes.call(_CONVERSIONS[conversion], [subject], {})
        return Value([nodes.call("k.builtins.format", [subject, *spec], {})], values[0].preview)

    return _replace(trace, tx, 1 + has_spec, Kind.TEXT, build)


def _build_string(trace: Trace, tx: Any, instruction: Any) -> bool:
    def build(values: list[Value], _: object) -> Value:
        preview = "".join(value.preview for value in values)
        return Value([nodes.sequence("''.join((", values, "))")], preview)

    count = instruction.arg
    has_host_part = count and any(is_a(part, HostValue) for part in tx.stack[-count:])
    return bool(has_host_part) and _replace(trace, tx, count, Kind.TEXT, build)


def _binary(symbol: str, trace: Trace, tx: Any, _: object) -> bool:
    left = settled(tx.stack[-2])
    left_type = type(left.step.example if is_a(left, HostValue) else real_value(left))
    if symbol.endswith("="):
        if left_type not in _IMMUTABLE:
            return False  # it may change the left operand, which others can see
        symbol = symbol[:-1]
    is_masked = symbol == "[]" and is_tensor(left) and _is_mask(tx.stack[-1])
    if symbol == "[]" and not is_a(left, HostValue) and not is_masked:
        return False

    def build(values: list[Value], _: object) -> Value:
        first, second = values
        if symbol == "[]":
            return Value([first, "[", second, "]"])
        text = first.preview + (second.preview if symbol == "+" else "")
        preview = text if left_type is str else "<number>"
        return Value(["(", first, symbol, second, ")"], preview)

    kind = Kind.TEXT if symbol == "%" and left_type is str else Kind.DERIVED
    kind = Kind.READ if is_masked else kind
    return _replace(trace, tx, 2, kind, build, is_safe=kind is not Kind.DERIVED or symbol in "+-*")


def _is_mask(index: Any) -> bool:
    if is_unread(index):
        return is_tensor(index) and real_value(index).dtype is torch.bool
    return is_tensor(index) and index.dtype is torch.bool


def _compare(trace: Trace, tx: Any, instruction: Any) -> bool:
    def build(values: list[Value], _: object) -> Value:
        symbol = instruction.argval
        if instruction.opname == "CONTAINS_OP":
            symbol = " not in " if instruction.arg else " in "
        return Value(["(", values[0], symbol, values[1], ")"])

    has_host_operand = any(is_a(operand, HostValue) for operand in tx.stack[-2:])
    return has_host_operand and _replace(trace, tx, 2, Kind.DERIVED, build)


def _unary(symbol: str, trace: Trace, tx: Any, _: object) -> bool:
    def build(values: list[Value], _: object) -> Value:
        return Value(["(", symbol, values[0], ")"])

    return _replace(trace, tx, 1, Kind.DERIVED, build)


def _skip_before_not(trace: Trace, tx: Any, _: object) -> bool:
    """Python 3.13 takes the truth of a value in an instruction of its own, which `not` repeats."""
    return is_a(tx.stack[-1], HostValue) and next_opname(tx) == "UNARY_NOT"


def _before_raise(trace: Trace, tx: Any, instruction: Any) -> bool:
    """An exception that is raised is not only logged. Dynamo cannot start again in mid-raise."""
    for operand in tx.stack[len(tx.stack) - instruction.arg :]:
        if is_a(operand, HostValue):
            operand.realize()
    return False


def _unpack(trace: Trace, tx: Any, _: object) -> bool:
    tx.stack[-1] = unpacked(trace, tx, tx.stack[-1])
    return False
