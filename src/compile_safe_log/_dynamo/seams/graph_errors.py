"""Seam: the compiled graph. If it raises, the user is told which calls it still owed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from compile_safe_log import _state
from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.patches import Original, Patches
from compile_safe_log._dynamo.internals.protocols import Output
from compile_safe_log._dynamo.tracing.trace import trace_of

_MOST_LINES = 100


def patch(patches: Patches) -> None:
    patches.wrap(names.CALL_BACKEND, _call_backend)


def _call_backend(original: Original, output: Output, _: object) -> Any:
    compiled = original()
    trace = trace_of(output)
    if trace is None or not trace.pending_calls or trace.is_saved:  # only the original can be saved
        return compiled
    notice = _notice(trace.pending_calls)
    # Dynamo takes the backend's `disable` off before it puts on its own, but cannot see past ours.
    compiled = names.innermost_fn(compiled)

    @functools.wraps(compiled, updated=())
    def run(*inputs: Any) -> Any:
        try:
            return compiled(*inputs)
        except BaseException as error:
            # The record reaches log files, and is seen even if the program catches the error.
            _state.log.error("%s", notice)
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
