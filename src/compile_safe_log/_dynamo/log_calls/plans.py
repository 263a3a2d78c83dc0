"""At the end of a graph: check what only the whole graph shows, and write the plan."""

from __future__ import annotations

from collections.abc import Sequence

from compile_safe_log import _state
from compile_safe_log._dynamo.capture import held_tensors, safe_writes
from compile_safe_log._dynamo.capture.writes import Writes
from compile_safe_log._dynamo.conditions import outcomes
from compile_safe_log._dynamo.failures import recovery, run_ahead
from compile_safe_log._dynamo.internals.protocols import Translator
from compile_safe_log._dynamo.kept import attributes, containers, values
from compile_safe_log._dynamo.log_calls import back_off, writers
from compile_safe_log._dynamo.messages import late_text
from compile_safe_log._dynamo.tracing import random_draws, tensor_copies
from compile_safe_log._dynamo.tracing.call_stack import place_of
from compile_safe_log._dynamo.tracing.guards import guard
from compile_safe_log._dynamo.tracing.steps import Notes, Step, inputs_of, upstream
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._dynamo.tracing.verdicts import Stage
from compile_safe_log._plan.nodes import Literal, Slot, runtime_call
from compile_safe_log._policy import refusals
from compile_safe_log._policy.refusals import Refusal


def finish(trace: Trace, tx: Translator) -> tuple[list[Step], Step | None]:
    """Return the steps to run after the graph, and their `Rewind`. Trace again if one cannot."""
    if trace.is_restarting or (trace.has_doubt and not trace.has_logged):
        trace.restart()  # code that never logs must compile as without the package
    if trace.has_logged and trace.has_missed_meter and not trace.memory.logs:
        trace.memory.logs = True
        trace.restart()
    containers.finish(trace)
    attributes.finish(trace, tx)
    values.finish(trace, tx)
    outcomes.guard_all(trace)
    if trace.has_logged:
        late_text.mark_stale(trace)
        safe_writes.check(trace)
    if trace.memory.stage is not Stage.WHOLE:
        return [], None
    can_run_again = "graph_errors" in _state.seams and recovery.check(trace)
    steps, rewind = trace.part(Writes).weave(trace, tx)
    back_off.check(trace, tx, steps)
    if steps:
        slots: list[Notes] = [*steps, *inputs_of(steps)]
        strays: set[Slot] = {slot for slot in slots if slot.region is not None}
        _refuse_readers(trace, steps, strays, refusals.inside("given a value from a subgraph"))
        _refuse_readers(trace, steps, tensor_copies.on_side_streams(trace), refusals.side_stream())
        writers.check_graph(trace)
        tensor_copies.borrow_host_inputs(trace)
        held_tensors.check(trace, steps)
    if trace.decisions:
        steps += random_draws.keep(trace, tx, inputs_of([*steps, *run_ahead.steps_of(trace)]))
    if trace.is_saved and trace.has_logged:
        check = runtime_call("check_rules", Literal(str(trace.rules)))
        steps.insert(rewind is not None, Step(check, place_of(tx)))
    for item in inputs_of(steps):
        guard(trace, item.origin, "TYPE_MATCH")
        trace.has_own_nodes |= item.has_tensor
    if "graph_errors" in _state.seams:
        recovery.prepare(trace, steps, can_run_again)
    return steps, rewind


def _refuse_readers(trace: Trace, steps: Sequence[Step], slots: set[Slot], why: Refusal) -> None:
    if slots and (readers := [s for s in steps if s.must_run and upstream([s]) & slots]):
        trace.refuse(readers, why)
