"""Lists, deques, sets and dicts that the plan reads and changes, and Dynamo never looks into."""

from __future__ import annotations

import collections
import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from compile_safe_log._dynamo.capture.arguments import Examples, reference
from compile_safe_log._dynamo.guessing import guess
from compile_safe_log._dynamo.guessing.evidence import Evidence
from compile_safe_log._dynamo.internals import names, variables
from compile_safe_log._dynamo.internals.protocols import Translator, Variable
from compile_safe_log._dynamo.internals.translators import is_star_argument
from compile_safe_log._dynamo.internals.variables import is_a, is_unrealized, real_value, unwrap
from compile_safe_log._dynamo.kept.values import Keeper, guard_kind, has_host_value, may_keep_here
from compile_safe_log._dynamo.tracing.call_stack import may_catch
from compile_safe_log._dynamo.tracing.outside import Outside, Seen, guard_apart, is_dynamos_own
from compile_safe_log._dynamo.tracing.speculative import HostValue, is_host, record
from compile_safe_log._dynamo.tracing.steps import Step, try_out
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan.nodes import SCALARS, UNKNOWN, Literal, Node, Operation, method_call

_deque = collections.deque
# Given a key that can be hashed, only `__getitem__` raises.
_METHODS: dict[type, tuple[str, ...]] = {
    set: ("__contains__", "add", "discard", "clear"),
    dict: ("__contains__", "__getitem__", "get", "setdefault", "__setitem__", "clear"),
    list: ("__contains__", "append", "clear"),
    _deque: ("__contains__", "append", "appendleft", "clear"),
}
_ONLY_READ = ("__contains__", "get")
_GIVE_AN_ITEM = ("__getitem__", "get", "setdefault")
_PLAIN_FACTORIES = int, float, bool, str, *_METHODS


class _Handle(NamedTuple):
    """A kept container, or one inside it."""

    node: Node
    example: Any  # a copy, which has had the frame's changes made to it
    steps: list[Step]  # all that use the outermost one
    whole: Seen | None = None  # if it is the outermost one


class _Kept(dict[object, _Handle]):
    """The outermost by the id of the real one, and the others by the step that gives them."""


class _Owned(dict[int, list[Step]]):
    """The steps that use each real container, or the one that it is in, by its id."""


def note_read(trace: Trace, real: object) -> None:
    """Hand a kept container back as soon as Dynamo looks into it, since it would find old items."""
    if (steps := trace.part(_Owned).get(id(real))) is not None:
        trace.deny(steps)


def test_membership(trace: Trace, tx: Translator, is_negated: bool) -> bool:
    """Put off `message in said`, if the function goes on to add to `said`."""
    item, container = map(unwrap, tx.stack[-2:])
    if not _has_method(trace, container, "__contains__"):
        return False
    if _handle_of(trace, container) is None:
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
        tx.stack[-2:] = [item]
        return True
    return False


def store_item(trace: Trace, tx: Translator) -> bool:
    """Carry out `d[key] = value` if the plan keeps `d`. Return whether it does."""
    value, container, key = map(unwrap, tx.stack[-3:])
    if not _has_method(trace, container, "__setitem__"):
        return False
    is_ours = _handle_of(trace, container) is not None or has_host_value(value)
    if is_ours and call_method(trace, tx, container, "__setitem__", [key, value]) is not None:
        tx.popn(3)
        return True
    return False


def is_kept_method(trace: Trace, tx: Translator, container: Variable, name: str) -> bool:
    """Return whether the plan keeps this container, or should begin to."""
    if not _has_method(trace, container, name):
        return False
    if _handle_of(trace, container) is not None:
        return True
    real = real_value(container)
    if name not in _GIVE_AN_ITEM:
        return True  # that depends on the arguments
    if not guess.is_filled_here(trace, tx, real):
        is_nested = any(_base_of(item) for item in (*dict.values(real), _default_of(real)))
        if not (is_nested or name == "setdefault") or not guess.is_added_to(trace, tx):
            return False
    evidence = guess.for_value(trace, tx, is_common=True)
    return guess.may_speculate(trace, tx, evidence, is_common=True)


def call_method(
    trace: Trace, tx: Translator, container: Variable, name: str, args: Sequence[Variable]
) -> HostValue | None:
    """Have the plan call a container's method. Return None if it cannot."""
    evidence, is_common = Evidence.CERTAIN, False
    if _handle_of(trace, container) is None and name not in (*_GIVE_AN_ITEM, "__contains__"):
        is_common = not any(map(has_host_value, args))
        evidence = guess.for_meter(trace, is_common)
    if not guess.may_speculate(trace, tx, evidence, is_common=is_common):
        return None
    handle, keeper = _handle_of(trace, container) or _begin(trace, container), Keeper(trace, tx)
    is_sequence = isinstance(handle.example, (list, _deque)) and name != "__contains__"
    # A tensor's copy is another key, and an object's `__hash__` is the user's.
    if not is_sequence and not all(map(_is_key, args[:1])):
        return None
    given = [node for node in map(keeper.exactly, args) if node is not None]
    if len(given) < len(args):
        return None
    example = _try(handle.example, name, given)
    is_inner = name in _GIVE_AN_ITEM and _base_of(example) is not None
    is_plain = is_inner or type(example) in SCALARS
    if name in _GIVE_AN_ITEM and not (is_plain and _guard(trace, tx, handle, name, given, example)):
        return None
    step = Step(method_call(handle.node, name, *given), is_stateful=True, example=example)
    step.is_inert = True
    handle.steps.append(step)
    if handle.whole is not None:
        trace.part(_Kept)[id(handle.whole.real)] = handle
        if not handle.steps[1:]:
            trace.part(_Owned).update(
                (id(it), handle.steps) for it in _with_inner(handle.whole.real)
            )
        trace.part(Examples)[id(handle.whole.real)] = handle.example
    if is_inner:
        trace.part(_Kept)[step] = _Handle(step, example, handle.steps)
    if name in _ONLY_READ or name == "__getitem__":
        step.must_run = name not in _ONLY_READ  # it may raise, or add a default
        return record(trace, tx, step)
    return keeper.write(step)


