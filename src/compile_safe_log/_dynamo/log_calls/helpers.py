"""Trace a helper down to its leaves where Dynamo would not, and defer a cached one whole."""

from __future__ import annotations

import logging
from collections.abc import Callable
from types import FunctionType

import torch

from compile_safe_log import _state
from compile_safe_log._dynamo.capture.arguments import Capture, Purpose, reference
from compile_safe_log._dynamo.internals import names, variables
from compile_safe_log._dynamo.internals.protocols import Source, Translator, Variable
from compile_safe_log._dynamo.log_calls import deferral, hazards
from compile_safe_log._dynamo.log_calls.choices import decision_at, publish_refusal
from compile_safe_log._dynamo.log_calls.targets import Target
from compile_safe_log._dynamo.tracing import detached
from compile_safe_log._dynamo.tracing.call_stack import may_catch, path_of
from compile_safe_log._dynamo.tracing.log_only import proving
from compile_safe_log._dynamo.tracing.speculative import is_host, receiver_value
from compile_safe_log._dynamo.tracing.steps import Step, inputs_of
from compile_safe_log._dynamo.tracing.trace import Trace, site_of
from compile_safe_log._dynamo.tracing.verdicts import Verdict
from compile_safe_log._plan.nodes import UNKNOWN
from compile_safe_log._policy import refusals
from compile_safe_log._policy.modes import Choice
from compile_safe_log._policy.refusals import Refusal


def enter(tx: Translator, function: FunctionType, source: Source, target: Target) -> Variable:
    """Trace a function with the target's arguments."""
    if target.called_as:  # should it break the graph, Dynamo compiles it again with no caller
        code = function.__code__
        _state.helper_names[code.co_filename, code.co_firstlineno] = target.called_as.lower()
    if function.__globals__ is vars(logging):  # which older releases would not enter
        variable: Variable = names.UserFunctionVariable(function, source=source)
    else:
        variable = variables.variable_for(tx, function, source).realize()
    return variable.call_function(tx, target.all_args, target.kwargs)


def call_cached(
    trace: Trace, tx: Translator, target: Target, trace_body: Callable[[], Variable] | None = None
) -> Variable:
    """Trace through a cache as Dynamo does, and defer the whole call if it logs."""
    first_step, first_decision, site = len(trace.steps), len(trace.decisions), site_of(tx)
    with proving(trace, tx, is_conditional=False, handed=[target.all_args, target.kwargs]) as proof:
        if trace_body is None:
            source = variables.attribute_source(target.source, "__wrapped__")
            result = enter(tx, target.function.__wrapped__, source, target)
        else:
            result = trace_body()
    inside = trace.steps[first_step:]
    if not proof.outcomes and not inside:
        return result
    if not proof.outcomes:
        trace.deny(inside)
    calls = [step for step in inside if step.is_call]
    for step in inside:
        step.must_run = False
    trace.spare_nodes += proof.nodes
    rule = next((item.rule for item in trace.decisions[first_decision:] if item.rule), "")
    del trace.decisions[first_decision:]
    label = _label(target)
    try:
        if obstacle := proof.obstacle() or ("" if _is_none(result) else "returns a value"):
            raise refusals.inside_cache(obstacle)
        if "defer" in proof.outcomes:
            _defer_whole(trace, tx, target, label, inside, calls)
        else:
            deferral.discard(trace, target)
    except Refusal as refusal:
        trace.restart_with(Verdict.NATIVE, [site], publish_refusal(tx, label, refusal))
    choice = Choice("defer" if "defer" in proof.outcomes else "drop", rule=rule)
    trace.decisions.append(decision_at(tx, label, choice))
    return variables.constant(None)


def _defer_whole(
    trace: Trace, tx: Translator, target: Target, label: str, inside: list[Step], calls: list[Step]
) -> None:
    hazards.check_place(trace, tx)
    given = variables.variables_in([target.all_args, target.kwargs])
    if any(map(_may_be_tensor, given)):
        raise refusals.inside_cache("is given a tensor, of which a copy would be another key")
    handed = {*inputs_of([s for s in trace.steps[: -len(inside) or None] if s.has_tensor])}
    if any(item.has_tensor and item not in handed for item in inputs_of(inside)):
        raise refusals.inside_cache("reads a tensor")
    capture = Capture(trace, tx, Purpose.CALL)
    function = reference(trace, target.function, target.source, is_live=False)
    call = capture.call(function, target.all_args, target.kwargs)
    step = Step(call, handling=deferral.exception_in_hand(capture), is_in_try=may_catch(tx))
    step.callee, step.message = label, call.args[target.receiver is not None :]
    # Its trace has shown all that it reads.
    step.live_inputs = [item for inner in inside for item in inner.live_inputs]
    step.may_get_copies = False
    if calls and trace.part(detached.Wishes).late.issuperset(calls):
        is_stateful = any(inner.is_stateful for inner in inside)
        detached.wish(trace, step, "it reads state that may change" * is_stateful)
    here = len(path_of(trace, tx))
    depths = [here + call.outer_frames for call in calls if len(call.path) > 1]
    deferral.add_call(trace, tx, step, max(depths, default=1))


def _label(target: Target) -> str:
    receiver = (
        receiver_value(target.all_args[0]) if target.all_args and target.called_as else UNKNOWN
    )
    name = target.called_as or target.function.__name__
    return name if receiver is UNKNOWN else f"{type(receiver).__name__}.{name}"


def _is_none(result: Variable) -> bool:
    return variables.literal_value(result) is None


def _may_be_tensor(variable: Variable) -> bool:
    if is_host(variable):
        example = variable.step.example
        return variable.step.has_tensor and (
            example is UNKNOWN or isinstance(example, torch.Tensor)
        )
    return variables.is_tensor(variable)
