"""Seam: exceptions that are raised while tracing. Their frames are noted, for the traceback."""

from __future__ import annotations

from typing import Any

from torch._dynamo.symbolic_convert import InstructionTranslatorBase

from compile_safe_log._dynamo.internals.patches import Patches
from compile_safe_log._dynamo.tracing.call_stack import line_of
from compile_safe_log._dynamo.tracing.trace import trace_of
from compile_safe_log._plan.stand_ins import Scope, is_dynamo_code


def patch(patches: Patches) -> None:
    patches.wrap(InstructionTranslatorBase, "exception_handler", _note_frame, "self")


def _note_frame(wrapped: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    trace = trace_of(tx)
    if trace is not None and not is_dynamo_code(tx.f_code):
        frames = trace.tracebacks.setdefault(_raised(tx.exn_vt_stack), [])
        if not frames or frames[-1][0] is not tx:  # raising it again adds no entry
            scope = Scope.of(tx.f_code, tx.f_globals)
            frames.append((tx, (scope.filename, scope.name, line_of(tx))))
    return wrapped(*args, **kwargs)


def _raised(stack: Any) -> Any:
    if isinstance(stack, list):
        return stack[-1] if stack else None
    return getattr(stack, "_current_exception", None)
