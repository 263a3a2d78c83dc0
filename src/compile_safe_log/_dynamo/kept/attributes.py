"""Attributes and globals that the plan reads and writes, in order.

Dynamo's own table of the frame's writes gets a host value in the place of each. So a read by any
other route finds that value, and using it hands the state back to Dynamo.
"""

from __future__ import annotations

import inspect
import logging
from types import FunctionType
from typing import Any

import torch

from compile_safe_log._dynamo.capture.arguments import Capture, Purpose, is_plain_data, reference
from compile_safe_log._dynamo.capture.writes import Writes, path_for
from compile_safe_log._dynamo.conditions import branches
from compile_safe_log._dynamo.guessing import guess
from compile_safe_log._dynamo.internals import names, side_effects, variables
from compile_safe_log._dynamo.internals.protocols import Translator, Variable
from compile_safe_log._dynamo.internals.translators import frames_of, guarded_sources
from compile_safe_log._dynamo.internals.variables import is_a, is_unrealized, real_value, unwrap
from compile_safe_log._dynamo.kept.values import Keeper, guard_kind, has_host_value, may_keep_here
from compile_safe_log._dynamo.tracing.call_stack import may_catch
from compile_safe_log._dynamo.tracing.log_only import is_in_whole_helper, open_proofs
from compile_safe_log._dynamo.tracing.speculative import HostValue, record
from compile_safe_log._dynamo.tracing.steps import Step, ingredients, inputs_of, try_out
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan.nodes import (
    SCALARS,
    UNKNOWN,
    Attribute,
    Literal,
    Operation,
    runtime_call,
)

_PLAIN_SETTERS = object.__setattr__, type.__setattr__, torch.nn.Module.__setattr__
_PLAIN_GETTERS = object.__getattribute__, type.__getattribute__
_LOGGER_FIELDS = frozenset(vars(logging.Logger("fields")))


class _Kept:
    def __init__(self) -> None:
        # By the id of the owner and the name: the value last stored, and whether it surely was.
        self.attributes: dict[tuple[int, str], tuple[HostValue, bool]] = {}
        self.markers: dict[int, HostValue] = {}
        self.writes: list[tuple[Variable, str, Step]] = []
        # By name: how many steps there were after the first write, and the steps that write.
        self.first_writes: dict[str, int] = {}
        self.by_name: dict[str, list[Step]] = {}


def read(
    trace: Trace, tx: Translator, owner: Variable, name: str, reader: str = "", *default: Variable
) -> Variable | None:
    """Put off the read of an attribute, if it may be such state. `reader` names a builtin."""
    kept = trace.part(_Kept)
    if not kept.attributes and f".{name}" not in guess.flow_of(trace, tx).stored:
        return None
    real = real_value(owner)
    if not _may_keep(trace, owner, name):
        return None
    stored, is_sure = kept.attributes.get((id(real), name), (None, False))
    pending = _pending(trace, owner, name)
    if pending is not None and pending is not stored:
        return None
    if stored is not None and is_sure:
        return variables.constant(True) if reader == "hasattr" else stored
    if stored is None:
        evidence = guess.for_value(trace, tx, is_common=True)
        is_set_here = f".{name}" in guess.flow_of(trace, tx).stored
        if not is_set_here or not guess.may_speculate(trace, tx, evidence, is_common=True):
            return None
    example = inspect.getattr_static(real, name, UNKNOWN)
    whole = reference(trace, real, owner.source, is_live=False)
    if reader:
        rest = [*map(Capture(trace, tx, Purpose.VALUE), default)]
        step = Step(runtime_call(f"builtins.{reader}", whole, Literal(name), *rest))
        fallback = real_value(default[0]) if default else UNKNOWN
        if default and type(fallback) not in SCALARS:
            return None
        is_there = example is not UNKNOWN
        example = is_there if reader == "hasattr" else (example if is_there else fallback)
    else:
        step = Step(Attribute(whole, name))
    if example is UNKNOWN and (stored is None or may_catch(tx)):
        return None
    if reader != "hasattr" and example is not UNKNOWN:
        absent = example if default else UNKNOWN
        if not guard_kind(
            trace, tx, real, owner.source, name, lambda it: getattr(it, name, absent)
        ):
            return None
    step.example, step.is_inert, step.is_stateful = example, True, stored is not None
    trace.part(Writes).show(trace, tx, step)
    return record(trace, tx, step)


def store_attribute(trace: Trace, tx: Translator, name: str) -> bool:
    """Carry out STORE_ATTR, because `Module.__setattr__` would look at the value."""
    value, owner = map(unwrap, tx.stack[-2:])
    is_logger = issubclass(type(real_value(owner)), logging.Logger)
    if not (_must_keep(trace, value) or is_logger) or not _is_plain(value):
        return False
    if not _may_keep(trace, owner, name, is_read=False):
        return False
    owner = owner.realize()
    is_function = type(real_value(owner)) is FunctionType
    if (is_logger or is_function) and guess.may_speculate(trace, tx):
        if _keep(trace, tx, owner, name, value) is None:  # Dynamo could not store it
            return False
    elif not side_effects.store_field(trace.output, owner, name, value):
        return False
    tx.popn(2)
    return True


