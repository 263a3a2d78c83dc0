"""Put off an operation until the plan runs, if it changes nothing and is only for logging.

An operation on a value that is already put off always is. Any other needs a guess.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from compile_safe_log._dynamo.capture import exceptions
from compile_safe_log._dynamo.capture.arguments import (
    TABLES,
    Capture,
    Purpose,
    constant,
    is_plain_data,
)
from compile_safe_log._dynamo.capture.writes import Writes
from compile_safe_log._dynamo.guessing import guess
from compile_safe_log._dynamo.guessing.evidence import Evidence
from compile_safe_log._dynamo.internals import names, variables
from compile_safe_log._dynamo.internals.protocols import Translator, Variable
from compile_safe_log._dynamo.internals.translators import is_star_argument
from compile_safe_log._dynamo.internals.variables import (
    is_a,
    is_tensor,
    is_unrealized_scalar,
    unwrap,
)
from compile_safe_log._dynamo.messages import late_text
from compile_safe_log._dynamo.tracing.call_stack import may_catch
from compile_safe_log._dynamo.tracing.log_only import open_proofs
from compile_safe_log._dynamo.tracing.purity import storages_of
from compile_safe_log._dynamo.tracing.speculative import HostValue, is_host, record
from compile_safe_log._dynamo.tracing.steps import Notes, Refused, Step, try_out
from compile_safe_log._dynamo.tracing.trace import Trace, autocast_state
from compile_safe_log._plan import nodes
from compile_safe_log._plan.nodes import UNKNOWN, Items, Literal, Node, Operation, RuntimeName
from compile_safe_log._policy import bytecode
from compile_safe_log._policy.operations import Kind

Builder = Callable[[list[Node], dict[str, Node]], Node]
_LONGEST_UNPACKED = 256
_MAKES_TEXT_OR_NUMBERS = (Kind.TEXT, Kind.NUMBER)


def put_off(
    trace: Trace,
    tx: Translator,
    kind: Kind,
    build: Builder,
    args: Sequence[Variable],
    kwargs: Mapping[str, Variable] = {},
    *,
    is_safe: bool = False,
) -> HostValue | None:
    """Return the result of an operation that the plan will do, or None if it should not.

    `is_safe` says that what works on one tensor or number works on all of its type and shape.
    """
    late_text.break_if_marked(trace, tx)
    operands = [unwrap(operand) for operand in (*args, *kwargs.values())]
    if not _is_worth_trying(trace, tx, kind, operands):
        return None
    if any(exceptions.is_simulated(trace, operand) for operand in operands):
        raise names.Unsupported("Text is made from an exception that Dynamo has simulated")

    if any(bytecode.changes_when_printed(type(variables.real_value(item))) for item in operands):
        return None
    is_read = kind is Kind.READ and not is_safe
    purpose = Purpose.VALUE if kind in (Kind.DERIVED, Kind.SUMMARY) or is_read else Purpose.READ
    capture = Capture(trace, tx, purpose)
    step = Step(build([*map(capture, args)], {n: capture(item) for n, item in kwargs.items()}))
    parts = list(nodes.walk(step.value))
    if kind is not Kind.TEXT and (not step.is_inert or any(isinstance(p, Refused) for p in parts)):
        return None  # it would run code of the user's, which may do anything
    try:
        example = UNKNOWN if step.refusal else _try_out(step.value)
    except (ArithmeticError, LookupError):  # the fault of the example's values
        example = UNKNOWN
    except Exception:  # so eager code raises here too, and Dynamo knows how to
        return None
    if not (is_safe and example is not UNKNOWN) and not _is_exception(parts) and may_catch(tx):
        return None
    # Reading a DTensor may be a collective, which every rank must make whether it logs or not.
    if any(isinstance(part, RuntimeName) and part.path == "dtensor" for part in parts):
        if open_proofs(trace):
            return None
        step.must_run = step.refusal is None
    if step.live_inputs:
        trace.part(Writes).show(trace, tx, step)
        step.is_stateful = step.is_inert
    _describe(trace, step, kind, example)
    if kind not in _MAKES_TEXT_OR_NUMBERS and _may_hold_operands(step, kind):
        step.holds = capture.copied
    return record(trace, tx, step)


def unpacked(trace: Trace, tx: Translator, whole: Variable, count: int | None = None) -> Variable:
    """Split a value into its items, if their number is known: from the code, or from a shape."""
    if not is_host(whole) or not guess.may_speculate(trace, tx):
        return whole
    step = whole.step
    examples = list(step.example) if isinstance(step.example, (list, tuple)) else None
    if step.has_fixed_length and examples is not None and count in (None, len(examples)):
        count = len(examples)
    elif count is None or not step.is_inert or may_catch(tx):
        return whole
    if count > _LONGEST_UNPACKED:
        return whole
    if examples is None or len(examples) != count:
        examples = [UNKNOWN] * count
    is_nested = step.has_fixed_length
    step.has_fixed_length &= not step.is_iterator  # a second loop over it would find it empty
    items = record(trace, tx, Step(nodes.runtime_call("unpack", step, Literal(count)))).step
    parts = [Step(Operation("[]", [items, Literal(i)]), example=e) for i, e in enumerate(examples)]
    for part in parts:
        part.holds = () if type(part.example) in nodes.SCALARS else step.holds
        part.has_fixed_length = is_nested and type(part.example) in (list, tuple)
    return names.TupleVariable([record(trace, tx, part) for part in parts])  # type: ignore[no-any-return]


def _is_worth_trying(trace: Trace, tx: Translator, kind: Kind, operands: list[Variable]) -> bool:
    inside = variables.variables_in(operands) if kind is Kind.SUMMARY else operands
    if any(map(is_host, inside)):
        return guess.may_speculate(trace, tx)
    # Dynamo can do these itself, but only with a guard on each number.
    is_common = kind in (Kind.DERIVED, Kind.SUMMARY)
    is_common |= kind is Kind.NUMBER and not any(map(is_tensor, operands))
    if is_common:
        is_changing = any(is_unrealized_scalar(item) or is_table(item) for item in operands)
        if not trace.has_guards:  # nothing would notice if Dynamo's answer for a size went stale
            parts = variables.variables_in(operands)
            is_changing |= any(is_a(item, names.SymNodeVariable) for item in parts)
        if not is_changing or not all(_is_scalar(item) or is_table(item) for item in operands):
            return False
    elif kind is not Kind.FIXED and not any(map(is_opaque, operands)):
        return False
    # Libraries prepare the text of a warning that they seldom give. That costs Dynamo nothing.
    may_be_tested = kind is not Kind.TEXT or not all(map(_is_fixed_text, operands))
    evidence = guess.for_value(trace, tx, is_common=is_common, may_be_tested=may_be_tested)
    if is_common and (tables := [*map(variables.real_value, filter(is_table, operands))]):
        if evidence is not Evidence.CERTAIN or not all(map(is_plain_data, tables)):
            return False
    return evidence > Evidence.NONE and guess.may_speculate(
        trace, tx, evidence, is_common=is_common
    )


def _try_out(value: Node) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return try_out(value)


def _describe(trace: Trace, step: Step, kind: Kind, example: Any) -> None:
    """Fill in what later operations need to know of a step's result."""
    step.is_iterator = isinstance(example, Iterator)
    try:
        step.example = list(example) if step.is_iterator else example
    except Exception:  # as `map(int, ...)` may, on the example's values
        step.example = UNKNOWN
    if kind in _MAKES_TEXT_OR_NUMBERS:
        step.is_inert = True
        step.example = "" if example is UNKNOWN and kind is Kind.TEXT else example

    # Arithmetic has no example where the examples' values make it fail, as a count of zero does.
    numbers = map(_is_number, step.operands())
    step.is_number = kind is Kind.NUMBER or (isinstance(step.value, Operation) and all(numbers))
    step.is_stateful |= kind is Kind.FIXED
    is_computed = example is UNKNOWN or isinstance(example, (torch.Tensor, tuple))
    if step.has_tensor and is_computed:
        step.context = autocast_here(trace)


