"""Defer or drop one call of a leaf, or refuse to."""

from __future__ import annotations

import inspect
import itertools
import logging

from compile_safe_log import _state
from compile_safe_log._dynamo.capture.arguments import Capture, Purpose, reference
from compile_safe_log._dynamo.capture.writes import Writes
from compile_safe_log._dynamo.internals import names, variables
from compile_safe_log._dynamo.internals.protocols import Translator, Variable
from compile_safe_log._dynamo.internals.translators import frames_of, handled_exception
from compile_safe_log._dynamo.internals.variables import is_a, is_tensor, real_value
from compile_safe_log._dynamo.log_calls import hazards, lateness, questions, writers
from compile_safe_log._dynamo.log_calls.choices import decision_at, mode_of, publish_refusal
from compile_safe_log._dynamo.log_calls.targets import Target
from compile_safe_log._dynamo.messages.host_values import autocast_here
from compile_safe_log._dynamo.subgraphs import backward, regions
from compile_safe_log._dynamo.tracing import call_stack
from compile_safe_log._dynamo.tracing.guards import guard, guard_not_shadowed
from compile_safe_log._dynamo.tracing.log_only import is_in_whole_helper
from compile_safe_log._dynamo.tracing.speculative import HostValue, constant_value, is_host, record
from compile_safe_log._dynamo.tracing.steps import Input, Refused, Step, refusal_in
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._dynamo.tracing.verdicts import Verdict
from compile_safe_log._plan.nodes import UNKNOWN, Attribute, Call, Literal, Node, runtime_call
from compile_safe_log._policy import bytecode, refusals, sinks
from compile_safe_log._policy.families import DEFERRED, LOGGING, WARNINGS
from compile_safe_log._policy.leaves import Leaf
from compile_safe_log._policy.modes import Choice
from compile_safe_log._policy.refusals import Refusal

WHOLE_STACK = 1000
_FRAMES_A_LIBRARY_MAY_SKIP = 3
_LEVEL_IS_OFF = Choice("defer", "its level is off, so it is left out until that changes")


class DeferredResultError(names.TorchRuntimeError):  # type: ignore[misc]
    """A subclass of this, so that Dynamo does not present it as an internal error."""


def trace_call(trace: Trace, tx: Translator, target: Target, leaf: Leaf) -> Variable:
    """Defer or drop a call, and return its result. Raise Refusal to leave it to PyTorch."""
    choice = mode_of(trace, tx, target, leaf, _level_name(trace, target, leaf))
    _guard_identity(trace, target, leaf)
    returns_none = _returns_none(leaf)
    result = None
    try:
        writers.check_arguments(target, leaf)
        if not returns_none and trace.has_verdict(Verdict.USED, tx):
            raise _result_is_used(tx, leaf, returns_none)
        if choice.mode == "drop":
            # Else a frame with no tensor work would be skipped, run eagerly, and log.
            trace.output.root_tx.inconsistent_side_effects = True
        elif (result := _defer_unless_disabled(trace, tx, target, leaf, choice.is_late)) is None:
            choice = _LEVEL_IS_OFF._replace(rule=choice.rule)
    except Refusal as refusal:
        publish_refusal(tx, leaf.label, refusal)
        if not leaf.family.is_traceable:
            raise names.Unsupported(f"{leaf.label} cannot be deferred: {refusal.why}") from None
        raise
    trace.decisions.append(decision_at(tx, leaf.label, choice))
    if result is None:
        discard(trace, target)
    if returns_none:
        return variables.constant(None)
    return result or record(trace, tx, Step(Refused(refusals.result_is_used())))


def discard(trace: Trace, target: Target) -> None:
    """Mark the tensor work for a call that is not made, so that it can be removed."""
    for item in variables.variables_in([target.args, target.kwargs]):
        if is_a(item, names.TensorVariable, names.SymNodeVariable):
            trace.spare_nodes.append(item.as_proxy().node)


