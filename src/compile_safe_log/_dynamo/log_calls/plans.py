"""At the end of a graph: check what only the whole graph shows, and write the plan."""

from __future__ import annotations

from collections.abc import Sequence

from compile_safe_log._dynamo.capture import late_writes
from compile_safe_log._dynamo.capture.writes import Writes
from compile_safe_log._dynamo.conditions import containers, outcomes, state
from compile_safe_log._dynamo.internals.protocols import Translator
from compile_safe_log._dynamo.log_calls import stale_reads, writers
from compile_safe_log._dynamo.messages import late_text
from compile_safe_log._dynamo.tracing import random_draws, tensor_copies
from compile_safe_log._dynamo.tracing.call_stack import place_of
from compile_safe_log._dynamo.tracing.guards import guard
from compile_safe_log._dynamo.tracing.trace import Stage, Trace
from compile_safe_log._plan.nodes import (
    Literal,
    Slot,
    Step,
    inputs_of,
    needed_steps,
    runtime_call,
    upstream,
)
from compile_safe_log._policy import refusals
from compile_safe_log._policy.refusals import Refusal


def finish(trace: Trace, tx: Translator) -> list[Step]:
    """The steps that must run after the graph. Traces again if one of them cannot."""
    if trace.is_restarting or (trace.has_doubt and not trace.has_logged):
        trace.restart()  # code that never logs must compile as without the package
    if trace.has_logged:
        late_text.mark_stale(trace)
        stale_reads.finish(trace)
    containers.finish(trace)
    state.finish(trace, tx)
    outcomes.guard_all(trace)
    steps = needed_steps(trace.steps) if trace.memory.stage is Stage.WHOLE else []
    if steps:
        strays = {slot for slot in (*steps, *inputs_of(steps)) if slot.region is not None}
        _refuse_readers(trace, steps, strays, refusals.inside("given a value from a subgraph"))
        _refuse_readers(trace, steps, tensor_copies.on_side_streams(trace), refusals.side_stream())
        writers.check_graph(trace)
        tensor_copies.borrow_host_inputs(trace)
        late_writes.check(trace, steps)
        steps = trace.part(Writes).bracket(trace, tx, steps)
    if trace.decisions and trace.memory.stage is Stage.WHOLE:
        steps += random_draws.keep(trace, tx, inputs_of(steps))
    if trace.is_saved and trace.has_logged:
        steps.insert(0, Step(runtime_call("check_rules", Literal(str(trace.rules))), place_of(tx)))
    for item in inputs_of(steps):
        guard(trace, item.origin, "TYPE_MATCH")
        trace.has_own_nodes |= item.has_tensor
    trace.pending_calls = [step.label for step in steps if step.is_call]
    return steps


def _refuse_readers(trace: Trace, steps: Sequence[Step], slots: set[Slot], why: Refusal) -> None:
    if slots and (readers := [s for s in steps if s.must_run and upstream([s]) & slots]):
        trace.refuse(readers, why)
