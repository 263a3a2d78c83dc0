"""Read the frames that Dynamo is tracing right now, and the frames that called them."""

from __future__ import annotations

import itertools
import sys
from collections import ChainMap
from types import CodeType, FrameType
from typing import Any

from compile_safe_log._dynamo.counting.events import Position
from compile_safe_log._dynamo.internals import names, variables
from compile_safe_log._dynamo.internals.protocols import Translator, Variable
from compile_safe_log._dynamo.internals.translators import current_root
from compile_safe_log._plan.nodes import UNKNOWN
from compile_safe_log._plan.stand_ins import original_name


def traced_stack() -> tuple[Position, ...]:
    """Return the frames of the instruction that Dynamo is tracing."""
    root = current_root()
    if root is None:
        return ()
    return tuple(map(_traced_position, vars(root.output)["_current_tx"] or [root]))


def running_stack() -> tuple[Position, ...]:
    """Return the program's frames that are running now."""
    positions = []
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals is not vars(names.eval_frame):
        code = frame.f_code
        spans = code.co_positions() if hasattr(code, "co_positions") else ()
        where = next(itertools.islice(spans, frame.f_lasti // 2, None), None)
        lineno = frame.f_lineno or code.co_firstlineno
        # Reading f_locals would keep the frame's tensors alive.
        positions.append(_position(code, lineno, where, {}, frame))
        frame = frame.f_back
    return tuple(reversed(positions))


def _traced_position(tx: Translator) -> Position:
    known = {name: _peek(value) for name, value in tx.symbolic_locals.items()}
    lineno = tx.lineno if (tx.lineno or 0) > 0 else tx.f_code.co_firstlineno
    where = tx.current_instruction.positions
    return _position(tx.f_code, lineno, where, known, tx)


def _position(
    code: CodeType, lineno: int, where: Any, known: dict[str, object], scope: Any
) -> Position:
    span = None
    if where is not None and None not in where:
        first_line, last_line, first_column, last_column = where
        span = first_line, first_column, last_line, last_column
    unknown = dict.fromkeys(code.co_varnames, UNKNOWN)
    visible = ChainMap(known, unknown, scope.f_globals, scope.f_builtins)
    return Position(code.co_filename, lineno, original_name(code.co_name), span, visible)


def _peek(variable: Variable) -> object:
    contents = vars(variable).get("pre_existing_contents")
    return variables.real_value(variable if contents is None else contents)
