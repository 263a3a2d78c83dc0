"""Reads of the program's state for a message, which Dynamo would guard on or could not trace."""

from __future__ import annotations

from collections.abc import Sequence

from compile_safe_log._dynamo.capture.arguments import (
    Capture,
    Examples,
    Purpose,
    is_plain_data,
    reference,
)
from compile_safe_log._dynamo.capture.writes import Writes
from compile_safe_log._dynamo.guessing import guess
from compile_safe_log._dynamo.guessing.evidence import Evidence
from compile_safe_log._dynamo.internals.protocols import Translator, Variable
from compile_safe_log._dynamo.internals.variables import real_value
from compile_safe_log._dynamo.tracing.call_stack import may_catch
from compile_safe_log._dynamo.tracing.speculative import HostValue, record
from compile_safe_log._dynamo.tracing.steps import Step
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._dynamo.tracing.verdicts import Verdict
from compile_safe_log._plan import text
from compile_safe_log._plan.nodes import UNKNOWN, method_call


def read(
    trace: Trace, tx: Translator, owner: Variable, method: str, args: Sequence[Variable] = ()
) -> HostValue | None:
    """Put off a call of a method that is known only to read, if its result is only logged."""
    is_common = method.startswith("__")  # models are full of these, which Dynamo can trace
    evidence = guess.for_value(trace, tx, is_common=is_common)
    if evidence < (Evidence.CERTAIN if is_common else Evidence.WEAK) or owner.source is None:
        return None
    if trace.has_verdict(Verdict.COPY, tx) or not guess.may_speculate(trace, tx, evidence):
        return None
    # An item may be a tensor on a later step.
    whole = reference(trace, real_value(owner), owner.source, is_live=method == "__getitem__")
    step = Step(method_call(whole, method, *map(Capture(trace, tx, Purpose.VALUE), args)))
    examples = {slot: slot.example for slot in step.operands()} | {
        whole: trace.part(Examples).get(id(whole.real), whole.real)
    }
    if step.refusal or any(example is UNKNOWN for example in examples.values()):
        return None
    try:
        step.example = text.evaluate(step.value, examples)  # type: ignore[arg-type]
    except LookupError:  # it may be there by the time that the line is reached
        step.example = UNKNOWN
    step.is_inert = step.example is UNKNOWN or is_plain_data(step.example)
    if (is_common and not step.is_inert) or (method != "__len__" and may_catch(tx)):
        return None
    if not step.is_inert:
        step.live_inputs = [reference(trace, step.example, None)]
    step.is_stateful = True
    trace.part(Writes).show(trace, tx, step)
    return record(trace, tx, step)
