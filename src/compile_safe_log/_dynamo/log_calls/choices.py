"""Choose the mode of a traced call, guard on what chose it, and tell the observers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from compile_safe_log import _decisions, _state
from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.protocols import Translator
from compile_safe_log._dynamo.internals.translators import forbids_breaks, frames_of, parent_of
from compile_safe_log._dynamo.internals.variables import unwrap
from compile_safe_log._dynamo.log_calls import back_off
from compile_safe_log._dynamo.log_calls.targets import Target
from compile_safe_log._dynamo.subgraphs import regions
from compile_safe_log._dynamo.tracing.call_stack import line_of, may_catch_op_error
from compile_safe_log._dynamo.tracing.guards import guard, guard_that
from compile_safe_log._dynamo.tracing.log_only import open_proofs
from compile_safe_log._dynamo.tracing.speculative import is_method, receiver_value
from compile_safe_log._dynamo.tracing.trace import Trace, site_of
from compile_safe_log._plan.nodes import UNKNOWN
from compile_safe_log._plan.stand_ins import original_name
from compile_safe_log._policy.families import SYNONYMS
from compile_safe_log._policy.leaves import Leaf, family_of, is_logging_module, logger_under
from compile_safe_log._policy.modes import Choice, choose, logger_rule
from compile_safe_log._policy.refusals import Refusal
from compile_safe_log._settings.mode_rules import known_names


def mode_of(trace: Trace, tx: Translator, target: Target, leaf: Leaf, level: str = "") -> Choice:
    """Return the mode of a call. Raise Refusal if it is left to PyTorch."""
    rules = trace.rules
    source = None if target.receiver is None else target.receiver.source
    guard(trace, source, "TYPE_MATCH")
    logger_name = getattr(leaf.logger, "name", None)
    if rules.by_logger and logger_name is not None and source is not None:
        # One graph may serve layers whose loggers fall under different rules.
        regions.forbid_reuse(trace)
        rule = logger_rule(rules, logger_name)

        def has_same_rule(receiver: object) -> bool:
            name = getattr(logger_under(receiver), "name", "")
            return name == logger_name or logger_rule(rules, name) == rule

        guard_that(trace, source, None, f"its mode rule is logger:{rule}", has_same_rule)
    choice = choose(
        rules,
        leaf.family,
        _rule_names(trace, tx, target, leaf, level),
        logger_name,
        must_compile=trace.is_one_graph or forbids_breaks(tx),
        ignored_by_torch=is_ignored(leaf.function, leaf.receiver),
    )
    trace.has_logged = True
    trace.must_compile |= forbids_breaks(tx)
    for proof in open_proofs(trace):
        proof.outcomes.add(choice.mode)
    if choice.mode == "native":
        _decisions.publish(decision_at(tx, leaf.label, choice))
        raise Refusal(choice.why, choice.advice)
    site = site_of(tx)
    if refusal := trace.why_native(site) or back_off.earlier_refusal(trace, tx):
        raise publish_refusal(tx, leaf.label, refusal)
    trace.call_sites.append(site)
    trace.sites_in_try += [site] * may_catch_op_error(tx)
    return choice


def decision_at(tx: Translator, label: str, choice: Choice) -> _decisions.Decision:
    """Return the decision on a call, placed at the program's own line."""
    frame = next((f for f in frames_of(tx) if not _is_in_library(f)), tx)
    code = frame.f_code
    return _decisions.Decision(
        code.co_filename, line_of(frame), original_name(code.co_name), label, *choice[:4]
    )


def publish_refusal(tx: Translator, label: str, refusal: Refusal) -> Refusal:
    """Tell the observers why a call is left to PyTorch, and return the refusal."""
    _decisions.publish(decision_at(tx, label, Choice("native", refusal.why, refusal.advice)))
    return refusal


def is_ignored(function: object, receiver: object) -> bool:
    """Return whether the user, or DeepSpeed, has told PyTorch to ignore this callable."""
    ignored = getattr(names.config, names.IGNORED_FUNCTIONS)
    with contextlib.suppress(TypeError):  # it cannot be hashed
        return (bool(ignored) and function in ignored) or any(
            getattr(item, "__func__", UNKNOWN) is function and item.__self__ is receiver
            for item in ignored
        )
    return False


def _rule_names(
    trace: Trace, tx: Translator, target: Target, leaf: Leaf, level: str
) -> Sequence[str]:
    """Return the helpers above a call, the outermost first, then the leaf's own names."""
    own = list(leaf.rule_names)
    if not (trace.rules.by_name or trace.rules.excluded):
        return own
    if _is_in_library(tx):  # the program called `info`, and knows nothing of the `log` under it
        own = own[len(own) - 1 - len(leaf.family.other_names) :]
    helpers = [*reversed(list(_helper_names(trace, tx))), target.called_as.lower()]
    if leaf.family.has_own_rules:
        helpers = [name for name in helpers if name not in known_names()]
    levels = [SYNONYMS[name] for name in helpers if name in SYNONYMS]
    return [name for name in (*helpers, *own[:1], *levels, level, *own[1:]) if name]


def _helper_names(trace: Trace, tx: Translator) -> Iterator[str]:
    for frame in frames_of(tx):
        code, caller = frame.f_code, parent_of(frame)
        if caller is not None and _is_in_library(frame) and _is_in_library(caller):
            continue
        called = trace.calling.get(caller) if caller is not None else None
        first = frame.symbolic_locals.get(code.co_varnames[0]) if code.co_argcount else None
        family = None if first is None else family_of(receiver_value(unwrap(first)))
        is_loggers = family is not None and not family.has_own_rules
        name = original_name(code.co_name).lower()
        # A function of the user's that is called `log` or `print` is not what those rules mean.
        if is_loggers or name not in known_names():
            yield name
        if is_method(called):
            yield called.method_name.lower()
        elif caller is None:
            yield _state.helper_names.get((code.co_filename, code.co_firstlineno), "")


def _is_in_library(tx: Translator) -> bool:
    return is_logging_module(str(tx.f_globals.get("__name__")))
