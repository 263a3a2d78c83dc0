"""Seam: the opcodes of f-strings and operators, which do not go through `call_function`."""

from __future__ import annotations

import dis
import functools
import opcode
from collections.abc import Callable, Mapping

from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.patches import Patches
from compile_safe_log._dynamo.internals.protocols import Instruction, Translator
from compile_safe_log._dynamo.messages import operators
from compile_safe_log._dynamo.tracing.trace import Trace, trace_of

# A handler returns whether it has carried the instruction out.
Handler = Callable[[Trace, Translator, Instruction], bool]

# Python 3.10 has an opcode for each.
_SYMBOLS = {"ADD": "+", "SUBTRACT": "-", "MULTIPLY": "*", "TRUE_DIVIDE": "/", "FLOOR_DIVIDE": "//"}
_SYMBOLS |= {
    "MODULO": "%",
    "POWER": "**",
    "MATRIX_MULTIPLY": "@",
    "AND": "&",
    "OR": "|",
    "XOR": "^",
}
_SYMBOLS |= {"LSHIFT": "<<", "RSHIFT": ">>"}


def symbol_of(binary_op: Instruction) -> str:
    """Return the operator of a BINARY_OP instruction."""
    return str(vars(opcode)["_nb_ops"][binary_op.arg][1])


def _binary(symbol: str) -> Handler:
    return lambda trace, tx, _: operators.binary(trace, tx, symbol)


def _unary(symbol: str) -> Handler:
    return lambda trace, tx, _: operators.unary(trace, tx, symbol)


_HANDLERS: dict[str, Handler] = {
    "FORMAT_VALUE": lambda trace, tx, i: operators.format_value(trace, tx, i.arg & 3, i.arg > 3),
    "FORMAT_SIMPLE": lambda trace, tx, _: operators.format_value(trace, tx, 0, False),
    "FORMAT_WITH_SPEC": lambda trace, tx, _: operators.format_value(trace, tx, 0, True),
    "CONVERT_VALUE": lambda trace, tx, i: operators.format_value(trace, tx, i.arg, False),
    "BUILD_STRING": lambda trace, tx, i: operators.build_string(trace, tx, i.arg),
    "BINARY_OP": lambda trace, tx, i: operators.binary(trace, tx, symbol_of(i)),
    "BINARY_SUBSCR": _binary("[]"),
    **{f"BINARY_{name}": _binary(symbol) for name, symbol in _SYMBOLS.items()},
    **{f"INPLACE_{name}": _binary(f"{symbol}=") for name, symbol in _SYMBOLS.items()},
    "COMPARE_OP": lambda trace, tx, i: operators.compare(trace, tx, i.argval),
    "CONTAINS_OP": lambda trace, tx, i: operators.compare(trace, tx, "not in" if i.arg else "in"),
    "IS_OP": lambda trace, tx, i: operators.compare(trace, tx, "is not" if i.arg else "is"),
    "UNARY_NEGATIVE": _unary("-"),
    "UNARY_INVERT": _unary("~"),
    "UNARY_NOT": _unary("not"),
    "TO_BOOL": lambda trace, tx, _: operators.skip_truth(trace, tx),
    "LIST_EXTEND": lambda trace, tx, _: operators.unpack(trace, tx),
    "GET_ITER": lambda trace, tx, _: operators.unpack(trace, tx),
    "UNPACK_SEQUENCE": lambda trace, tx, i: operators.unpack(trace, tx, i.arg),
    "RAISE_VARARGS": lambda _, tx, i: operators.before_raise(tx, i.arg),
}


def patch(patches: Patches) -> None:
    precede(patches, _HANDLERS)


def precede(patches: Patches, handlers: Mapping[str, Handler]) -> None:
    """Put handlers before Dynamo's own, in every kind of translator."""
    classes = [names.InstructionTranslatorBase]
    for translator in classes:
        classes += translator.__subclasses__()
        table = vars(translator)["dispatch_table"]
        for name, handler in handlers.items():
            if dis.opmap.get(name, len(table)) < len(table):
                patches.precede(table, dis.opmap[name], functools.partial(_run, handler))


def _run(handler: Handler, tx: Translator, instruction: Instruction) -> bool:
    trace = trace_of(tx.output)
    return trace is not None and handler(trace, tx, instruction)