def divert(trace: Trace, owner: Variable, name: str, value: Variable) -> Variable | None:
    """Return what Dynamo should store instead, if the plan takes care of this write."""
    tx, value = trace.output.current_tx, unwrap(value)
    if is_in_whole_helper(trace) or not _must_keep(trace, value):
        return None
    if variables.is_new(owner):
        # A local that a nested function also uses.
        is_conditional = trace.condition is not None and open_proofs(trace)[-1].is_older(owner)
        if not is_conditional or not is_a(owner, names.CellVariable):
            return None
        earlier = side_effects.cell_contents(trace.output, owner)
        if earlier is None:
            return value
        test, trace.condition = trace.condition, None
        chosen = branches.choose(trace, tx, test, value, earlier)  # type: ignore[arg-type]
        trace.condition = test
        return chosen
    if owner.source is None or trace.region is not None or not _is_plain(value):
        return None
    return _keep(trace, tx, owner, name, value) if guess.may_speculate(trace, tx) else None


def finish(trace: Trace, tx: Translator) -> None:
    """Take the writes that the plan makes out of Dynamo's table, once the graph ends."""
    kept = trace.part(_Kept)
    for owner, name, written in kept.writes:
        if is_a(_pending(trace, owner, name), names.DeletedVariable):  # Dynamo would do that first
            trace.deny(ingredients(written))
    if kept.first_writes:
        _deny_if_read_otherwise(trace, tx, kept)
    table = side_effects.all_stored_fields(trace.output) if kept.markers else {}
    stored = [
        (owner, name) for owner in table if not variables.is_new(owner) for name in table[owner]
    ]
    for owner, name in [place for place in stored if id(_pending(trace, *place)) in kept.markers]:
        side_effects.forget_field(trace.output, owner, name)


def _deny_if_read_otherwise(trace: Trace, tx: Translator, kept: _Kept) -> None:
    """Trace again if an alias, a subclass or `__dict__` may read a kept attribute."""
    held = [[*frame.stack, *frame.symbolic_locals.values()] for frame in frames_of(tx)]
    stored = [*trace.changes, *side_effects.all_stored_fields(trace.output).values()]
    sources = [
        *guarded_sources(trace.output),
        *(v.source for v in variables.variables_in([held, stored])),
    ]
    names_read = set(map(variables.last_name, sources))
    for name, first in kept.first_writes.items():
        later = inputs_of(trace.steps[first:])
        if name in names_read or any(variables.last_name(item.origin) == name for item in later):
            trace.deny(step for marker in kept.by_name[name] for step in ingredients(marker))


def _keep(
    trace: Trace, tx: Translator, owner: Variable, name: str, value: Variable
) -> HostValue | None:
    kept, writes = trace.part(_Kept), trace.part(Writes)
    keeper, condition, place = Keeper(trace, tx), trace.condition, writes.attribute(owner, name)
    if (new := keeper.exactly(value)) is None:
        return None
    pending = _pending(trace, owner, name)
    if condition is not None and pending is not None and not _is_plain(pending):
        open_proofs(trace)[-1].object_to(f"replaces what the program has put in `{name}`")
    is_object = is_a(owner, names.UserDefinedObjectVariable)
    kind: Any = type(real_value(owner))
    is_bare = kind.__setattr__ is object.__setattr__  # then the builtin does the same, faster
    setter = "builtins.setattr" if is_bare else "set_field"
    store = runtime_call(setter, *place[1:], new) if is_object else None
    written = Step(store or runtime_call("store", *place, new), path_for(tx, owner))
    writes.show(trace, tx, written)
    keeper.write(written)
    kept.writes.append((owner, name, written))
    trace.condition = None
    if condition is None:
        marker = Step(new, example=try_out(new), is_number=getattr(new, "is_number", False))
    else:
        is_global = is_a(owner, names.NewGlobalVariable)
        now = Operation("[]", place[1:]) if is_global else Attribute(place[1], name)
        marker = Step(now, written.path)
        marker.is_stateful, marker.is_inert, marker.example = True, True, try_out(new)
        marker.objection = branches.objection(
            trace, f"sets `{name}`, which the program goes on to use"
        )
    result = record(trace, tx, marker)
    trace.condition = condition

    kept.markers[id(result)] = result
    if not is_a(owner, names.CellVariable):
        kept.first_writes.setdefault(name, len(trace.steps))
        kept.by_name.setdefault(name, []).extend([written, marker])
    kept.attributes[id(real_value(owner)), name] = result, condition is None
    return result


def _pending(trace: Trace, owner: Variable, name: str) -> Variable | None:
    return side_effects.stored_fields(trace.output, owner).get(name)


def _must_keep(trace: Trace, value: Variable) -> bool:
    return trace.condition is not None or has_host_value(value)


def _is_plain(value: Variable) -> bool:
    """Return whether a value is a scalar, or has a part that only the plan will have."""
    is_constant = is_unrealized(value) or is_a(value, names.ConstantVariable)
    return has_host_value(value) or (is_constant and type(real_value(value)) in SCALARS)


def _may_keep(trace: Trace, owner: Variable, name: str, *, is_read: bool = True) -> bool:
    """Return whether an attribute holds a plain value, and using it runs no code."""
    real: Any = real_value(owner)
    if real is UNKNOWN or owner.source is None or not may_keep_here(trace):
        return False
    kind: Any = type(real)
    if kind.__setattr__ not in _PLAIN_SETTERS or kind.__getattribute__ not in _PLAIN_GETTERS:
        return False
    if isinstance(real, torch.Tensor) or (
        isinstance(real, logging.Logger) and name in _LOGGER_FIELDS
    ):
        return False
    value = inspect.getattr_static(real, name, UNKNOWN)
    if value is not UNKNOWN:
        return type(value) in SCALARS or (not is_read and is_plain_data(value))
    fallback = getattr(kind, "__getattr__", None)
    has_room = hasattr(real, "__dict__")
    return has_room and (
        fallback is None or (fallback is torch.nn.Module.__getattr__ and not hasattr(real, name))
    )
