"""Answer what compiled code asks of a logger, and find the calls that its level switches off."""

from __future__ import annotations

import logging
from typing import Any

from compile_safe_log._dynamo.capture.arguments import Capture, Purpose, constant, reference
from compile_safe_log._dynamo.guessing import guess
from compile_safe_log._dynamo.guessing.evidence import Evidence
from compile_safe_log._dynamo.internals import names, variables
from compile_safe_log._dynamo.internals.protocols import Codegen, Translator, Variable
from compile_safe_log._dynamo.internals.variables import attribute_source
from compile_safe_log._dynamo.log_calls.choices import mode_of
from compile_safe_log._dynamo.log_calls.targets import Target, member_of
from compile_safe_log._dynamo.subgraphs import regions
from compile_safe_log._dynamo.tracing import detached
from compile_safe_log._dynamo.tracing.guards import guard, guard_that
from compile_safe_log._dynamo.tracing.log_only import is_in_whole_helper
from compile_safe_log._dynamo.tracing.speculative import (
    HostValue,
    constant_value,
    is_method,
    receiver_value,
    record,
)
from compile_safe_log._dynamo.tracing.steps import Input, Step
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan import nodes
from compile_safe_log._plan.nodes import UNKNOWN, Call
from compile_safe_log._policy import leaves, sinks
from compile_safe_log._policy.families import LEVELS, LOGGING
from compile_safe_log._policy.leaves import Leaf
from compile_safe_log._policy.modes import IGNORED_BY_TORCH, choose

_STANDARD_FIELDS = frozenset(vars(logging.Logger("fields")))


class FetchedLogger(names.LoggingLoggerVariable):  # type: ignore[misc]
    """A logger that was fetched by its name, and so is the same one on every step."""

    def reconstruct(self, codegen: Codegen) -> None:
        codegen.append_output(codegen.create_load_const_unchecked(self.value))


def read(
    trace: Trace, tx: Translator, owner: Variable, logger: logging.Logger, name: str
) -> Variable | None:
    """Return a logger's field, such as `level`. It is guarded only if the program uses it."""
    if choose(trace.rules, LOGGING, (name.lower(), "logging"), logger.name).mode == "native":
        return None
    value, _ = member_of(logger, name, None)
    if value is UNKNOWN or name.startswith("__") or hasattr(type(value), "__get__"):
        return None
    if name not in _STANDARD_FIELDS and sinks.has_own_sink(logger):
        return None  # a call that is still to come may change it
    source = owner.source
    if source is None:  # a fetched logger: reach it as `logging` does
        if logger is not logging.root:
            return _checked_constant(trace, logger, name, value)
        source = attribute_source(trace.output.root_tx.import_source("logging"), "root")
    guard(trace, source, "TYPE_MATCH")
    return variables.variable_for(tx, value, attribute_source(source, name))


def ask(trace: Trace, tx: Translator, target: Target) -> Variable | None:
    """Return the present answer of `isEnabledFor` or the like, and guard on it."""
    function, owner = target.function, target.receiver
    logger = UNKNOWN if owner is None else receiver_value(owner)
    if owner is None or not leaves.is_query(function, logger):
        return None
    name = function.__name__
    if name == "getChild":
        guard(trace, attribute_source(owner.source, "name"), "CONSTANT_MATCH")
        return _fetch(trace, tx, target, logger.getChild)
    is_librarys = leaves.is_logging_module(str(tx.f_globals.get("__name__")))
    if (
        not is_librarys
        and mode_of(trace, tx, target, Leaf(LOGGING, name, function, logger)) is IGNORED_BY_TORCH
    ):
        return variables.constant(None)  # as from PyTorch: DeepSpeed skips its `if` this way
    values = tuple(map(constant_value, (*target.args, *target.kwargs.values())))
    if not all(isinstance(value, int) for value in values):
        return None
    values = tuple(map(int, values))
    try:
        answer = function(logger, *values)
    except TypeError:  # the wrong arguments: eager code raises, and so will PyTorch
        return None
    regions.forbid_reuse(trace)
    whole = reference(trace, logger, owner.source, is_live=False)
    if trace.has_guards and not regions.is_in_backward(trace, tx):
        claim = f"{name}({', '.join(map(str, values))}) == {answer}"
        guard_that(trace, owner.source, logger, claim, lambda it: function(it, *values) == answer)
    elif guess.for_value(trace, tx) > Evidence.NONE and guess.may_speculate(trace, tx):
        # With no guard to notice a change, the plan asks on every step, if only logging goes by it.
        step = Step(Call(Input(real=function), [whole, *map(constant, values)]), example=answer)
        step.is_inert = True
        return record(trace, tx, step)
    else:
        check = nodes.runtime_call("check_answer", whole, *map(constant, (name, values, answer)))
        record(trace, tx, Step(check, must_run=trace.region is None))
    return variables.constant(answer)


