"""Seam: the calls and attribute reads of traced code, where log calls are picked out."""

from __future__ import annotations

from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.patches import Original, Patches
from compile_safe_log._dynamo.internals.protocols import Translator, Variable
from compile_safe_log._dynamo.internals.translators import count_size_constraints
from compile_safe_log._dynamo.internals.variables import named_attribute, unwrap
from compile_safe_log._dynamo.log_calls import back_off, dispatch
from compile_safe_log._dynamo.messages import late_text
from compile_safe_log._dynamo.subgraphs import regions
from compile_safe_log._dynamo.tracing import log_only
from compile_safe_log._dynamo.tracing.speculative import is_method
from compile_safe_log._dynamo.tracing.trace import trace_of
from compile_safe_log._policy.refusals import Refusal


def patch(patches: Patches) -> None:
    patches.wrap(names.CALL_FUNCTION, _call)
    patches.wrap(names.LOAD_ATTRIBUTE, _load_attribute)


def _call(
    original: Original,
    tx: Translator,
    function: Variable,
    args: list[Variable],
    kwargs: dict[str, Variable],
) -> None:
    if (trace := trace_of(tx.output)) is None:
        original()
        return
    function, args = unwrap(function), list(args)
    late_text.break_if_marked(trace, tx)
    log_only.note_operands(trace, [*args, *kwargs.values(), named_attribute(function)[0]])
    first_new_step = len(trace.steps)
    constraints = count_size_constraints(tx.output) if trace.history.failures else None

    def natively() -> Variable:
        original(function.resolve() if is_method(function) else function, args)
        return tx.pop()

    trace.calling[tx] = function
    try:
        result = dispatch.call(trace, tx, function, args, kwargs, natively)
    except Refusal as refusal:
        result, trace.refusal_behind_break = None, refusal.with_traceback(None)
    if result is None:
        original(function.resolve() if is_method(function) else function, args)
        late_text.watch(trace, tx, tx.stack[-1] if tx.stack else None)
    else:
        tx.push(result)
    if constraints is not None and count_size_constraints(tx.output) > constraints:
        back_off.note_size_guard(trace, tx)
    trace.refusal_behind_break = None
    trace.calling.pop(tx, None)
    if len(trace.steps) > first_new_step:
        regions.hoist_finished(trace, tx, first_new_step)


def _load_attribute(original: Original, tx: Translator) -> None:
    if (trace := trace_of(tx.output)) is not None:
        owner = tx.stack[-1]

        def natively() -> Variable:
            tx.push(owner)
            original()
            return tx.pop()

        (given,) = original.args
        name = (
            given if isinstance(given, str) else given.argval
        )  # older releases pass the instruction
        if (result := dispatch.attribute(trace, tx, owner, name, natively)) is not None:
            tx.stack[-1] = result
            return
    original()
