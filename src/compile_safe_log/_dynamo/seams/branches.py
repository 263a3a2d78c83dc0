"""Seam: the opcodes that jump on a test, and those that read and write a flag or an item."""

from __future__ import annotations

from compile_safe_log._dynamo.capture import safe_writes
from compile_safe_log._dynamo.conditions import branches
from compile_safe_log._dynamo.internals.patches import Patches
from compile_safe_log._dynamo.internals.protocols import Instruction, Translator
from compile_safe_log._dynamo.kept import attributes, containers, returned
from compile_safe_log._dynamo.seams.opcodes import Handler, precede, symbol_of
from compile_safe_log._dynamo.tracing import log_only
from compile_safe_log._dynamo.tracing.trace import Trace

_JUMPS = "POP_JUMP_IF_{}", "POP_JUMP_FORWARD_IF_{}", "POP_JUMP_BACKWARD_IF_{}", "JUMP_IF_{}_OR_POP"
_NONE = "NONE", "NOT_NONE"
_ITERATING = "FOR_ITER", "UNPACK_SEQUENCE", "UNPACK_EX", "LIST_EXTEND", "SET_UPDATE"


def patch(patches: Patches) -> None:
    handlers: dict[str, Handler] = {
        **{form.format(truth): branches.take for form in _JUMPS for truth in ("TRUE", "FALSE")},
        **{form.format(end): branches.take_if_none for form in _JUMPS for end in _NONE},
        **dict.fromkeys(_ITERATING, _iterate),
        "IMPORT_NAME": _import,
        "RETURN_VALUE": lambda trace, tx, _: returned.take(trace, tx),
        "STORE_ATTR": lambda trace, tx, i: attributes.store_attribute(trace, tx, i.argval),
        "STORE_SUBSCR": lambda trace, tx, _: containers.store_item(trace, tx),
        "BINARY_SUBSCR": lambda trace, tx, _: containers.read_item(trace, tx),
        "BINARY_OP": lambda trace, tx, i: symbol_of(i) == "[]" and containers.read_item(trace, tx),
        "CONTAINS_OP": lambda trace, tx, i: (
            _iterate(trace, tx, i) or containers.test_membership(trace, tx, bool(i.arg))
        ),
    }
    precede(patches, handlers)


def _import(trace: Trace, tx: Translator, instruction: Instruction) -> bool:
    branches.before_import(trace, tx, instruction.argval)
    safe_writes.note_import(trace)
    return False


def _iterate(trace: Trace, tx: Translator, _: Instruction) -> bool:
    log_only.note_operands(trace, tx.stack[-1:])
    return False
