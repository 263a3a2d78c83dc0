"""Sets, lists and dicts that only logging uses: the plan reads and changes them, in order.

Dynamo never looks into one that is kept. If the program makes it look, all is handed back to it.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from compile_safe_log._dynamo.capture.arguments import Capture, Purpose, reference
from compile_safe_log._dynamo.conditions.state import guard_kind, is_scalar
from compile_safe_log._dynamo.guessing import guess
from compile_safe_log._dynamo.internals import names, variables
from compile_safe_log._dynamo.internals.protocols import Translator, Variable
from compile_safe_log._dynamo.internals.translators import is_star_argument
from compile_safe_log._dynamo.internals.variables import is_a, is_unrealized, real_value, unwrap
from compile_safe_log._dynamo.tracing.call_stack import may_catch
from compile_safe_log._dynamo.tracing.log_only import is_in_whole_helper
from compile_safe_log._dynamo.tracing.outside import Outside, Seen, guard_apart
from compile_safe_log._dynamo.tracing.speculative import HostValue, record
from compile_safe_log._dynamo.tracing.steps import Step, try_out
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan.nodes import (
    SCALARS,
    UNKNOWN,
    Items,
    Literal,
    Node,
    Operation,
    method_call,
)

# Given a key that can be hashed, only `__getitem__` raises.
_METHODS = {
    set: ("__contains__", "add", "discard"),
    dict: ("__contains__", "__getitem__", "get", "setdefault", "__setitem__"),
    list: ("__contains__", "append"),
}
_ONLY_READ = ("__contains__", "get")
_GIVE_AN_ITEM = ("__getitem__", "get", "setdefault")
_PLAIN_FACTORIES = int, float, bool, str


@dataclass
class _Container:
    whole: Seen
    steps: list[Step] = field(default_factory=list)
    stored: dict[object, Any] = field(default_factory=dict)  # examples of what the plan puts in


class _Kept(dict[int, _Container]):
    """By the id of the real one."""


def test_membership(trace: Trace, tx: Translator, is_negated: bool) -> bool:
    """Put off `message in said`, if the function goes on to add to `said`."""
    item, container = map(unwrap, tx.stack[-2:])
    if not is_kept_method(trace, tx, container, "__contains__"):
        if not _is_container(trace, container, "__contains__"):
            return False
        tests = guess.flow_of(trace, tx).uses([tx.instruction_pointer - 1]).tests
        if not any(guess.junctions_of(trace, tx).arms(jump).keep_state for jump, _ in tests):
            return False
        if not guess.may_speculate(trace, tx, guess.for_value(trace, tx), is_common=True):
            return False
    result = call_method(trace, tx, container, "__contains__", [item])
    if result is not None:
        tx.popn(2)
        negation = Step(Operation("not", [result.step]), example=True)
        tx.push(record(trace, tx, negation) if is_negated else result)
    return result is not None


def read_item(trace: Trace, tx: Translator) -> bool:
    """Carry out a subscript if the plan keeps its container. Return whether it does."""
    container, key = map(unwrap, tx.stack[-2:])
    is_ours = is_kept_method(trace, tx, container, "__getitem__")
    if is_ours and (item := call_method(trace, tx, container, "__getitem__", [key])) is not None:
        tx.popn(2)
        tx.push(item)
        return True
    return False


def store_item(trace: Trace, tx: Translator) -> bool:
    """Carry out `d[key] = value` if the plan keeps `d`. Return whether it does."""
    value, container, key = map(unwrap, tx.stack[-3:])
    is_ours = is_kept_method(trace, tx, container, "__setitem__")
    if is_ours and call_method(trace, tx, container, "__setitem__", [key, value]) is not None:
        tx.popn(3)
        return True
    return False


def is_kept_method(trace: Trace, tx: Translator, container: Variable, name: str) -> bool:
    """Return whether the plan keeps this container, or should begin to."""
    if not _is_container(trace, container, name):
        return False
    if id(real := real_value(container)) in trace.part(_Kept):
        return True
    if name not in _GIVE_AN_ITEM or not guess.is_filled_here(trace, tx, real):
        return False
    evidence = guess.for_value(trace, tx, is_common=True)
    return guess.may_speculate(trace, tx, evidence, is_common=True)


def call_method(
    trace: Trace, tx: Translator, container: Variable, name: str, args: Sequence[Variable]
) -> HostValue | None:
    """Have the plan call a container's method. Return None if it cannot."""
    if not guess.may_speculate(trace, tx):
        return None
    real, given = real_value(container), [*map(Capture(trace, tx, Purpose.VALUE), args)]
    arguments = Step(Items(tuple, given))
    # A copy of a tensor is another key, and an object's `__hash__` is the user's.
    if arguments.refusal or not arguments.is_inert or not all(map(_is_key, args)):
        return None
    kept = trace.part(_Kept).get(id(real)) or _Container(Seen(real, container.source))
    example = True if name == "__contains__" else _item_example(real, kept, name, given)
    if name == "__getitem__" and (example is UNKNOWN or may_catch(tx)):
        return None
    if name in _GIVE_AN_ITEM and example is not UNKNOWN:
        must_be_there = name == "__getitem__" and try_out(given[0]) not in kept.stored
        absent = _default_of(real) if must_be_there else example
        if not _guard_item(trace, tx, container, given[0], absent):
            return None
    whole = reference(trace, real, container.source, is_live=False)
    step = Step(method_call(whole, name, *given), is_stateful=True, example=example)
    step.must_run, step.is_inert = name not in _ONLY_READ, example is not UNKNOWN
    trace.part(_Kept).setdefault(id(real), kept).steps.append(step)
    return record(trace, tx, step)


