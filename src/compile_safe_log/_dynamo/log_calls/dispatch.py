"""Decide what a traced call or attribute read is, and hand it to the part that knows that kind."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable
from types import FunctionType

from compile_safe_log import _state
from compile_safe_log._dynamo.conditions import hidden
from compile_safe_log._dynamo.guessing import guess
from compile_safe_log._dynamo.guessing.evidence import Evidence, Scales
from compile_safe_log._dynamo.internals import names, variables
from compile_safe_log._dynamo.internals.protocols import Translator, Variable
from compile_safe_log._dynamo.internals.variables import is_a, real_value, unwrap
from compile_safe_log._dynamo.kept import attributes, containers
from compile_safe_log._dynamo.log_calls import (
    deferral,
    helpers,
    questions,
    targets,
    writers,
)
from compile_safe_log._dynamo.log_calls.choices import is_ignored
from compile_safe_log._dynamo.log_calls.targets import Target
from compile_safe_log._dynamo.messages import functions
from compile_safe_log._dynamo.tracing.call_stack import loads_method
from compile_safe_log._dynamo.tracing.speculative import (
    MethodReference,
    constant_value,
    is_host,
    is_method,
    receiver_value,
)
from compile_safe_log._dynamo.tracing.trace import Trace, site_of
from compile_safe_log._dynamo.tracing.verdicts import Verdict
from compile_safe_log._plan.nodes import UNKNOWN
from compile_safe_log._policy import leaves
from compile_safe_log._policy.bytecode import LRU_CACHE_WRAPPER
from compile_safe_log._policy.families import LOGGING

LookUp = Callable[[], Variable]


def call(
    trace: Trace,
    tx: Translator,
    function: Variable,
    args: list[Variable],
    kwargs: dict[str, Variable],
    natively: LookUp,
) -> Variable | None:
    """Return the result of a call if it is ours, else None. Raise Refusal if it would be."""
    real = real_value(function)
    if (real is getattr or real is hasattr) and len(args) > 1 and not kwargs:
        found = _read_by_name(trace, tx, real.__name__, args, natively)
        return found or (_get_once(trace, tx, function, args, natively) if args[2:] else None)
    if real is vars and args:
        writers.note_read(trace, args[0], "__dict__")

    if is_method(function) and _is_kept(trace, tx, function.receiver, function.method_name):
        owner, name = function.receiver, function.method_name
        return None if kwargs else containers.call_method(trace, tx, owner, name, args)
    target = targets.find(trace, tx, function, args, kwargs)
    if target is not None and (result := _call_target(trace, tx, target)) is not None:
        return result
    return (
        questions.bind(trace, tx, function, Target(None, args, kwargs))
        or ("branches" in _state.seams and hidden.answer(trace, tx, function))
        or functions.call(trace, tx, function, args, kwargs)
    )


def attribute(
    trace: Trace, tx: Translator, owner: Variable, name: str, natively: LookUp
) -> Variable | None:
    """Return the attribute if it is one of ours, else None."""
    owner, after = unwrap(owner), None
    writers.note_read(trace, owner, name)
    if is_host(owner) and (found := functions.read_field(trace, tx, owner, name)) is not None:
        return found

    if is_a(owner, names.SuperVariable):
        owner, after = targets.behind_super(owner, name)
        if after is None:
            return None
    elif (
        "branches" in _state.seams and (kept := attributes.read(trace, tx, owner, name)) is not None
    ):
        return kept
    receiver = receiver_value(owner)
    is_logger = isinstance(receiver, logging.Logger)
    if receiver is UNKNOWN:
        is_ours = loads_method(tx) and _is_kept(trace, tx, owner, name)
        is_ours = is_ours or functions.is_host_method(trace, tx, owner, name)
    elif is_logger or after is not None:
        member, index = targets.member_of(receiver, name, after)
        if type(member) is property and type(member.fget) is FunctionType:
            source = targets.member_source(trace, owner, name, after, index)
            source = variables.attribute_source(source, "fget")
            trace.has_logged = True
            return helpers.enter(tx, member.fget, source, Target(member.fget, [owner], {}))
        is_ours = member is not UNKNOWN and (callable(member) or inspect.ismethoddescriptor(member))
        is_ours &= not name.startswith("__")
        if not is_ours and after is None:
            return questions.read(trace, tx, owner, receiver, name)
    else:
        is_asked = leaves.is_query(inspect.getattr_static(receiver, name, None), receiver)
        is_ours = is_asked or bool(leaves.method_leaf(receiver, name))
        is_ours |= leaves.is_binder(receiver, name) or leaves.is_helper(receiver, name)
        is_ours |= _is_kept(trace, tx, owner, name)
    if not is_ours and not targets.is_cached_method(trace, owner, name):
        return None
    # Dynamo's look-up on a tensor, a string or a plain logger cannot fail, so it can come late.
    if (receiver is UNKNOWN or is_logger) and not is_host(owner) and after is None:
        return MethodReference(trace, owner, name, natively, None)
    if not guess.may_speculate(trace, tx):
        return None
    return MethodReference(trace, owner, name, natively, site_of(tx), after)


def call_wrapper(
    trace: Trace,
    tx: Translator,
    wrapper: Variable,
    args: list[Variable],
    kwargs: dict[str, Variable],
    natively: LookUp,
) -> Variable:
    """Trace a cached function that a property, a partial or `map` calls."""
    target = targets.find(trace, tx, wrapper, args, kwargs)
    if target is None or type(target.function) is not LRU_CACHE_WRAPPER:
        return natively()
    return helpers.call_cached(
        trace, tx, target, None if _seems_to_log(trace, target) else natively
    )


def _is_kept(trace: Trace, tx: Translator, owner: Variable, name: str) -> bool:
    return "branches" in _state.seams and containers.is_kept_method(trace, tx, owner, name)


def _call_target(trace: Trace, tx: Translator, target: Target) -> Variable | None:
    if target.leaf is not None:
        return deferral.trace_call(trace, tx, target, target.leaf)
    answer = questions.ask(trace, tx, target) or questions.get_logger(trace, tx, target)
    receiver = real_value(target.all_args[0]) if target.all_args else None
    if answer is not None or is_ignored(target.function, receiver):
        return answer
    if type(target.function) is LRU_CACHE_WRAPPER:
        if target.needs_tracing or _seems_to_log(trace, target):
            return helpers.call_cached(trace, tx, target)
    elif target.needs_tracing and type(target.function) is FunctionType:
        # The rest of `logging`, such as `setLevel`, takes locks and is left to PyTorch.
        is_stdlib = target.function.__globals__ is vars(logging)
        if not is_stdlib or target.function.__name__ in LOGGING.methods:
            trace.has_logged = True
            return helpers.enter(tx, target.function, target.source, target)
    return None


def _get_once(
    trace: Trace, tx: Translator, function: Variable, args: list[Variable], natively: LookUp
) -> Variable:
    """Trace `getattr` with a default so that a property, which Dynamo runs twice, logs once."""
    if trace.has_verdict(Verdict.NO_DEFAULT, tx):
        return function.call_function(tx, args[:2], {})
    count = len(trace.decisions)
    result = natively()
    if len(trace.decisions) > count and unwrap(result) is not unwrap(args[2]):
        trace.restart_with(Verdict.NO_DEFAULT, [site_of(tx)])
    return result


def _seems_to_log(trace: Trace, target: Target) -> bool:
    receiver = real_value(target.all_args[0]) if target.all_args else UNKNOWN
    is_python = type(target.function.__wrapped__) is FunctionType
    return (
        is_python and trace.part(Scales).of_callable(target.function, receiver) is Evidence.CERTAIN
    )


def _read_by_name(
    trace: Trace, tx: Translator, reader: str, args: list[Variable], natively: LookUp
) -> Variable | None:
    owner, given, *default = map(unwrap, args)
    is_loggers = receiver_value(owner) is not UNKNOWN
    name = constant_value(given) if is_loggers else variables.literal_value(given)

    if not isinstance(name, str):
        return None
    writers.note_read(trace, owner, name)
    if "branches" in _state.seams and (
        kept := attributes.read(trace, tx, owner, name, reader, *default)
    ):
        return kept

    return (
        attribute(trace, tx, owner, name, natively) if is_loggers and reader == "getattr" else None
    )
