"""Seam: the end of a graph, where the call that runs its plan is added to the bytecode."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo import variables
from torch._dynamo.bytecode_transformation import (
    create_call_function,
    create_dup_top,
    create_instruction,
)
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.output_graph import OutputGraph

from compile_safe_log import _decisions
from compile_safe_log._dynamo import entry
from compile_safe_log._dynamo.capture import mutations
from compile_safe_log._dynamo.internals.patches import Patches, require, require_mention
from compile_safe_log._dynamo.messages import late_text
from compile_safe_log._dynamo.tracing.guards import guard
from compile_safe_log._dynamo.tracing.trace import Trace, end_trace, existing_trace
from compile_safe_log._plan.nodes import Input, Step, inputs_of, needed_steps, plan_for, upstream
from compile_safe_log._policy import refusals
from compile_safe_log._policy.refusals import Refusal

_ERRORS = "_compile_safe_log_errors"


class _Bytecode(variables.VariableTracker):  # type: ignore[misc]
    """Bytecode that pushes one value, in the form that Dynamo's `debug_locals` takes."""

    def __init__(self, emit: Callable[[Any], None]) -> None:
        super().__init__()
        self.emit = emit

    def reconstruct(self, codegen: Any) -> None:
        self.emit(codegen)


def patch(patches: Patches) -> None:
    require(PyCodegen, "load_import_from", "create_load_const_unchecked", "add_push_null")
    require_mention(OutputGraph, "codegen_suffix", "debug_locals")
    patches.wrap(OutputGraph, "compile_subgraph", _compile_subgraph, "self", "tx")
    patches.wrap(OutputGraph, "codegen_suffix", _codegen_suffix, "self", "tx", "stack_values", "cg")


def _compile_subgraph(wrapped: Any, output: Any, args: Any, kwargs: Any) -> Any:
    trace = existing_trace(output)
    if trace is None:
        return wrapped(*args, **kwargs)
    if trace.is_restarting:
        trace.restart()
    if trace.doubtful_sites and not trace.has_logged:
        trace.deny(trace.doubtful_sites)  # code that never logs must compile as without us
    if trace.has_logged:
        late_text.mark_stale(trace)
    if steps := needed_steps(trace.steps):
        # With nested graph breaks this is not the root frame, but it is the one whose list is read.
        tx = args[0] if args else kwargs["tx"]
        tx.debug_locals = [*tx.debug_locals, _replay_call(trace, steps)]
    result = wrapped(*args, **kwargs)
    if trace.is_restarting:
        trace.restart()
    for decision in trace.decisions:
        _decisions.publish(decision)
    end_trace(output)
    return result


def _replay_call(trace: Trace, steps: Sequence[Step]) -> tuple[Any, list[Any]]:
    inputs = inputs_of(steps)
    strays = [slot for slot in (*steps, *inputs) if slot.region is not None]
    _refuse_readers(trace, steps, strays, refusals.inside("given a value from a subgraph"))
    if watched := [item for item in inputs if item.live_tensors]:
        changed = mutations.storages_changed_by_graph(trace.output)
        stale = [item for item in watched if changed & mutations.storages_of(item.live_tensors)]
        _refuse_readers(trace, steps, stale, refusals.changed_object("a tensor"))
    for item in inputs:
        guard(trace, item.origin, "TYPE_MATCH")
    trace.pending_calls = [
        f"{step.path[-1][0].filename}:{step.path[-1][1]}: {step.preview}"
        for step in steps
        if step.is_call
    ]

    def load_inputs(codegen: Any) -> None:
        for item in inputs:
            _load(codegen, item)
        codegen.append_output(create_instruction("BUILD_LIST", arg=len(inputs)))

    def load_errors(codegen: Any) -> None:
        # The plan runs before the frame's side effects, and an error must not cost those.
        if trace.output.side_effects.is_empty():
            codegen.append_output(codegen.create_load_const(None))
            return
        name = vars(codegen)[_ERRORS] = trace.output.new_var("log_errors")
        empty_list = create_instruction("BUILD_LIST", arg=0)
        codegen.extend_output([empty_list, create_dup_top(), codegen.create_store(name)])

    function = _Bytecode(lambda codegen: codegen.load_import_from(entry.__name__, "replay"))
    plan = variables.ConstantVariable.create(plan_for(steps, inputs))
    return function, [plan, _Bytecode(load_inputs), _Bytecode(load_errors)]


def _load(codegen: Any, item: Input) -> None:
    if item.variable is not None:
        codegen(item.variable)
    elif item.origin is not None:
        codegen(item.origin)
    else:
        codegen.append_output(codegen.create_load_const_unchecked(item.real))


def _refuse_readers(
    trace: Trace, steps: Sequence[Step], slots: Sequence[object], refusal: Refusal
) -> None:
    if slots:
        runs = (step for step in steps if step.must_run)
        trace.refuse([step for step in runs if upstream([step]).intersection(slots)], refusal)


def _codegen_suffix(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    result = wrapped(*args, **kwargs)
    codegen = args[2] if len(args) > 2 else kwargs["cg"]
    if name := vars(codegen).get(_ERRORS):
        codegen.add_push_null(lambda: codegen.load_import_from(entry.__name__, "raise_first"))
        codegen.append_output(codegen.create_load(name))
        codegen.extend_output([*create_call_function(1, False), create_instruction("POP_TOP")])
    return result