def finish(trace: Trace) -> None:
    """Hand back each kept container that Dynamo read earlier or through a view."""
    if (owned := trace.part(_Owned)) and (read := owned.keys() & trace.part(Outside).routes()):
        trace.deny(step for key in read for step in owned[key])
    roots = (kept.whole for kept in trace.part(_Kept).values() if kept.whole)
    guard_apart(trace, roots, only_arguments=False)


def _handle_of(trace: Trace, container: Variable) -> _Handle | None:
    return trace.part(_Kept).get(
        container.step if is_host(container) else id(real_value(container))
    )


def _begin(trace: Trace, container: Variable) -> _Handle:
    real = real_value(container)
    node = reference(trace, real, container.source, is_live=False)
    return _Handle(node, _copy(real), [], Seen(real, container.source))


def _copy(real: Any, depth: int = 4) -> Any:
    """Return a copy of the containers in a value, with no code of the user's run."""
    if (base := _base_of(real)) is None or not depth:
        return real if base is None else UNKNOWN
    if base is not dict:
        return copy.copy(real) if type(real) is base else base(base.__iter__(real))  # type: ignore[attr-defined]
    items = {key: _copy(item, depth - 1) for key, item in dict.items(real)}
    default = _default_of(real)
    return items if default is UNKNOWN else collections.defaultdict(type(default), items)


def _with_inner(real: Any, depth: int = 4) -> Iterator[object]:
    yield real
    for item in dict.values(real) if isinstance(real, dict) and depth else ():
        yield from _with_inner(item, depth - 1) if _base_of(item) else ()


def _try(example: Any, name: str, given: Sequence[Node]) -> Any:
    """Make a call on the example, and return its result. UNKNOWN if that cannot be told."""
    with contextlib.suppress(Exception):
        return getattr(example, name)(*map(try_out, given))
    return UNKNOWN if name in _GIVE_AN_ITEM else None


def _guard(
    trace: Trace, tx: Translator, handle: _Handle, name: str, given: Sequence[Node], example: Any
) -> bool:
    """Guard that an item stays of its kind, where possible. Return False if it must be sure."""
    if handle.whole is None or not isinstance(key := given[0], Literal) or _base_of(example):
        return not may_catch(tx)  # it may be another on the next step
    real, source = handle.whole
    if name == "__getitem__" and may_catch(tx):
        return False
    is_new = not dict.__contains__(real, key.value)
    absent = example if name != "__getitem__" or is_new else _default_of(real)
    claim = f"item {key.value!r}"
    return guard_kind(trace, tx, real, source, claim, lambda it: dict.get(it, key.value, absent))


def _default_of(real: Any) -> Any:
    if type(real) is collections.defaultdict and real.default_factory in _PLAIN_FACTORIES:
        return real.default_factory()
    return 0 if type(real) is collections.Counter else UNKNOWN


def _base_of(value: object) -> type | None:
    return next((base for base in _METHODS if issubclass(type(value), base)), None)


def _is_key(value: Variable) -> bool:
    value = unwrap(value)
    if is_a(value, names.TupleVariable):
        return all(map(_is_key, variables.field(value, "items")))
    if is_host(value):
        return type(value.step.example) in SCALARS
    is_shape = is_a(
        value, names.ConstantVariable, names.SymNodeVariable, names.StringFormatVariable
    )
    return is_shape or variables.is_unrealized_scalar(value)


def _has_method(trace: Trace, container: Variable, name: str) -> bool:
    """Return whether this is a container that could be kept, and the method is the builtin's."""
    if is_host(container):
        handle = _handle_of(trace, container)
        real = None if handle is None else handle.example
    else:
        real = real_value(container) if is_unrealized(container) else None
    if (base := _base_of(real)) is None or name not in _METHODS[base] or not may_keep_here(trace):
        return False
    if not is_host(container) and is_dynamos_own(container.source):
        return False  # such as a function's defaults
    # Code reads a module's globals without looking into the dict.
    if is_star_argument(container) or (
        isinstance(real, dict) and dict.__contains__(real, "__builtins__")
    ):
        return False
    return getattr(type(real), name) is getattr(base, name)
