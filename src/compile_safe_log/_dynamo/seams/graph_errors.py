"""Seam: the compiled graph. If it raises, the user is told which calls it still owed."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Sequence
from typing import Any

from torch._dynamo.output_graph import OutputGraph

from compile_safe_log._dynamo.internals.patches import Patches
from compile_safe_log._dynamo.tracing.trace import existing_trace

_log = logging.getLogger("compile_safe_log")
_MOST_LINES = 100


def patch(patches: Patches) -> None:
    patches.wrap(OutputGraph, "call_user_compiler", _call_user_compiler, "self", "gm")


def _call_user_compiler(wrapped: Any, output: Any, args: Any, kwargs: Any) -> Any:
    compiled = wrapped(*args, **kwargs)
    trace = existing_trace(output)
    if trace is None or not trace.pending_calls or trace.is_saved:  # only the original can be saved
        return compiled
    notice = _notice(trace.pending_calls)

    @functools.wraps(compiled, updated=())
    def run(*inputs: Any) -> Any:
        try:
            return compiled(*inputs)
        except BaseException as error:
            # The record reaches log files, and is seen even if the program catches the error.
            _log.error("%s", notice)
            if hasattr(error, "add_note"):
                error.add_note(notice)
            raise

    return run


def _notice(calls: Sequence[str]) -> str:
    lines = []
    for call, repeats in itertools.groupby(calls):
        count = len(list(repeats))
        lines.append(f"  {call}" + (f" ({count} times)" if count > 1 else ""))
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"  and {len(lines) - _MOST_LINES} more"]
    return "\n".join(
        [
            "The compiled graph raised, so these deferred log calls were not made:",
            *lines,
            "Run with COMPILE_SAFE_LOG_MODE=native to have each one made in its place.",
        ]
    )
