"""Defer or drop one log call, or refuse to."""

from __future__ import annotations

import logging
import re
from typing import Any

from torch._dynamo import variables
from torch._dynamo.exc import TorchRuntimeError, Unsupported

from compile_safe_log._dynamo.capture.arguments import Capture, constant
from compile_safe_log._dynamo.internals.patches import active_seams
from compile_safe_log._dynamo.log_calls import hazards, questions
from compile_safe_log._dynamo.log_calls.choices import decision_at, mode_of, publish_native
from compile_safe_log._dynamo.messages import late_text
from compile_safe_log._dynamo.messages.host_values import record
from compile_safe_log._dynamo.subgraphs import regions
from compile_safe_log._dynamo.tracing import call_stack
from compile_safe_log._dynamo.tracing.guards import guard
from compile_safe_log._dynamo.tracing.speculative import HostValue
from compile_safe_log._dynamo.tracing.targets import Target
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._dynamo.tracing.variables import is_a, is_tensor, leaves, real_value
from compile_safe_log._plan import nodes
from compile_safe_log._plan.nodes import UNKNOWN, Step, Value
from compile_safe_log._policy import refusals
from compile_safe_log._policy.modes import Choice
from compile_safe_log._policy.refusals import Refusal

_PLACEHOLDER = re.compile(r"%[-+ #0-9.]*[a-zA-Z]")
_WHOLE_STACK = 1000
_FRAMES_A_HELPER_MAY_SKIP = 3


class DeferredResultError(TorchRuntimeError):  # type: ignore[misc]
    """A subclass of this, so that Dynamo does not present it as an internal error."""


def trace_call(trace: Trace, tx: Any, target: Target) -> Any:
    """The call's result. Raises Refusal if the call is left to PyTorch."""
    callee = target.callee
    choice = mode_of(trace, tx, target, *_level_names(trace, target))
    trace.has_logged = True
    guard(trace, target.method_source, "ID_MATCH")
    if target.function is not None:
        target.function.realize()  # for Dynamo's guard on it
    result = variables.ConstantVariable.create(None)
    try:
        _check_result(trace, tx, target)
        if choice.mode == "drop":
            # Else a frame with no tensor work would be skipped, run eagerly, and log.
            trace.output.root_tx.inconsistent_side_effects = True
            _discard(trace, target)
        elif (deferred := _defer_unless_disabled(trace, tx, target)) is None:
            choice = Choice("defer", "its level is off, so it is left out until that changes")
        elif callee.family == "recorder":
            result = deferred
    except Refusal as refusal:
        native = publish_native(tx, callee, refusal)
        late_text.hand_back(trace, tx, _arguments(target), refusal, native)
        if callee.family == "recorder":  # Dynamo must not trace its clocks and files
            raise Unsupported(f"{callee.label} cannot be deferred: {refusal.why}") from None
        raise
    trace.decisions[decision_at(tx, callee, choice)] = None
    return result


def _arguments(target: Target) -> list[Any]:
    return leaves([target.args, target.kwargs])


def _level_names(trace: Trace, target: Target) -> list[str]:
    """`log(logging.WARNING, ...)` also answers to the rules for `warning`."""
    has_rules = trace.rules.by_name or trace.rules.excluded
    if not has_rules or target.callee.names[0] != "log" or target.callee.logger is None:
        return []
    level = questions.level_of(target)
    return [] if level is None else [str(logging.getLevelName(level)).lower()]


def _check_result(trace: Trace, tx: Any, target: Target) -> None:
    callee = target.callee
    if callee.family == "recorder":  # its result may go to other deferred calls
        if call_stack.site_of(tx) in trace.memory.denied:
            raise refusals.result_is_used()
        return
    if call_stack.discards_result(tx):
        return
    if callee.family != "deferred":
        if not callee.returns_none:
            raise refusals.result_is_used()
        return
    # Passing None on is no use of it, and PyTorch tests a hook's result only to ignore None.
    is_hook = str(tx.f_globals.get("__name__")).startswith("torch.")
    if not (callee.returns_none and (is_hook or call_stack.next_opname(tx) == "RETURN_VALUE")):
        raise DeferredResultError(
            f"{tx.f_code.co_filename}:{call_stack.line_of(tx)} uses the result of "
            f"{callee.label}(), but a function marked with compile_safe_log.deferred runs after "
            "the graph, so it has no result here. Call it as a statement, or remove the decorator."
        )


def _discard(trace: Trace, target: Target) -> None:
    for leaf in _arguments(target):
        if is_a(leaf, variables.TensorVariable, variables.SymNodeVariable):
            trace.spare_nodes.append(leaf.proxy.node)


def _defer_unless_disabled(trace: Trace, tx: Any, target: Target) -> HostValue | None:
    regions.forbid_reuse(trace)
    # A call with no tensors costs next to nothing, and without a guard it never recompiles.
    has_tensors = any(map(_holds_tensor, _arguments(target)))
    if not (has_tensors and questions.stays_disabled(trace, target)):
        try:
            return _defer(trace, tx, target)
        except Refusal:
            if not questions.stays_disabled(trace, target):
                raise
    _discard(trace, target)
    return None


def _holds_tensor(variable: Any) -> bool:
    if is_a(variable, HostValue):
        slots = nodes.upstream([variable.step])
        return any(is_tensor(getattr(slot, "variable", None)) for slot in slots)
    return is_tensor(variable)


