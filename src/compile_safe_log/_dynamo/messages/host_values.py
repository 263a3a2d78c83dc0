"""Put off formatting, `.item()` and the like until the plan runs, if they are only for logging."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._dynamo import variables
from torch._dynamo.bytecode_transformation import create_instruction

from compile_safe_log._dynamo.capture.arguments import Capture
from compile_safe_log._dynamo.capture.tensors import fake_of
from compile_safe_log._dynamo.messages import late_text
from compile_safe_log._dynamo.messages.guessing import Evidence, evidence_of_logging, may_speculate
from compile_safe_log._dynamo.tracing.call_stack import may_catch, next_opname, place_of, site_of
from compile_safe_log._dynamo.tracing.speculative import HostValue, MethodReference
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._dynamo.tracing.variables import (
    is_a,
    is_tensor,
    is_unread,
    is_unread_scalar,
    items_of,
    leaves,
    named_attribute,
    real_value,
    settled,
)
from compile_safe_log._plan import nodes
from compile_safe_log._plan.nodes import UNKNOWN, Step, Value
from compile_safe_log._policy import refusals
from compile_safe_log._policy.callees import is_binder
from compile_safe_log._policy.operations import (
    PURE_METHODS,
    TENSOR_METHODS,
    TEXT_METHODS,
    Kind,
    is_plain_exception,
    pure_function,
)

_CONTAINERS = (variables.TupleVariable, variables.ListVariable)
_LONGEST_UNPACKED = 256
Builder = Callable[[list[Value], dict[str, Value]], Value]


def is_host_method(trace: Trace, tx: Any, receiver: Any, name: str) -> bool:
    """Whether a call to this method may turn out to give a host value."""
    if is_a(receiver, HostValue):
        return name in PURE_METHODS
    if name in TENSOR_METHODS and is_tensor(receiver):
        is_candidate = name != "cpu" or fake_of(receiver.realize()).device.type != "cpu"
    else:
        names = PURE_METHODS if is_unread(receiver) else TEXT_METHODS
        is_candidate = name in names and type(real_value(receiver)) is str
    return is_candidate and evidence_of_logging(trace, tx) > Evidence.NONE


def call_on_host(
    trace: Trace, tx: Any, function: Any, args: list[Any], kwargs: dict[str, Any]
) -> Any:
    """The result of a call, if it can be put off. May replace an iterator in `args` by a list."""
    if is_a(function, MethodReference):
        return _method(trace, tx, function, args, kwargs)
    if len(args) in (1, 2) and not kwargs and (item := _got(function, args[0])) is not None:
        return item
    real = real_value(function)
    if real is dict and not args and _are_for_logging(trace, tx, leaves(kwargs)):
        function.realize()
        return _dictionary(tx, kwargs)
    if is_plain_exception(real) and any(is_a(item, HostValue) for item in args):
        function.realize()
        return put_off(trace, tx, Kind.DERIVED, _construct, [function, *args], kwargs, is_safe=True)
    if (real is enumerate or real is zip) and next_opname(tx) == "GET_ITER":
        args[:] = [unpacked(trace, tx, item) for item in args]
        return None
    if not args or (known := pure_function(real)) is None:
        return None
    source, kind = known
    if kind is Kind.SUMMARY:
        if _is_iterator(settled(args[0])) and evidence_of_logging(trace, tx) is Evidence.STRONG:
            args[0] = variables.ListVariable(items_of(tx, args[0]))
        has_host_item = any(is_a(leaf, HostValue) for leaf in leaves(args))
        kind = kind if has_host_item else Kind.DERIVED
    if real is map and _is_text_function(args[0]):
        kind = Kind.TEXT if any(map(_is_opaque, args[1:])) else kind

    def build(values: list[Value], keywords: dict[str, Value]) -> Value:
        value = nodes.call(source, values, keywords)
        value.preview = values[0].preview if kind in (Kind.TEXT, Kind.NUMBER) else value.preview
        return value

    is_safe = real in (str, repr, ascii, format, float)
    result = put_off(trace, tx, kind, build, args, kwargs, is_safe=is_safe)
    if result is not None:
        function.realize()  # guards that the name still means this function
    return result


def put_off(
    trace: Trace,
    tx: Any,
    kind: Kind,
    build: Builder,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    is_safe: bool = False,
) -> HostValue | None:
    """`is_safe` says that what works on one tensor or number works on all of its type and shape."""
    late_text.break_if_marked(trace, tx)
    operands = [settled(operand) for operand in (*args, *kwargs.values())]
    evidence = Evidence.STRONG
    is_common = False
    if kind is not Kind.SUMMARY and not any(is_a(operand, HostValue) for operand in operands):
        has_tensor = any(map(is_tensor, operands))
        is_common = kind is Kind.DERIVED or (kind is Kind.NUMBER and not has_tensor)
        if is_common:
            if not any(map(is_unread_scalar, operands)) or not all(map(_is_scalar, operands)):
                return None
        elif not any(map(_is_opaque, operands)):
            return None
        evidence = evidence_of_logging(trace, tx)
    if evidence < (Evidence.STRONG if is_common else Evidence.WEAK):
        return None
    if not may_speculate(trace, tx, is_common=is_common):
        return None

    capture = Capture(trace, tx, may_be_kept=kind in (Kind.DERIVED, Kind.SUMMARY))
    value = build([*map(capture, args)], {name: capture(item) for name, item in kwargs.items()})
    try:
        example = nodes.try_out(value)
    except ArithmeticError:  # the fault of the example's values
        example = 1.0
    except Exception:  # so eager code raises here too, and Dynamo knows how to
        return None
    step = Step(value.pieces, value.preview, value.refusal)
    if not (is_safe and example is not UNKNOWN) and may_catch(tx) and not _is_exception(value):
        step.refusal = step.refusal or refusals.may_be_caught("computing an argument can raise")
    step.example = "" if example is UNKNOWN and kind is Kind.TEXT else example
    if step.example is UNKNOWN or getattr(step.example, "base", None) is not None:
        step.views = [view for slot in value.slots() for view in getattr(slot, "views", ())]
    if hasattr(step.example, "shape"):
        step.fields = "shape", "dtype"
    # Reading a DTensor may be a collective, which every rank must make whether it logs or not.
    step.must_run = step.refusal is None and "k.dtensor(" in value.source(lambda _: 0)
    if evidence is Evidence.WEAK:
        trace.doubtful_sites.append(site_of(tx))
    return record(trace, tx, step)


def record(trace: Trace, tx: Any, step: Step) -> HostValue:
    step.site, step.region = site_of(tx), trace.region
    step.path = step.path or place_of(tx)
    trace.steps.append(step)
    return HostValue(trace, step)


def unpacked(trace: Trace, tx: Any, whole: Any) -> Any:
    """Let a loop run over `tensor.tolist()`, whose length is that of the tensor."""
    if not is_a(whole, HostValue) or not may_speculate(trace, tx):
        return whole
    step = whole.step
    if not step.has_fixed_length or len(step.example) > _LONGEST_UNPACKED:
        return whole
    items = [
        Step([step, f"[{index}]"], example=item, has_fixed_length=type(item) is list)
        for index, item in enumerate(step.example)
    ]
    return variables.TupleVariable([record(trace, tx, item) for item in items])


def bind_logger(
    trace: Trace, tx: Any, function: Any, args: list[Any], kwargs: dict[str, Any]
) -> HostValue | None:
    """`logger.bind(...)` and the like, which give another logger of the same library."""
    capture = Capture(trace, tx)
    if is_a(function, MethodReference):
        receiver = settled(function.receiver)
        logger = receiver.step.example if is_a(receiver, HostValue) else real_value(receiver)
        if not is_binder(logger, function.method_name):
            return None
    else:
        structlog = sys.modules.get("structlog")
        if structlog is None or real_value(function) is not structlog.get_logger:
            return None
        logger = structlog.get_logger()
    if not may_speculate(trace, tx):
        return None
    keywords = {name: capture(item) for name, item in kwargs.items()}
    value = nodes.call(capture(function), [*map(capture, args)], keywords)
    return record(trace, tx, Step(value.pieces, example=logger))


def _method(
    trace: Trace, tx: Any, method: MethodReference, args: list[Any], kwargs: dict[str, Any]
) -> HostValue | None:
    name, receiver = method.method_name, settled(method.receiver)
    if name not in PURE_METHODS:
        return None
    kind = Kind.TEXT if name in TEXT_METHODS else Kind.DERIVED
    kind = Kind.READ if is_tensor(receiver) else kind
    if name == "join" and len(args) == 1 and _is_iterator(settled(args[0])):
        args[0] = variables.ListVariable(items_of(tx, args[0]))

    def build(values: list[Value], keywords: dict[str, Value]) -> Value:
        value = nodes.call(nodes.attribute(values[0], name), values[1:], keywords)
        value.preview = "<number>" if name == "item" else values[0].preview
        return value

    is_safe = kind is not Kind.DERIVED
    result = put_off(trace, tx, kind, build, [receiver, *args], kwargs, is_safe=is_safe)
    if result is not None and name == "numpy" and kind is Kind.READ:
        fake = fake_of(receiver.realize())
        if fake.device.type == "cpu" and not fake.is_inference():
            result.step.views = [(fake, fake._version)]
    if result is not None and name == "tolist" and type(result.step.example) is list:
        shape = fake_of(receiver.realize()).shape if kind is Kind.READ else [None]
        result.step.has_fixed_length = all(type(length) is int for length in shape)
    return result


def _construct(values: list[Value], keywords: dict[str, Value]) -> Value:
    kind, *args = values
    error = nodes.call(kind, args, keywords)
    error.preview = args[0].preview
    return error


def _are_for_logging(trace: Trace, tx: Any, items: Sequence[Any]) -> bool:
    if any(is_a(item, HostValue) for item in items):
        return True
    return any(map(is_unread_scalar, items)) and evidence_of_logging(trace, tx) is Evidence.STRONG


def _dictionary(tx: Any, items: Mapping[str, Any]) -> Any:
    """`dict(a=...)` looks at its values, and `{"a": ...}` does not."""
    for name, item in items.items():
        tx.push_many([variables.ConstantVariable.create(name), item])
    instruction = create_instruction("BUILD_MAP", arg=len(items))
    instruction.argval = len(items)
    tx.BUILD_MAP(instruction)
    return tx.pop()


def _got(function: Any, key: Any) -> HostValue | None:
    """`d.get(key)` looks at the value, and `d[key]` does not."""
    owner, name = named_attribute(function)
    if name == "get" and type(owner) is variables.ConstDictVariable and owner.source is None:
        for stored, item in owner.items.items():
            are_constant = all(is_a(k, variables.ConstantVariable) for k in (key, stored.vt))
            if is_a(item, HostValue) and are_constant and stored.vt.value == key.value:
                return item  # type: ignore[no-any-return]
    return None


def _is_exception(value: Value) -> bool:
    return "k.exception(" in value.source(lambda _: 0)


def _is_text_function(variable: Any) -> bool:
    return any(real_value(variable) is function for function in (str, repr))


def _is_iterator(variable: Any) -> bool:
    return any(word in type(variable).__name__ for word in ("Iterator", "GeneratorObject", "Map"))


def _is_scalar(variable: Any) -> bool:
    kinds = variables.ConstantVariable, variables.SymNodeVariable
    return is_unread_scalar(variable) or is_a(variable, *kinds)


def _is_opaque(variable: Any) -> bool:
    """Whether Dynamo would need a guard or a break to turn this into text."""
    variable = settled(variable)
    if is_a(variable, *_CONTAINERS):
        return any(map(_is_opaque, variable.items))
    return not is_a(variable, variables.ConstantVariable)
