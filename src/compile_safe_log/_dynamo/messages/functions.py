"""The calls and attribute reads that give a value for a message, and can be put off."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from compile_safe_log._dynamo.guessing import guess
from compile_safe_log._dynamo.guessing.evidence import Evidence
from compile_safe_log._dynamo.internals import names, variables
from compile_safe_log._dynamo.internals.protocols import Translator, Variable
from compile_safe_log._dynamo.internals.variables import (
    fake_of,
    is_a,
    is_tensor,
    real_value,
    unwrap,
)
from compile_safe_log._dynamo.messages import readers
from compile_safe_log._dynamo.messages.host_values import (
    Builder,
    is_opaque,
    is_table,
    put_off,
    unpacked,
)
from compile_safe_log._dynamo.tracing import purity
from compile_safe_log._dynamo.tracing.call_stack import next_opname
from compile_safe_log._dynamo.tracing.log_only import proving
from compile_safe_log._dynamo.tracing.purity import Effect
from compile_safe_log._dynamo.tracing.speculative import HostValue, is_host, is_method, record
from compile_safe_log._dynamo.tracing.steps import Input, Refused, Step
from compile_safe_log._dynamo.tracing.trace import Trace, site_of
from compile_safe_log._dynamo.tracing.verdicts import Verdict
from compile_safe_log._plan.nodes import UNKNOWN, Attribute, Call, Node, RuntimeName, method_call
from compile_safe_log._policy import operations, refusals
from compile_safe_log._policy.operations import PURE_METHODS, TEXT_METHODS, Kind

_KEEP_LENGTH = (list, tuple, sorted, reversed, enumerate, zip)
_NEVER_RAISE = (str, repr, ascii, format, bool, type, isinstance)
_Arguments = Mapping[str, Variable]


def is_host_method(trace: Trace, tx: Translator, receiver: Variable, name: str) -> bool:
    """Return whether a call to this method may turn out to give a host value."""
    if is_host(receiver):
        return _is_pure_method(receiver, name)
    if is_tensor(receiver):
        if name == "cpu" and trace.condition is None:
            return fake_of(receiver.realize()).device.type != "cpu" and _is_for_logging(trace, tx)
        is_candidate = _needs_host(trace, name, name)
    else:
        kinds = (str, dict, list) if variables.is_unrealized(receiver) else (str,)
        is_candidate = name in PURE_METHODS and type(real_value(receiver)) in kinds
        is_candidate = is_candidate or operations.is_reader(real_value(receiver), name)
    return is_candidate and _is_for_logging(trace, tx)


def read_field(trace: Trace, tx: Translator, owner: HostValue, name: str) -> HostValue | None:
    """Put off the read of an attribute of a value that is put off already."""
    if name in owner.step.fields:
        return record(trace, tx, Step(Attribute(owner.step, name)))
    example = owner.step.example
    is_field = name in operations.PURE_FIELDS and not callable(getattr(example, name, None))
    if not is_field or (example is UNKNOWN and name == "values"):
        return None
    return put_off(
        trace, tx, Kind.DERIVED, lambda v, _: Attribute(v[0], name), [owner], is_safe=True
    )


def call(
    trace: Trace, tx: Translator, function: Variable, args: list[Variable], kwargs: _Arguments
) -> Variable | None:
    """Return a call's result if it can be put off. An iterator in `args` may become a list."""
    if is_method(function):
        return _method(trace, tx, unwrap(function.receiver), function.method_name, args, kwargs)
    if len(args) in (1, 2) and not kwargs and (item := _got(function, args[0])) is not None:
        return item
    if (real := real_value(function)) is UNKNOWN:
        return _to_cpu(trace, tx, function, args, kwargs)
    if real is dict and not args and _are_for_logging(trace, tx, variables.variables_in([kwargs])):
        result: Variable | None = _dictionary(tx, kwargs)
    elif operations.only_stores_arguments(real) and any(map(is_host, (*args, *kwargs.values()))):
        result = put_off(trace, tx, Kind.DERIVED, _calling(real), args, kwargs, is_safe=True)
    elif operations.is_plain_dataclass(real) and any(map(is_host, (*args, *kwargs.values()))):
        # With no example, since that would run the user's methods while compiling.
        made = put_off(
            trace, tx, Kind.DERIVED, lambda v, k: Call(Input(real=real), v, k), args, kwargs
        )
        result = made
        if made is not None:
            made.step.is_inert = False
    elif known := operations.pure_function(real):
        result = _python_function(trace, tx, real, known, args, kwargs)
    elif args and _is_torch_function(real):
        result = _tensor_function(trace, tx, real, args, kwargs)
    else:
        return None
    if result is not None:
        function.realize()  # guards that the name still means this function
    return result