def add_call(trace: Trace, tx: Translator, step: Step, depth: int) -> HostValue:
    """Put a call in the plan. It may look `depth` frames up the stack."""
    if refusal := refusal_in(step.value, *filter(None, [step.handling])):
        raise refusal
    step.is_call = step.must_run = True
    if depth > 1:
        frames = itertools.islice(frames_of(tx), depth - 1)
        if any(bytecode.suspends(frame.f_code) for frame in frames):
            raise refusals.past_generator()
        step.path = call_stack.path_of(trace, tx)
        step.outer_frames = max(0, depth - len(step.path))
    is_in_backward = regions.is_in_backward(trace, tx)
    if not is_in_backward:
        trace.part(Writes).show(trace, tx, step)
    result = record(trace, tx, step)
    if is_in_backward and not is_in_whole_helper(trace):
        backward.run_in_graph(trace, tx, step)
    return result


def exception_in_hand(capture: Capture) -> Node | None:
    """Return what `sys.exc_info()` must give during the call."""
    if "exceptions" not in _state.seams:
        if any(bytecode.has_except(frame.f_code) for frame in frames_of(capture.tx)):
            raise refusals.needs_seam("a call that may log the exception being handled")
        return None
    error = handled_exception(capture.tx)
    return None if error is None else capture(error)


def _guard_identity(trace: Trace, target: Target, leaf: Leaf) -> None:
    if target.variable is not None:
        target.variable.realize()  # for Dynamo's guard on it
    elif target.method_name and target.receiver is not None:
        has_fields = not inspect.isclass(leaf.receiver) and hasattr(leaf.receiver, "__dict__")
        if has_fields and not (leaf.family.streams or leaf.family.trusts_overrides):
            guard_not_shadowed(trace, target.receiver.source, target.method_name)
    elif target.needs_tracing:
        guard(trace, target.source, "ID_MATCH")


def _level_name(trace: Trace, target: Target, leaf: Leaf) -> str:
    """Return the level of a call such as `log(WARNING, ...)`, as rules name it."""
    has_rules = trace.rules.by_name or trace.rules.excluded
    if has_rules and leaf.family.levels and (given := target.argument("level")):
        return dict(leaf.family.levels).get(constant_value(given), "")
    if not has_rules or leaf.name not in ("log", "_log") or leaf.logger is None:
        return ""
    level = questions.level_of(target, leaf)
    return "" if level is None else str(logging.getLevelName(level)).lower()


def _returns_none(leaf: Leaf) -> bool | None:
    if leaf.family is not DEFERRED:
        code = getattr(leaf.function, "__code__", None)
        return leaf.family.returns_none or bool(code and bytecode.only_returns(code, None))
    function = bytecode.python_function(leaf.function)
    return function and bytecode.only_returns(function.__code__, None)


def _result_is_used(tx: Translator, leaf: Leaf, returns_none: bool | None) -> Exception:
    if leaf.family is not DEFERRED or returns_none is None:
        return refusals.result_is_used()
    return DeferredResultError(
        f"{tx.f_code.co_filename}:{call_stack.line_of(tx)} uses the result of "
        f"{leaf.label}(), but a function marked with compile_safe_log.deferred runs after "
        "the graph, so it has no result here. Call it as a statement, or remove the decorator."
    )


def _defer_unless_disabled(
    trace: Trace, tx: Translator, target: Target, leaf: Leaf, is_late: bool
) -> HostValue | None:
    regions.forbid_reuse(trace)
    # A call with no tensors costs next to nothing, and without a guard it never recompiles.
    items = variables.variables_in([target.args, target.kwargs])
    has_tensors = any(item.step.has_tensor if is_host(item) else is_tensor(item) for item in items)
    is_costly = has_tensors or trace.condition or is_late  # one that is not detached would wait
    if is_costly and questions.stays_disabled(trace, tx, target, leaf):
        return None
    try:
        return _defer(trace, tx, target, leaf, is_late)
    except Refusal:
        if not questions.stays_disabled(trace, tx, target, leaf):
            raise
    return None


