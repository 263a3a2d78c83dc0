"""Weigh the signs that the value which is being computed is for a log call."""

from __future__ import annotations

import enum
from typing import Any

from compile_safe_log._dynamo.messages.flow import Flow, Use
from compile_safe_log._dynamo.tracing.call_stack import site_of, translators
from compile_safe_log._dynamo.tracing.speculative import MethodReference
from compile_safe_log._dynamo.tracing.targets import is_log_function
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._dynamo.tracing.variables import bound_method, is_a, real_value, settled
from compile_safe_log._plan.nodes import UNKNOWN
from compile_safe_log._policy.callees import mentions_logging

# Each wrong guess traces the frame again, so guess less as they add up. Dynamo gives up at 100.
_RESTARTS_BEFORE_CAUTION = 8
_RESTARTS_BEFORE_GIVING_UP = 40


class Evidence(enum.IntEnum):
    NONE = 0
    WEAK = 1
    STRONG = 2


def may_speculate(trace: Trace, tx: Any, *, is_common: bool = False) -> bool:
    """`is_common` marks operations, such as arithmetic on sizes, that models are full of."""
    limit = _RESTARTS_BEFORE_CAUTION if is_common else _RESTARTS_BEFORE_GIVING_UP
    if trace.memory.restarts >= limit:
        return False
    return not trace.memory.denied or site_of(tx) not in trace.memory.denied


def evidence_of_logging(trace: Trace, tx: Any) -> Evidence:
    for frame in translators(tx):
        if any(map(_is_log_callable, frame.stack)):
            return Evidence.STRONG
        if (key := id(frame.f_code)) not in trace.flows:  # code that Dynamo wrote may not hash
            trace.flows[key] = frame.f_code, Flow(frame.instructions)
        uses = trace.flows[key][1].uses((frame.instruction_pointer or 0) - 1)
        if Use.OTHER in uses:
            break
        if Use.LOGGED in uses:
            return Evidence.STRONG
        if Use.PASSED in uses:
            return Evidence.STRONG if any(map(_is_helper, frame.stack)) else Evidence.WEAK
        if Use.RETURNED not in uses:
            break
    return Evidence.NONE


def _is_log_callable(variable: Any) -> bool:
    if is_a(variable, MethodReference):
        return variable.callee is not None
    return variable is not None and is_log_function(variable)


def _is_helper(variable: Any) -> bool:
    if variable is None:
        return False
    real = real_value(variable)
    return mentions_logging(bound_method(settled(variable))[0] if real is UNKNOWN else real)