def autocast_here(trace: Trace) -> Node | None:
    """Return the context in which the plan has autocast as it is now, if the frame has set it."""
    changed = autocast_state() - trace.autocast
    states = (Items(tuple, [*map(constant, state)]) for state in changed)
    return nodes.runtime_call("autocast", *states) if changed else None


def _is_number(slot: Notes) -> bool:
    return type(slot.example) in nodes.SCALARS or (isinstance(slot, Step) and slot.is_number)


def _may_hold_operands(step: Step, kind: Kind) -> bool:
    """Return whether a result may be, contain or share memory with what it is computed from."""
    if isinstance(step.example, torch.Tensor):
        examples = (slot.example for slot in step.operands())
        return bool(storages_of([step.example]) & storages_of(examples))
    if step.is_number:
        return False
    is_own_array = getattr(step.example, "base", UNKNOWN) is None
    return type(step.example) not in nodes.SCALARS and kind is not Kind.READ and not is_own_array


def _is_exception(parts: list[Node]) -> bool:
    """Return whether it is an exception that the plan rebuilds, whose text is sure."""
    return any(isinstance(part, RuntimeName) and part.path == "exception" for part in parts)


def _is_fixed_text(variable: Variable) -> bool:
    return not is_opaque(variable) or type(variables.real_value(variable)) is str


def _is_scalar(variable: Variable) -> bool:
    """Return whether this is a number or the like, or a tuple of those, as a shape is."""
    if is_a(variable, names.TupleVariable):
        return all(_is_scalar(unwrap(item)) for item in variables.field(variable, "items"))
    is_symbolic = is_a(variable, names.SymNodeVariable)
    return is_symbolic or is_unrealized_scalar(variable) or not is_opaque(variable)


def is_table(variable: Variable) -> bool:
    """Return whether this is a builtin container from outside that Dynamo has not looked into."""
    is_unread = variables.is_unrealized(variable) and type(variables.real_value(variable)) in TABLES
    return is_unread and not is_star_argument(variable)


def is_opaque(variable: Variable) -> bool:
    """Return whether Dynamo would need a guard or a break to turn this into text."""
    variable = unwrap(variable)
    if is_a(variable, names.TupleVariable, names.ListVariable, names.SliceVariable):
        return any(map(is_opaque, variables.field(variable, "items")))
    return not is_a(variable, names.ConstantVariable)
