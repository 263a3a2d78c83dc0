"""Read the frames that Dynamo is tracing right now, and the frames that called them."""

from __future__ import annotations

import itertools
import re
import sys
from collections import ChainMap
from types import CodeType, FrameType
from typing import Any

from torch._dynamo import eval_frame, symbolic_convert

from compile_safe_log._dynamo.counting.events import UNKNOWN, Position

_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.+?)(?:_at_\d+)+")


def original_name(function: str) -> str:
    match = _RESUMED.fullmatch(function)
    return match[1] if match else function


def root_translator() -> Any:
    return getattr(symbolic_convert.tls, "current_tx", None)


def traced_stack() -> tuple[Position, ...]:
    root = root_translator()
    if root is None:
        return ()
    return tuple(map(_traced_position, root.output._current_tx or [root]))


def running_stack() -> tuple[Position, ...]:
    positions = []
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals is not vars(eval_frame):
        code = frame.f_code
        spans = code.co_positions() if hasattr(code, "co_positions") else ()
        where = next(itertools.islice(spans, frame.f_lasti // 2, None), None)
        lineno = frame.f_lineno or code.co_firstlineno
        # Reading f_locals would keep the frame's tensors alive.
        positions.append(_position(code, lineno, where, {}, frame))
        frame = frame.f_back
    return tuple(reversed(positions))


def _traced_position(tx: Any) -> Position:
    known = {name: _peek(value) for name, value in tx.symbolic_locals.items()}
    lineno = tx.lineno if (tx.lineno or 0) > 0 else tx.f_code.co_firstlineno
    where = getattr(tx.current_instruction, "positions", None)
    return _position(tx.f_code, lineno, where, known, tx)


def _position(
    code: CodeType, lineno: int, where: Any, known: dict[str, object], scope: Any
) -> Position:
    span = None
    if where is not None and None not in where:
        first_line, last_line, first_column, last_column = where
        span = first_line, first_column, last_line, last_column
    unknown = dict.fromkeys(code.co_varnames, UNKNOWN)
    names = ChainMap(known, unknown, scope.f_globals, scope.f_builtins)
    return Position(code.co_filename, lineno, original_name(code.co_name), span, names)


def _peek(variable: Any) -> object:
    """The object behind a symbolic value. Any attribute access would realise it and add a guard."""
    fields = object.__getattribute__(variable, "__dict__")
    if cache := fields.get("_cache"):
        fields = getattr(cache, "__dict__", {})
    for inner in (fields.get("vt"), fields.get("pre_existing_contents")):
        if inner is not None:
            return _peek(inner)
    return fields.get("value", UNKNOWN)
