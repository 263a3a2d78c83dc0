"""Seam: exceptions that are raised while tracing. Their frames are noted, for the traceback."""

from __future__ import annotations

from typing import Any

from compile_safe_log._dynamo.capture import exceptions
from compile_safe_log._dynamo.conditions import branches
from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.patches import Original, Patches
from compile_safe_log._dynamo.internals.protocols import Translator
from compile_safe_log._dynamo.tracing.trace import trace_of


def patch(patches: Patches) -> None:
    patches.wrap(names.HANDLE_EXCEPTION, _handle)


def _handle(original: Original, tx: Translator) -> Any:
    if (trace := trace_of(tx.output)) is not None:
        branches.note_exception(trace, tx)
        exceptions.note_frame(trace, tx)
    return original()
