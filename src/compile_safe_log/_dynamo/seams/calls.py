"""Seam: the calls and attribute reads of traced code, where log calls are picked out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._dynamo.exc import Unsupported
from torch._dynamo.symbolic_convert import InstructionTranslatorBase

from compile_safe_log._dynamo.internals.patches import Patches
from compile_safe_log._dynamo.log_calls import deferral, questions
from compile_safe_log._dynamo.messages import host_values, late_text
from compile_safe_log._dynamo.messages.guessing import may_speculate
from compile_safe_log._dynamo.subgraphs import regions
from compile_safe_log._dynamo.tracing.call_stack import site_of
from compile_safe_log._dynamo.tracing.speculative import HostValue, MethodReference
from compile_safe_log._dynamo.tracing.targets import find_target, receiver_value
from compile_safe_log._dynamo.tracing.trace import Trace, trace_of
from compile_safe_log._dynamo.tracing.variables import constant_value, is_a, real_value, settled
from compile_safe_log._plan.nodes import UNKNOWN, Step
from compile_safe_log._policy.callees import is_binder, logger_under, method_callee
from compile_safe_log._policy.refusals import Refusal


def patch(patches: Patches) -> None:
    translator = InstructionTranslatorBase
    patches.wrap(translator, "call_function", _call_function, "self", "fn", "args", "kwargs")
    patches.wrap(translator, "_load_attr", _load_attribute, "self")


def _call_function(wrapped: Any, tx: Any, positional: Any, named: Any) -> None:
    trace = trace_of(tx)
    if trace is None or named:
        wrapped(*positional, **named)
        return
    function, args, kwargs = positional
    function, args = settled(function), list(args)
    late_text.break_if_marked(trace, tx)
    first_new_step = len(trace.steps)
    refusal = None
    try:
        result = _intercept(trace, tx, function, args, kwargs, wrapped)
    except Refusal as error:
        result, refusal = None, error
    if result is not None:
        tx.push(result)
        return

    trace.calling[tx] = function
    try:
        wrapped(function.resolve() if is_a(function, MethodReference) else function, args, kwargs)
    except Unsupported as error:
        if refusal is not None and error.args:  # what fullgraph=True shows
            note = f"compile_safe_log left this call to PyTorch: {refusal.why}. {refusal.advice}"
            error.args = (f"{error.args[0]}\n\n{note}\n", *error.args[1:])
        raise
    finally:
        trace.calling.pop(tx, None)
    late_text.watch(trace, tx, tx.stack[-1] if tx.stack else None)
    if len(trace.steps) > first_new_step:
        regions.hoist_finished(trace, tx, first_new_step)


def _intercept(
    trace: Trace, tx: Any, function: Any, args: list[Any], kwargs: dict[str, Any], call: Any
) -> Any:
    """The result of the call if it is one of ours, else None."""
    if real_value(function) is getattr and len(args) > 1:
        if receiver_value(args[0]) is UNKNOWN or not isinstance(n := constant_value(args[1]), str):
            return None
        return _attribute(trace, tx, args[0], n, lambda: call(function, args, kwargs))
    if (target := find_target(function, args, kwargs)) is not None:
        return deferral.trace_call(trace, tx, target)
    for attempt in (
        questions.query,
        questions.fetch,
        host_values.bind_logger,
        host_values.call_on_host,
    ):
        if (result := attempt(trace, tx, function, args, kwargs)) is not None:
            return result
    return None


def _load_attribute(wrapped: Any, tx: Any, positional: Any, named: Any) -> None:
    trace = trace_of(tx)
    if trace is not None and positional:
        owner = tx.stack[-1]

        def load() -> None:
            tx.push(owner)
            wrapped(*positional, **named)

        # Older releases pass the instruction.
        name = getattr(positional[0], "argval", positional[0])
        if (result := _attribute(trace, tx, owner, name, load)) is not None:
            tx.pop()
            tx.push(result)
            return
    wrapped(*positional, **named)


def _attribute(trace: Trace, tx: Any, owner: Any, name: str, load: Callable[[], None]) -> Any:
    """The attribute if it is one of ours, else None. `load` has Dynamo push its own answer."""
    owner = settled(owner)
    if is_a(owner, HostValue) and name in owner.step.fields:
        return host_values.record(trace, tx, Step([owner.step, f".{name}"]))
    receiver = receiver_value(owner)
    callee = None
    if receiver is UNKNOWN:
        if not host_values.is_host_method(trace, tx, owner, name):
            return None
    elif (callee := method_callee(receiver, name)) is None:
        if (field := questions.read(trace, owner, receiver, name)) is not None:
            return field
        if not is_binder(receiver, name) and not questions.is_answerable(receiver, name):
            return None

    def look_up() -> Any:
        load()
        return tx.pop()

    # Dynamo's look-up on a tensor, a string or a plain logger cannot fail, so it can come late.
    is_plain = receiver is UNKNOWN or logger_under(receiver) is receiver
    if is_plain and not is_a(owner, HostValue):
        return MethodReference(trace, owner, name, callee, look_up, None)
    if not may_speculate(trace, tx):
        return None
    return MethodReference(trace, owner, name, callee, look_up, site_of(tx))