def _defer(trace: Trace, tx: Translator, target: Target, leaf: Leaf, is_late: bool) -> HostValue:
    hazards.check_place(trace, tx)
    hazards.check_output(trace, tx, target, leaf)
    is_in_try = hazards.check_raising(trace, tx, target, leaf)
    depth = _frames_seen(target, leaf)
    # `logging` skips its own frames, which are here if it has been traced down to an override.
    # A logger that finds its caller in its own way may skip any of the frames.
    skips_any = leaf.logger is not None and sinks.has_own_sink(leaf.logger, "findCaller")
    depth += sum(skips_any or frame.f_globals is vars(logging) for frame in frames_of(tx))

    is_trusted = leaf.family is DEFERRED or leaf.family.trusts_overrides
    capture = Capture(trace, tx, Purpose.CALL, may_write=is_trusted)
    args = [*map(capture, target.args)]
    kwargs = {name: capture(item) for name, item in target.kwargs.items()}
    message = [*args, *(kwargs[n] for n in ("msg", "message") if n in kwargs)]
    handling = _handling(capture, leaf, kwargs)
    receiver = None if target.receiver is None else _receiver(capture, target.receiver, leaf)
    if target.method_name and receiver is not None:
        function: Node = Attribute(receiver, target.method_name)
    else:
        is_users = leaf.family is DEFERRED
        source = target.source if is_users else None
        function = reference(trace, leaf.function, source, is_live=is_users)
        args = args if receiver is None else [receiver, *args]
    step = Step(Call(function, args, kwargs), handling=handling, is_in_try=is_in_try)
    step.callee, step.message, step.fields = leaf.label, message, leaf.family.result_fields
    step.may_get_copies = leaf.family is not DEFERRED
    if leaf.family.trusts_overrides:  # it computes with its tensors
        step.is_inert, step.context = True, autocast_here(trace)
        reached = vars(leaf.receiver), type(leaf.receiver).update
        step.live_inputs = [*step.live_inputs, Input(real=reached, is_live=True)]
    step.is_trusted = is_trusted
    if "stack_info" in kwargs and leaf.logger is not None:
        step.context = runtime_call("eager_stack", receiver or Input(real=leaf.logger))
    lateness.note_call(trace, step, leaf, is_late)
    writers.note_call(trace, tx, step, target, leaf)
    return add_call(trace, tx, step, depth)


def _receiver(capture: Capture, receiver: Variable, leaf: Leaf) -> Node:
    """Capture a call's receiver. A library's logger reads no tensor through itself."""
    if real_value(receiver) is UNKNOWN or receiver.source is None:
        return capture(receiver)
    return reference(capture.trace, leaf.receiver, receiver.source, is_live=False)


def _handling(capture: Capture, leaf: Leaf, kwargs: dict[str, Node]) -> Node | None:
    """Return the exception that the call must see. A stdlib call is just handed it."""
    if not leaf.family.looks_at_caller or leaf.family is WARNINGS:
        return None
    wanted = kwargs.get("exc_info", Literal(leaf.name == "exception"))
    if (
        leaf.family is not LOGGING
        or leaf.logger is not leaf.receiver
        or not isinstance(wanted, Literal)
    ):
        return exception_in_hand(capture)
    if wanted.value and (error := exception_in_hand(capture)) is not None:
        kwargs["exc_info"] = error
    return None


def _frames_seen(target: Target, leaf: Leaf) -> int:
    """Return how far up the stack the call may look."""
    if not leaf.family.looks_at_caller:
        return 0
    if "stack_info" in target.kwargs or "skip_file_prefixes" in target.kwargs:
        return WHOLE_STACK
    position = {WARNINGS.name: 2, LOGGING.name: 6 if leaf.name == "_log" else None}.get(
        leaf.family.name
    )
    given = target.kwargs.get("stacklevel")
    if position is not None and len(target.args) > position:
        given = target.args[position]
    level = 1 if given is None else constant_value(given)
    if type(level) is not int:
        return WHOLE_STACK
    return level + (0 if sinks.finds_caller_as_usual(leaf) else _FRAMES_A_LIBRARY_MAY_SKIP)
