"""Answer what compiled code asks of a logger, and find the calls that its level switches off."""

from __future__ import annotations

import inspect
import logging
from types import FunctionType
from typing import Any

from torch._dynamo import variables
from torch._dynamo.source import AttrSource
from torch._dynamo.variables.lazy import LazyVariableTracker
from torch._dynamo.variables.misc import LoggingLoggerVariable

from compile_safe_log._dynamo.capture.arguments import constant
from compile_safe_log._dynamo.log_calls.choices import mode_of
from compile_safe_log._dynamo.subgraphs import regions
from compile_safe_log._dynamo.tracing.call_stack import place_of
from compile_safe_log._dynamo.tracing.guards import guard, guard_that
from compile_safe_log._dynamo.tracing.speculative import MethodReference
from compile_safe_log._dynamo.tracing.targets import Target, receiver_value
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._dynamo.tracing.variables import (
    constant_value,
    is_a,
    named_attribute,
    real_value,
    settled,
)
from compile_safe_log._plan import nodes
from compile_safe_log._plan.nodes import UNKNOWN, Input, Step
from compile_safe_log._policy.callees import (
    LEVELS,
    QUERIES,
    Callee,
    is_logger_factory,
    logger_under,
)
from compile_safe_log._policy.modes import choose


class FetchedLogger(LoggingLoggerVariable):  # type: ignore[misc]
    """A logger that was fetched by its name, and so is the same one on every step."""

    def reconstruct(self, codegen: Any) -> None:
        codegen.append_output(codegen.create_load_const_unchecked(self.value))


def is_answerable(receiver: object, name: str) -> bool:
    is_logger = logger_under(receiver)
    return is_logger is not None and (
        name in QUERIES or (name, is_logger) == ("getChild", receiver)
    )


def read(trace: Trace, owner: Any, receiver: Any, name: str) -> Any:
    """A field of a logger, such as `level`. It is guarded only if the program goes by it."""
    if not isinstance(receiver, logging.Logger) or name.startswith("__"):
        return None
    if choose(trace.rules, "logging", (name.lower(), "logging"), receiver.name).mode == "native":
        return None
    value = inspect.getattr_static(receiver, name, UNKNOWN)
    if value is UNKNOWN or callable(value) or hasattr(type(value), "__get__"):
        return None
    source = owner.source
    if source is None:  # a fetched logger: reach it as `logging` does
        source = trace.output.root_tx.import_source("logging")
        if receiver is logging.root:
            source = AttrSource(source, "root")
        elif name == "name":
            return variables.ConstantVariable.create(value)
        else:
            return _checked_constant(trace, receiver, name, value)
    guard(trace, source, "TYPE_MATCH")
    return LazyVariableTracker.create(value, AttrSource(source, name))


def query(trace: Trace, tx: Any, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """`isEnabledFor` and the like: the answer as it is now, with a guard on it."""
    owner, name = _method(function)
    logger = receiver_value(owner) if name in QUERIES else UNKNOWN
    if logger_under(logger) is None:
        return None
    label = f"{type(logger).__name__}.{name}"
    callee = Callee(label, "logging", (name.lower(), "logging"), getattr(logger, name), logger)
    mode_of(trace, tx, Target(callee, args, kwargs, owner, name))
    values = tuple(map(constant_value, (*args, *kwargs.values())))
    if not all(isinstance(value, int) for value in values):
        return None
    values = tuple(map(int, values))
    try:
        answer = getattr(logger, name)(*values)
    except TypeError:  # the wrong arguments: eager code raises, and so will PyTorch
        return None
    trace.has_logged = True
    regions.forbid_reuse(trace)
    if trace.has_guards:
        claim = f"{name}({', '.join(map(str, values))}) == {answer}"
        guard_that(
            trace, owner.source, logger, claim, lambda it: getattr(it, name)(*values) == answer
        )
    else:
        parts = [Input(origin=owner.source, real=logger), *map(constant, (name, values, answer))]
        check = nodes.call("k.check_answer", parts, {})
        trace.steps.append(Step(check.pieces, path=place_of(tx), must_run=True))
    return variables.ConstantVariable.create(answer)


def fetch(trace: Trace, tx: Any, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """`getLogger` and `getChild`."""
    owner, name = _method(function)
    parent = receiver_value(owner) if name == "getChild" else None
    factory = real_value(function)
    if isinstance(parent, logging.Logger):
        factory = parent.getChild
    elif not is_logger_factory(factory):
        return None
    label = factory.__name__
    mode_of(trace, tx, Target(Callee(label, "logging", (label.lower(), "logging")), args, kwargs))
    names = [constant_value(argument) for argument in (*args, *kwargs.values())]
    if len(names) > 1 or not all(isinstance(name, (str, type(None))) for name in names):
        return None
    if isinstance(parent, logging.Logger):
        guard(trace, owner.source and AttrSource(owner.source, "name"), "CONSTANT_MATCH")
    else:
        function.realize()
    trace.has_logged = True
    return FetchedLogger(factory(*names))


def level_of(target: Target) -> int | None:
    """The level of a stdlib call. That of `log(level, ...)` is guarded from now on."""
    name = target.callee.names[0]
    if name != "log":
        return LEVELS.get(name)
    argument = target.args[0] if target.args else target.kwargs.get("level")
    level = UNKNOWN if argument is None else constant_value(argument)
    return int(level) if isinstance(level, int) else None


def stays_disabled(trace: Trace, target: Target) -> bool:
    """Whether the call does nothing at its logger's level. If so, that is guarded from now on."""
    callee, receiver = target.callee, target.callee.receiver
    if not trace.has_guards or callee.logger is None or not callee.is_stdlib:
        return False
    # Only the stdlib's own methods are known to do nothing when their level is off.
    methods = {callee.names[0], "log"} if receiver is not callee.logger else {callee.names[0]}
    if not all(_is_stdlib(getattr(receiver, method)) for method in methods):
        return False
    if (level := level_of(target)) is None or regions.has_collectives(trace):
        return False
    name = callee.names[0]
    function = getattr(receiver, name).__func__
    if function.__name__ != name:  # as after `log.debug = log.warning`
        return False
    # Without handlers, `logging.debug(...)` calls `basicConfig` even if it logs nothing.
    needs_handlers = target.receiver is None

    def is_disabled(logger: Any) -> bool:
        return (
            not logger.isEnabledFor(level)
            and getattr(logger, name).__func__ is function
            and (not needs_handlers or bool(logger.handlers))
        )

    if not is_disabled(receiver):
        return False
    source = None if target.receiver is None else target.receiver.source
    guard_that(trace, source, receiver, f"{name} is off at level {level}", is_disabled)
    return True


def _is_stdlib(method: object) -> bool:
    function = getattr(method, "__func__", None)
    return type(function) is FunctionType and function.__globals__ is vars(logging)


def _method(function: Any) -> tuple[Any, str]:
    if is_a(function, MethodReference):
        return settled(function.receiver), function.method_name
    return named_attribute(function)


def _checked_constant(trace: Trace, logger: logging.Logger, name: str, value: object) -> Any:
    if not trace.has_guards or not nodes.is_literal(value):
        return None
    guard_that(trace, None, logger, f"{name} == {value!r}", lambda it: getattr(it, name) == value)
    return variables.ConstantVariable.create(value)