def _defer(trace: Trace, tx: Any, target: Target) -> HostValue:
    callee = target.callee
    hazards.check(trace, tx, target)
    is_in_try = hazards.check_raising(trace, tx, target)
    capture = Capture(trace, tx)
    args = [*map(capture, target.args)]
    kwargs = {name: capture(item) for name, item in target.kwargs.items()}
    handling = _handled_exception(capture, target, kwargs)
    prefix = [capture(target.receiver)] if target.passes_receiver else []
    value = nodes.call(_function(capture, target), [*prefix, *args], kwargs)
    for part in (value, handling):
        if part is not None and part.refusal is not None:
            raise part.refusal

    step = Step(value.pieces, is_call=True, must_run=True, handling=handling, is_in_try=is_in_try)
    step.preview = f"{callee.label}: {_preview(args, kwargs)}"
    if callee.label == "recorder.record":
        step.fields = "id", "reset_epoch"
    if "stack_info" in kwargs and callee.logger is not None:
        receiver = target.receiver
        logger = constant(callee.logger) if receiver is None else capture(receiver)
        step.context = nodes.call("k.eager_stack", [logger], {})
    # `logging` skips its own frames, which are here if Dynamo has entered a refused adapter.
    own_frames = sum(frame.f_globals is vars(logging) for frame in call_stack.translators(tx))
    if (depth := _frames_seen(target) + own_frames) > 1:
        step.path = call_stack.path_of(trace, tx)
        step.outer_frames = max(0, depth - len(step.path))
    result = record(trace, tx, step)
    if regions.is_in_backward(trace, tx):
        from compile_safe_log._dynamo.seams import backward

        trace.steps.pop()
        backward.run_in_graph(trace, tx, step)
    return result


def _function(capture: Capture, target: Target) -> Value:
    callee = target.callee
    if callee.is_builtin:
        return Value(["k.builtins.print" if callee.family == "print" else "k.warnings.warn"])
    # The logger's filters and the function's globals are read too, though they are not passed.
    for part in (getattr(callee.function, "__func__", callee.function), callee.logger):
        if refusal := capture.by_reference(part, None).refusal:
            raise refusal
    if target.method_name:
        return nodes.attribute(capture(target.receiver), target.method_name)
    source = target.method_source or getattr(target.function, "source", None)
    return capture.by_reference(callee.function, source)


def _handled_exception(capture: Capture, target: Target, kwargs: dict[str, Value]) -> Value | None:
    """What `sys.exc_info()` must give during the call. A stdlib call is just handed it."""
    callee = target.callee
    # Older releases keep a stack for each frame.
    stacks = (frame.exn_vt_stack for frame in call_stack.translators(capture.tx))
    stack = next((stack for stack in stacks if len(stack)), None)
    if stack is None or callee.family in ("print", "warnings", "tqdm", "recorder"):
        return None
    wanted = kwargs.get("exc_info", nodes.literal(callee.names[0] == "exception")).literal
    is_plain = callee.is_stdlib and callee.logger is callee.receiver
    if is_plain and wanted is not UNKNOWN and not wanted:
        return None
    if "exceptions" not in active_seams:
        raise refusals.needs_seam("a call that logs the exception being handled")
    error = capture(stack[-1])
    if is_plain and wanted is not UNKNOWN:
        kwargs["exc_info"] = error
        return None
    return error


def _frames_seen(target: Target) -> int:
    """How far up the stack the call may look."""
    callee, kwargs = target.callee, target.kwargs
    if callee.family in ("print", "tqdm", "recorder"):
        return 0
    if "stack_info" in kwargs or "skip_file_prefixes" in kwargs:
        return _WHOLE_STACK
    given = kwargs.get("stacklevel")
    if callee.is_builtin and len(target.args) > 2:
        given = target.args[2]
    level = 1 if given is None else real_value(given)
    if given is not None and (type(level) is not int or given.source is not None):
        return _WHOLE_STACK
    is_direct = callee.is_builtin or (callee.is_stdlib and _finds_caller_as_usual(callee.logger))
    is_direct &= callee.names[0] != "_log"  # on Python 3.10 it takes its caller for `Logger.info`
    return int(level) + (0 if is_direct else _FRAMES_A_HELPER_MAY_SKIP)


def _finds_caller_as_usual(logger: logging.Logger | None) -> bool:
    methods = (getattr(logger, name, None) for name in ("_log", "findCaller"))
    return all(getattr(method, "__module__", None) == "logging" for method in methods)


def _preview(args: list[Value], kwargs: dict[str, Value]) -> str:
    """The message, as far as it is known without running the graph."""
    values = [*args, *(value for name, value in kwargs.items() if name in ("msg", "message"))]
    for index, value in enumerate(values):
        rest = values[index + 1 :]
        if rest and len(specs := _PLACEHOLDER.findall(value.preview)) == len(rest):
            texts = iter([_fill(spec, item) for spec, item in zip(specs, rest, strict=True)])
            return _PLACEHOLDER.sub(lambda _: next(texts), value.preview)  # noqa: B023
    return " ".join(value.preview for value in values)


def _fill(spec: str, value: Value) -> str:
    try:
        return value.preview if value.literal is UNKNOWN else spec % (value.literal,)
    except (TypeError, ValueError):
        return value.preview