def _to_cpu(
    trace: Trace, tx: Translator, function: Variable, args: list[Variable], kwargs: _Arguments
) -> HostValue | None:
    """Put off `tensor.to("cpu")`, as `tensor.cpu()` is."""
    owner, name = variables.named_attribute(function)
    if name != "to" or owner is None or not is_tensor(owner):
        return None
    targets = map(real_value, (*args[:1], *filter(None, [kwargs.get("device")])))
    if not any(str(it) == "cpu" for it in targets if type(it) in (str, torch.device)):
        return None
    if not is_host_method(trace, tx, owner, "cpu"):
        return None

    def build(values: list[Node], keywords: dict[str, Node]) -> Node:
        return Call(Attribute(method_call(values[0], "cpu"), "to"), values[1:], keywords)

    return put_off(trace, tx, Kind.READ, build, [owner, *args], kwargs, is_safe=True)


def _python_function(
    trace: Trace,
    tx: Translator,
    real: Any,
    known: operations.PureFunction,
    args: list[Variable],
    kwargs: _Arguments,
) -> HostValue | None:
    kind = known.kind
    if kind is Kind.GAUGE:
        evidence = guess.for_value(trace, tx)
        if evidence is Evidence.NONE or not guess.may_speculate(trace, tx, evidence):
            return None
        return record(trace, tx, Step(Refused(refusals.gauge())))
    if real is len and len(args) == 1 and is_table(args[0]):
        return readers.read(trace, tx, args[0], "__len__")
    if real in (enumerate, zip) and next_opname(tx) == "GET_ITER":
        args[:] = [unpacked(trace, tx, item) for item in args]
        return None
    if not args and not kwargs and kind is not Kind.FIXED:
        return None
    if kind is Kind.SUMMARY and args and variables.is_iterator(args[0]):
        evidence = guess.for_value(trace, tx)
        if evidence >= Evidence.LIKELY and guess.may_speculate(trace, tx, evidence):
            args[0] = _listed(trace, tx, args[0], may_stop_early=real in (any, all))
    if real in (any, all) and args and any(map(is_tensor, variables.variables_in(args))):
        kind = Kind.READ
    if real is map and real_value(args[0]) in (str, repr) and any(map(is_opaque, args[1:])):
        kind = Kind.TEXT
    is_of_text = bool(args) and type(_example(args[0])) is str
    is_safe = real in _NEVER_RAISE or (real is float and not is_of_text)

    def build(values: list[Node], keywords: dict[str, Node]) -> Node:
        return Call(RuntimeName(known.path), values, keywords)

    result = put_off(trace, tx, kind, build, args, kwargs, is_safe=is_safe)
    if result is not None and real in _KEEP_LENGTH:
        result.step.has_fixed_length = all(map(_has_fixed_length, args))
    return result


def _tensor_function(
    trace: Trace, tx: Translator, real: Any, args: list[Variable], kwargs: _Arguments
) -> HostValue | None:
    has_host_operand = any(map(is_host, variables.variables_in([args, kwargs])))
    if not has_host_operand and not _needs_host(trace, real, real.__name__):
        return None
    if purity.effect_of(real, args, {n: real_value(v) for n, v in kwargs.items()}) > Effect.PURE:
        return None
    if not has_host_operand and real in (torch.equal, torch.allclose):
        return _method(trace, tx, args[0], real.__name__, args[1:], kwargs)
    return put_off(
        trace, tx, Kind.SUMMARY if has_host_operand else Kind.READ, _calling(real), args, kwargs
    )


def _method(
    trace: Trace,
    tx: Translator,
    receiver: Variable,
    name: str,
    args: list[Variable],
    kwargs: _Arguments,
) -> HostValue | None:
    if is_tensor(receiver):
        if name in ("equal", "allclose") and args and _can_compare(trace, tx, receiver, args[0]):
            # The comparison can stay in the graph, which then copies neither tensor.
            pointwise = receiver.call_method(
                tx, "eq" if name == "equal" else "isclose", args, kwargs
            )
            receiver, name, args, kwargs = pointwise.call_method(tx, "all", [], {}), "item", [], {}
        kind = Kind.READ
    elif operations.is_reader(real_value(receiver), name):
        return None if kwargs else readers.read(trace, tx, receiver, name, args)
    elif _is_pure_method(receiver, name):
        # Dynamo cannot pad text to a symbolic width.
        is_symbolic = any(is_a(unwrap(item), names.SymNodeVariable) for item in args)
        is_text = name in TEXT_METHODS or (is_symbolic and type(_example(receiver)) is str)
        kind = Kind.TEXT if is_text else Kind.DERIVED
    else:
        return None
    if name == "join" and len(args) == 1 and variables.is_iterator(args[0]):
        args[0] = names.ListVariable(variables.items_of(tx, args[0]))

    def build(values: list[Node], keywords: dict[str, Node]) -> Node:
        return Call(Attribute(values[0], name), values[1:], keywords)

    is_safe = kind is Kind.TEXT or name in ("item", "tolist", "numpy", "cpu")
    is_safe &= not variables.is_unrealized(receiver) or kind is Kind.READ  # another format may fail
    result = put_off(trace, tx, kind, build, [receiver, *args], kwargs, is_safe=is_safe)
    fake = fake_of(receiver.realize()) if result is not None and kind is Kind.READ else None
    if result is not None and fake is not None:
        if name == "numpy" and fake.device.type == "cpu":
            result.step.holds = [(receiver.realize(), trace.now)]
        is_static = all(type(length) is int for length in fake.shape)
        result.step.has_fixed_length = name == "tolist" and is_static
    return result


