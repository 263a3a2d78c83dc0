"""The surroundings in which a call would not behave after the graph as it does in place."""

from __future__ import annotations

import io
import sys
from typing import Any

from compile_safe_log._dynamo.capture.mutations import sets_global
from compile_safe_log._dynamo.subgraphs import regions
from compile_safe_log._dynamo.tracing import call_stack
from compile_safe_log._dynamo.tracing.guards import guard_that
from compile_safe_log._dynamo.tracing.targets import Target
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._dynamo.tracing.variables import real_value
from compile_safe_log._plan.helpers import raising_sites
from compile_safe_log._policy import refusals
from compile_safe_log._policy.callees import logger_under
from compile_safe_log._policy.raising import why_it_may_raise


def check(trace: Trace, tx: Any, target: Target) -> None:
    if refusal := trace.memory.refused.get(call_stack.site_of(tx)):
        raise refusal
    if call_stack.is_in_returned_generator(tx):
        raise refusals.inside("in a generator that outlives the graph")
    if call_stack.is_in_unrolled_generator(tx):
        raise refusals.needs_seam("a call in a generator")
    if call_stack.is_in_cached_function(trace, tx):
        raise refusals.inside_cache()
    regions.check(trace, tx)
    family = target.callee.family
    if family == "warnings":
        is_caught = any("CatchWarnings" in type(item).__name__ for item in call_stack.contexts(tx))
        if is_caught or sets_global(trace, {"filters", "showwarning", "_showwarnmsg_impl"}):
            raise refusals.captured_output("warnings")
    elif sets_global(trace, {"stdout", "stderr"}):
        raise refusals.captured_output("sys.stdout or sys.stderr")
    if family in ("print", "tqdm") and "file" in target.kwargs:
        file = real_value(target.kwargs["file"])
        # Dynamo cannot trace a read from a real stream, but it can from an object of the user's.
        is_stream = type(file).__module__ == "_io" and isinstance(file, io.IOBase)
        if not is_stream and not any(file is known for known in (None, sys.stdout, sys.stderr)):
            raise refusals.captured_output("the file that it prints to")


def check_raising(trace: Trace, tx: Any, target: Target) -> bool:
    """Whether the call is inside a block that catches exceptions, and shows no sign of raising."""
    if not call_stack.may_catch(tx):
        return False
    callee = target.callee
    family, function = callee.family, getattr(callee.function, "__func__", callee.function)
    place = tx.f_code.co_filename, call_stack.line_of(tx)

    def why(receiver: object) -> str | None:
        if place in raising_sites:
            return "it has raised before"
        return why_it_may_raise(family, function, logger_under(receiver))

    if cause := why(callee.receiver):
        raise refusals.may_be_caught(cause)
    source = None if target.receiver is None else target.receiver.source
    claim = f"the call at {place[0]}:{place[1]} is not expected to raise"
    guard_that(trace, source, callee.receiver, claim, lambda receiver: not why(receiver))
    return True