def finish(trace: Trace) -> None:
    """Hand each kept container that Dynamo could have read too back to it, once the graph ends."""
    routes = trace.part(Outside).routes() if trace.part(_Kept) else {}
    for key, kept in trace.part(_Kept).items():
        if key in routes:
            trace.deny(kept.steps)
    guard_apart(trace, (kept.whole for kept in trace.part(_Kept).values()), only_arguments=False)


def _item_example(real: Any, kept: _Container, name: str, given: Sequence[Node]) -> Any:
    """Return what a dict would give, if that is a scalar, and note what is stored."""
    if not given or name not in (*_GIVE_AN_ITEM, "__setitem__"):
        return UNKNOWN
    key, *rest = map(try_out, given)
    if name == "__setitem__":
        kept.stored[key] = rest[0]
        return UNKNOWN
    default = _default_of(real) if name == "__getitem__" else next(iter(rest), None)
    if name == "__getitem__" and default is UNKNOWN and hasattr(type(real), "__missing__"):
        return UNKNOWN  # it would run code of the user's
    example = kept.stored.get(key, dict.get(real, key, default))
    if name == "setdefault":
        kept.stored[key] = example
    return example if key is not UNKNOWN and type(example) in SCALARS else UNKNOWN


def _guard_item(trace: Trace, tx: Translator, whole: Variable, key: Node, absent: object) -> bool:
    if not isinstance(key, Literal):  # it may be another on the next step
        return not may_catch(tx)
    name = f"item {key.value!r}"
    return guard_kind(trace, tx, whole, name, lambda it: dict.get(it, key.value, absent))


def _default_of(real: Any) -> Any:
    if type(real) is collections.defaultdict and real.default_factory in _PLAIN_FACTORIES:
        return real.default_factory()
    return 0 if type(real) is collections.Counter else UNKNOWN


def _is_key(value: Variable) -> bool:
    if is_a(unwrap(value), names.TupleVariable):
        return all(map(_is_key, variables.field(unwrap(value), "items")))
    is_shape = is_a(
        unwrap(value), names.ConstantVariable, names.SymNodeVariable, names.StringFormatVariable
    )
    return is_shape or is_scalar(unwrap(value))


def _is_container(trace: Trace, container: Variable, name: str) -> bool:
    is_state = is_unrealized(container) and not is_star_argument(container)
    kind = type(real_value(container)) if is_state else object
    if not issubclass(kind, (*_METHODS,)) or trace.region is not None or is_in_whole_helper(trace):
        return False
    if kind is dict and "__builtins__" in real_value(container):
        return False  # a module's globals, which code reads without looking into the dict
    return any(
        name in methods and getattr(kind, name, None) is getattr(base, name)
        for base, methods in _METHODS.items()
    )
