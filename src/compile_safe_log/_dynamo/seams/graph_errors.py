"""Seam: the compiled graph and the bytecode that calls it, for the step on which it raises."""

from __future__ import annotations

from typing import Any

from compile_safe_log._dynamo.failures import recovery
from compile_safe_log._dynamo.failures.recovery import Recovery
from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.patches import Original, Patches
from compile_safe_log._dynamo.internals.protocols import Output
from compile_safe_log._dynamo.second_run import watched
from compile_safe_log._dynamo.tracing.trace import trace_of


def patch(patches: Patches) -> None:
    patches.wrap(names.CALL_BACKEND, _call_backend)
    patches.wrap(names.CALL_GRAPH, _call_graph)


def _call_backend(original: Original, output: Output, graph: Any) -> Any:
    compiled, trace = original(), trace_of(output)
    if trace is None or (plan := trace.part(Recovery)).owed is None or trace.is_saved:
        return compiled
    # Dynamo would finish a lazy module, and take the backend's `disable` off, but not past ours.
    if getattr(compiled, "__name__", "") == "_lazy_forward" and compiled.__self__ is graph:
        graph.real_recompile()
        compiled = graph.forward
    uncompiled = graph if plan.may_recover else None
    return watched(names.innermost_fn(compiled), plan.second_run is not None, uncompiled)


def _call_graph(original: Original, output: Output) -> Any:
    result = original()
    instructions = result[0] if isinstance(result, tuple) else result  # newer releases add source
    trace = trace_of(output)
    if instructions and trace is not None and trace.part(Recovery).owed is not None:
        instructions[:0] = recovery.before_graph(trace, instructions)
        instructions += recovery.after_graph(trace)
    return result
