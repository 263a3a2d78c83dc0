"""Hold a call under `late` to what its row says, and have it keep its time."""

from __future__ import annotations

import logging

from compile_safe_log._dynamo.tracing import detached
from compile_safe_log._dynamo.tracing.steps import Step
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan.nodes import Attribute, Call, method_call
from compile_safe_log._policy.families import DEFERRED, LOGGING
from compile_safe_log._policy.leaves import Leaf


def note_call(trace: Trace, step: Step, leaf: Leaf, is_late: bool) -> None:
    """Record whether a call may be queued, or else whether it must follow those that are."""
    family, call = leaf.family, step.value
    assert isinstance(call, Call)
    is_own = family is DEFERRED and str(leaf.function.__module__).startswith("compile_safe_log.")
    if is_own or family.trusts_overrides:
        trace.part(detached.Wishes).silent.add(step)
    elif is_late and not family.can_wait:
        detached.wish(trace, step, "a later call might not have the same effect")
    elif is_late and _has_extra(leaf):
        detached.wish(trace, step, "its adapter's `extra` may change")
    elif is_late:
        detached.wish(trace, step)
        if not family.is_logging:
            trace.part(detached.Wishes).take_host_copies.add(step)
        listed = [parameter.name for parameter in leaf.parameters]
        if family.time_keyword in listed[len(call.args) :]:
            call.kwargs = {family.time_keyword: Call(detached.of_queue("called_at")), **call.kwargs}
        if family.name == "loguru" and isinstance(method := call.function, Attribute):
            method.owner = method_call(method.owner, "patch", detached.of_queue("stamp_loguru"))


def _has_extra(leaf: Leaf) -> bool:
    """Return whether it is an adapter, unless it is accelerate's with nothing in `extra`."""
    is_adapter = isinstance(leaf.receiver, logging.LoggerAdapter)
    return is_adapter and (leaf.family is LOGGING or bool(leaf.receiver.extra))
