"""Seam: the end of a graph, where the call that runs its plan is added to the bytecode."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from compile_safe_log import _decisions
from compile_safe_log._dynamo import entry
from compile_safe_log._dynamo.internals import names, variables
from compile_safe_log._dynamo.internals.patches import Original, Patches
from compile_safe_log._dynamo.internals.protocols import Codegen, Output, Translator, Variable
from compile_safe_log._dynamo.log_calls import plans
from compile_safe_log._dynamo.tracing import placement
from compile_safe_log._dynamo.tracing.trace import Stage, Trace, trace_of
from compile_safe_log._plan.device_notes import write_notes
from compile_safe_log._plan.nodes import Input, Rewind, Step, inputs_of
from compile_safe_log._plan.text import write_plan

_LATER = "_compile_safe_log_later"


class _Bytecode(names.VariableTracker):  # type: ignore[misc]
    """Bytecode that pushes one value, in the form that Dynamo's `debug_locals` takes."""

    def __init__(self, emit: Callable[[Codegen], None]) -> None:
        super().__init__()
        self.emit = emit

    def reconstruct(self, codegen: Codegen) -> None:
        self.emit(codegen)


def patch(patches: Patches) -> None:
    patches.wrap(names.COMPILE_SUBGRAPH, _end_graph)
    patches.wrap(names.CODEGEN_SUFFIX, _after_writes)


def _end_graph(original: Original, output: Output, tx: Translator) -> Any:
    if (trace := trace_of(output)) is None:
        return original()
    # With nested graph breaks this is not the root frame, but it is the one whose list is read.
    reordered = tx.debug_locals
    if steps := plans.finish(trace, tx):
        tx.debug_locals = [*reordered, _replay_call(trace, steps)]
    try:
        result = original()
    finally:
        tx.debug_locals = reordered
    if trace.is_restarting:
        trace.restart()
    for decision in dict.fromkeys(trace.decisions) if trace.memory.stage is Stage.WHOLE else ():
        _decisions.publish(decision)
    return result


def _replay_call(trace: Trace, steps: Sequence[Step]) -> tuple[Variable, list[Variable]]:
    inputs = inputs_of(steps)
    rewinds = any(isinstance(slot, Rewind) for step in steps for slot in step.reads())

    def load_inputs(codegen: Codegen) -> None:
        for item in inputs:
            _load(codegen, item)
        codegen.append_output(names.create_instruction("BUILD_LIST", arg=len(inputs)))

    def load_later(codegen: Codegen) -> None:
        # The plan runs before the frame's side effects, and an error must not cost those.
        if trace.output.side_effects.is_empty() and not rewinds:
            codegen.append_output(codegen.create_load_const_unchecked(None))
            return
        name = vars(codegen)[_LATER] = trace.output.new_var("log_later")
        empty_list = names.create_instruction("BUILD_LIST", arg=0)
        codegen.extend_output([empty_list, names.create_dup_top(), codegen.create_store(name)])

    notes = [variables.constant(write_notes(steps, inputs))] if placement.gpu_of(trace) else []
    replay = "replay_on_device" if notes else "replay"
    function = _Bytecode(lambda codegen: codegen.load_import_from(entry.__name__, replay))
    plan = variables.constant(write_plan(steps, inputs))
    return function, [plan, _Bytecode(load_inputs), _Bytecode(load_later), *notes]


def _load(codegen: Codegen, item: Input) -> None:
    if item.variable is not None:
        codegen(item.variable)
    elif item.origin is not None:
        codegen(item.origin)
    else:
        codegen.append_output(codegen.create_load_const_unchecked(item.real))


def _after_writes(
    original: Original, _: Output, __: Translator, ___: object, codegen: Codegen
) -> None:
    original()
    if name := vars(codegen).get(_LATER):
        codegen.add_push_null(lambda: codegen.load_import_from(entry.__name__, "raise_first"))
        codegen.append_output(codegen.create_load(name))
        codegen.extend_output(names.create_call_function(1, False))
        codegen.append_output(names.create_instruction("POP_TOP"))