def get_logger(trace: Trace, tx: Translator, target: Target) -> Variable | None:
    """Return the result of `getLogger`, or of its like in another library."""
    family = leaves.factory_family(target.function)
    if family is None or target.variable is None:
        return None
    target.variable.realize()
    if family is LOGGING:
        return _fetch(trace, tx, target, target.function)
    return _another_logger(trace, tx, target.variable, target, target.function())


def bind(trace: Trace, tx: Translator, method: Variable, target: Target) -> HostValue | None:
    """Put off `logger.bind(...)` or the like, which gives another logger."""
    if is_method(method) and leaves.is_binder(
        logger := receiver_value(method.receiver), method.method_name
    ):
        bound = _another_logger(trace, tx, method, target, logger)
        if bound is not None and not (family := leaves.family_of(logger) or LOGGING).is_logging:
            # A writer's `labels` makes its series, even if nothing is then written to it.
            leaf = Leaf(family, method.method_name, receiver=logger)
            choice = mode_of(trace, tx, Target(None, [], {}, method.receiver), leaf)
            bound.step.must_run = choice.mode == "defer" and bound.step.refusal is None
            if choice.is_late and family.can_wait:
                detached.wish(trace, bound.step)
        return bound
    return None


def level_of(target: Target, leaf: Leaf) -> int | None:
    """Return the level of a stdlib call. That of `log(level, ...)` is guarded from now on."""
    if leaf.name not in ("log", "_log"):
        return LEVELS.get(leaf.name)
    argument = target.args[0] if target.args else target.kwargs.get("level")
    level = UNKNOWN if argument is None else constant_value(argument)
    return int(level) if isinstance(level, int) else None


def stays_disabled(trace: Trace, tx: Translator, target: Target, leaf: Leaf) -> bool:
    """Return whether the logger's level switches the call off. If so, guard on that."""
    is_plain = leaf.family is LOGGING or (leaf.family.logger and leaf.name in LEVELS)
    if not trace.has_guards or not is_plain or leaf.name == "_log":
        return False
    # A cache must be filled whatever the level, and a backward runs long after the guard.
    if is_in_whole_helper(trace) or regions.is_in_backward(trace, tx):
        return False
    if (level := level_of(target, leaf)) is None or regions.has_collectives(trace):
        return False
    # Without handlers, `logging.debug(...)` calls `basicConfig` even if it logs nothing.
    needs_handlers = target.receiver is None

    def is_disabled(logger: Any) -> bool:
        return not logger.isEnabledFor(level) and (
            not needs_handlers or bool(logging.root.handlers)
        )

    if not is_disabled(leaf.receiver):
        return False
    source = None if target.receiver is None else target.receiver.source
    guard_that(trace, source, leaf.receiver, f"{leaf.name} is off at level {level}", is_disabled)
    return True


def _fetch(trace: Trace, tx: Translator, target: Target, factory: Any) -> Variable | None:
    mode_of(trace, tx, target, Leaf(LOGGING, factory.__name__, target.function))
    given = [constant_value(argument) for argument in (*target.args, *target.kwargs.values())]
    if len(given) > 1 or not all(isinstance(name, (str, type(None))) for name in given):
        return None
    return FetchedLogger(factory(*given))


def _another_logger(
    trace: Trace, tx: Translator, function: Variable, target: Target, example: object
) -> HostValue | None:
    if not guess.may_speculate(trace, tx):
        return None
    capture = Capture(trace, tx, Purpose.CALL)
    step = Step(capture.call(capture(function), target.args, target.kwargs), example=example)
    return record(trace, tx, step)


def _checked_constant(
    trace: Trace, logger: logging.Logger, name: str, value: object
) -> Variable | None:
    if name != "name" and (not trace.has_guards or not nodes.is_literal(value)):
        return None
    if name != "name":
        guard_that(
            trace, None, logger, f"{name} == {value!r}", lambda it: getattr(it, name) == value
        )
    return variables.constant(value)