def _listed(trace: Trace, tx: Translator, items: Variable, *, may_stop_early: bool) -> Variable:
    """List an iterator. Items that eager code might not reach must do nothing but compute."""
    if not may_stop_early:
        return names.ListVariable(variables.items_of(tx, items))  # type: ignore[no-any-return]
    with proving(trace, tx, is_conditional=True) as proof:
        proof.may_use_up_iterators = True
        listed = variables.items_of(tx, items)
    if proof.obstacle() or proof.outcomes:
        trace.restart_with(Verdict.USED, [site_of(tx)])
    return names.ListVariable(listed)  # type: ignore[no-any-return]


def _needs_host(trace: Trace, target: Any, name: str) -> bool:
    """Return whether a tensor op cannot be in the graph: at all, or under a test."""
    if name in purity.READS_DATA:
        return True
    return trace.condition is not None and purity.effect_of(target) is Effect.PURE


def _is_torch_function(real: Any) -> bool:
    return str(getattr(real, "__module__", "")).startswith("torch") and hasattr(real, "__name__")


def _is_pure_method(receiver: Variable, name: str) -> bool:
    example = _example(receiver)
    if example is UNKNOWN or isinstance(example, torch.Tensor):
        # `sort` gives a new tensor, but changes a list or an array.
        is_tensors = callable(getattr(torch.Tensor, name, None))
        is_ambiguous = example is UNKNOWN and name in ("sort", "resize", "put", "fill")
        if is_tensors and not is_ambiguous and purity.effect_of(name) <= Effect.PURE:
            return True
    return name in PURE_METHODS and callable(
        getattr(example, name, callable if example is UNKNOWN else 0)
    )


def _can_compare(trace: Trace, tx: Translator, left: Variable, right: Variable) -> bool:
    evidence = guess.for_value(trace, tx)
    if not is_tensor(right) or evidence is Evidence.NONE:
        return False
    first, second = fake_of(left.realize()), fake_of(right.realize())
    is_alike = str(first.shape) == str(second.shape) and first.dtype is second.dtype
    return is_alike and guess.may_speculate(trace, tx, evidence)


def _example(variable: Variable) -> Any:
    return variable.step.example if is_host(variable) else real_value(variable)


def _has_fixed_length(variable: Variable) -> bool:
    return (
        variable.step.has_fixed_length
        if is_host(variable)
        else not variables.is_unrealized(variable)
    )


def _calling(function: object) -> Builder:
    return lambda values, keywords: Call(Input(example=function, real=function), values, keywords)


def _is_for_logging(trace: Trace, tx: Translator) -> bool:
    return guess.for_value(trace, tx) > Evidence.NONE


def _are_for_logging(trace: Trace, tx: Translator, items: Sequence[Variable]) -> bool:
    if any(map(is_host, items)):
        return True
    has_scalar = any(map(variables.is_unrealized_scalar, items))
    return has_scalar and guess.for_value(trace, tx, is_common=True) is Evidence.CERTAIN


def _dictionary(tx: Translator, items: _Arguments) -> Variable:
    """Build `dict(a=...)` as `{"a": ...}`, which does not look at its values."""
    for name, item in items.items():
        tx.push(variables.constant(name))
        tx.push(item)
    instruction = names.create_instruction("BUILD_MAP", arg=len(items))
    instruction.argval = len(items)
    tx.BUILD_MAP(instruction)
    return tx.pop()


def _got(function: Variable, key: Variable) -> HostValue | None:
    """Read `d.get(key)` as `d[key]`, which does not look at the value."""
    owner, name = variables.named_attribute(function)
    if owner and name == "get" and type(owner) is names.ConstDictVariable and owner.source is None:
        for stored, item in variables.entries_of(owner).items():
            are_constant = is_a(key, names.ConstantVariable) and is_a(
                stored.vt, names.ConstantVariable
            )
            if is_host(item) and are_constant and real_value(stored.vt) == real_value(key):
                return item
    return None
