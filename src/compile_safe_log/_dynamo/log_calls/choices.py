"""Choose the mode of a traced call, guard on what chose it, and tell the observers."""

from __future__ import annotations

import contextlib
from typing import Any

import torch._dynamo

from compile_safe_log import _decisions
from compile_safe_log._dynamo.subgraphs import regions
from compile_safe_log._dynamo.tracing.call_stack import line_of
from compile_safe_log._dynamo.tracing.guards import guard, guard_that
from compile_safe_log._dynamo.tracing.targets import Target
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan.stand_ins import Scope
from compile_safe_log._policy.callees import Callee, logger_under
from compile_safe_log._policy.modes import Choice, choose, logger_rule
from compile_safe_log._policy.refusals import Refusal


def mode_of(trace: Trace, tx: Any, target: Target, *other_names: str) -> Choice:
    """Raises Refusal if the rules say native."""
    callee, rules = target.callee, trace.rules
    source = None if target.receiver is None else target.receiver.source
    guard(trace, source, "TYPE_MATCH")
    logger_name = getattr(callee.logger, "name", None)
    if rules.by_logger and logger_name is not None and source is not None:
        # One graph may serve layers whose loggers fall under different rules.
        regions.forbid_reuse(trace)
        rule = logger_rule(rules, logger_name)

        def has_same_rule(receiver: object) -> bool:
            return logger_rule(rules, getattr(logger_under(receiver), "name", "")) == rule

        guard_that(trace, source, None, f"its mode rule is logger:{rule}", has_same_rule)
    choice = choose(
        rules,
        callee.family,
        (callee.names[0], *other_names, *callee.names[1:]),
        logger_name,
        must_compile=bool(tx.one_graph or getattr(tx, "error_on_graph_break", False)),
        ignored_by_torch=_is_ignored(callee),
    )
    if choice.mode == "native":
        publish_native(tx, callee, Refusal(choice.why, choice.advice))
        raise Refusal(choice.why, choice.advice)
    return choice


def decision_at(tx: Any, callee: Callee, choice: Choice) -> _decisions.Decision:
    scope = Scope.of(tx.f_code, tx.f_globals)
    return _decisions.Decision(scope.filename, line_of(tx), scope.name, callee.label, *choice)


def publish_native(tx: Any, callee: Callee, refusal: Refusal) -> _decisions.Decision:
    decision = decision_at(tx, callee, Choice("native", refusal.why, refusal.advice))
    _decisions.publish(decision)
    return decision


def _is_ignored(callee: Callee) -> bool:
    """Whether the user, or DeepSpeed, has told PyTorch to ignore this callable."""
    config = torch._dynamo.config
    name = "ignore_logging_functions"
    ignored = getattr(config, name if hasattr(config, name) else "ignore_logger_methods", ())
    with contextlib.suppress(TypeError):  # it cannot be hashed
        return callee.function in ignored or getattr(callee.function, "__func__", 0) in ignored
    return False
