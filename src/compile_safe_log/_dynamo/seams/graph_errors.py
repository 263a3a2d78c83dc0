"""Seam: the compiled graph and the bytecode that calls it, for the step on which it raises."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from compile_safe_log._dynamo.failures import recovery
from compile_safe_log._dynamo.failures.recovery import Recovery
from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.patches import Original, Patches
from compile_safe_log._dynamo.internals.protocols import Output
from compile_safe_log._dynamo.second_run import failure_of
from compile_safe_log._dynamo.tracing.trace import trace_of


def patch(patches: Patches) -> None:
    patches.wrap(names.CALL_BACKEND, _call_backend)
    patches.wrap(names.CALL_GRAPH, _call_graph)


def _call_backend(original: Original, output: Output, graph: Any) -> Any:
    compiled = original()
    if (trace := trace_of(output)) is None or trace.part(Recovery).owed is None:
        return compiled
    can_run_again = trace.part(Recovery).second_run is not None
    # Where eager code may succeed for reasons of its own, the graph's ops tell whose fault it is.
    uncompiled = graph if trace.part(Recovery).may_recover else None
    # Dynamo takes the backend's `disable` off before it puts on its own, but cannot see past ours.
    return _watched(names.innermost_fn(compiled), can_run_again, uncompiled)


def _watched(compiled: Any, can_run_again: bool, uncompiled: Any) -> Callable[..., Any]:
    @functools.wraps(compiled, updated=())
    def run(*inputs: Any) -> Any:
        try:
            return compiled(*inputs)
        except BaseException as error:
            if (failure := failure_of(error, can_run_again)) is None:
                raise
        if failure.errors or uncompiled is None:
            return failure
        try:
            uncompiled.forward(*inputs)
        except Exception as error:
            if failure_of(error, can_run_again=False) is None:
                raise
            return failure._replace(is_the_programs=True)
        return failure._replace(is_the_programs=False)

    return run


def _call_graph(original: Original, output: Output) -> Any:
    result = original()
    instructions = result[0] if isinstance(result, tuple) else result  # newer releases add source
    trace = trace_of(output)
    if instructions and trace is not None and trace.part(Recovery).owed is not None:
        instructions += recovery.after_graph(trace)
    return result
