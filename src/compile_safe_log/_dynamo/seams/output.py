"""Seam: the end of a graph, where the call that runs its plan is added to the bytecode."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from compile_safe_log import _decisions
from compile_safe_log._dynamo.failures import recovery
from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.patches import Original, Patches
from compile_safe_log._dynamo.internals.protocols import Codegen, Output, Translator
from compile_safe_log._dynamo.log_calls import plans
from compile_safe_log._dynamo.subgraphs import backward
from compile_safe_log._dynamo.tracing import placement
from compile_safe_log._dynamo.tracing.codegen import call_entry, load_list
from compile_safe_log._dynamo.tracing.steps import Input, inputs_of
from compile_safe_log._dynamo.tracing.trace import Trace, trace_of
from compile_safe_log._dynamo.tracing.verdicts import Stage


class _Plan(NamedTuple):
    trace: Trace
    text: str
    inputs: Sequence[Input]
    rewinds: bool
    device_notes: str


class _Result:
    name = ""  # of the local that holds what the plan has returned


def patch(patches: Patches) -> None:
    patches.wrap(names.COMPILE_SUBGRAPH, _end_graph)
    patches.wrap(names.CODEGEN_SUFFIX, _around_writes)


def _end_graph(original: Original, output: Output, tx: Translator) -> Any:
    if (trace := trace_of(output)) is None:
        return original()
    # With nested graph breaks this is not the root frame, but it is the one whose list is read.
    reordered = tx.debug_locals
    steps, rewind = plans.finish(trace, tx)
    backward.make_token(trace)
    if steps or trace.part(recovery.Recovery).test_inputs:
        inputs = inputs_of(steps)
        special = rewind, trace.result
        text, notes = placement.write(trace, steps, inputs, *special) if steps else ("", "")
        plan = _Plan(trace, text, inputs, rewind is not None, notes)
        # An entry in this list keeps Dynamo from a short cut that has no `codegen_suffix`.
        tx.debug_locals = [*reordered, (plan, [])]
    try:
        result = original()
    finally:
        tx.debug_locals = reordered
    if trace.is_restarting:
        trace.restart()
    if steps and trace.result is not None:  # Dynamo has left None on the stack, to be returned
        load = names.create_instruction("LOAD_FAST", argval=trace.part(_Result).name)
        output.add_output_instructions([names.create_instruction("POP_TOP"), load])
    for decision in dict.fromkeys(trace.decisions) if trace.memory.stage is Stage.WHOLE else ():
        _decisions.publish(decision)
    return result


def _around_writes(
    original: Original, output: Output, tx: Translator, _: object, codegen: Codegen
) -> None:
    """Load the plan's inputs before Dynamo writes the frame's changes back, and run it after."""
    reordered = tx.debug_locals
    if not reordered or type(plan := reordered[-1][0]) is not _Plan:
        original()
        return
    recovery.before_writes(plan.trace, codegen)
    text, values = Input(real=plan.text), output.new_var("log_values")
    if plan.text:
        load_list(codegen, plan.inputs)
        codegen.append_output(codegen.create_store(values))
    if plan.rewinds:
        call_entry(codegen, "prepare", text, values)
        codegen.append_output(names.create_instruction("POP_TOP"))
    tx.debug_locals = reordered[:-1]
    try:
        original()
    finally:
        tx.debug_locals = reordered
    if not plan.text:
        return
    if plan.device_notes:
        notes = Input(real=plan.device_notes)
        call_entry(codegen, "replay_on_device", text, values, Input(real=None), notes)
    else:
        call_entry(codegen, "replay", text, values)
    plan.trace.part(_Result).name = output.new_var("log_result")
    codegen.append_output(codegen.create_store(plan.trace.part(_Result).name))
