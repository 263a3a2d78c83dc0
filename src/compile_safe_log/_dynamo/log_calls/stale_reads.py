"""Changes that Dynamo loses sight of within one graph, which a break at a log call would hide."""

from __future__ import annotations

import inspect
from types import FunctionType, ModuleType

from compile_safe_log._dynamo.capture.writes import Writes, has_new_item
from compile_safe_log._dynamo.conditions import containers
from compile_safe_log._dynamo.internals import names, variables
from compile_safe_log._dynamo.internals.protocols import Source, Translator, Variable
from compile_safe_log._dynamo.internals.variables import is_a, real_value, settled
from compile_safe_log._dynamo.tracing.guards import guard_together
from compile_safe_log._dynamo.tracing.seen_objects import (
    is_change_forgotten,
    may_be_viewed,
    seen_objects,
)
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._policy import refusals

_DICT_READERS = "get", "setdefault", "pop", "items", "values", "keys", "copy"


class _Apart(dict[tuple[Source, Source], None]):
    """Pairs of objects of which one was written and the other then read, under one name."""


def check(trace: Trace, owner: Variable, name: str) -> None:
    """An attribute is about to be read. Dynamo looks for a pending write on that object alone."""
    if not trace.has_logged and not trace.steps:
        return
    if name in _DICT_READERS:
        check_items(trace, owner)
    _check_own_dict(trace, owner, name)
    if name == "__dict__" and trace.has_logged and type(real := real_value(owner)) is FunctionType:
        # On torch 2.14, a function's `__dict__` lacks the attributes that the frame has set.
        if any(real_value(other) is real for other in trace.part(Writes).changed):
            trace.leave_frame(refusals.read_another_way("an attribute as an item"))
    if not trace.has_logged or name not in trace.part(Writes).names:
        return
    real, table = real_value(owner), trace.output.side_effects.store_attr_mutations
    for other in [other for other, fields in table.items() if name in fields]:
        written = real_value(other)
        if written is real or other.source is None:
            continue
        bases = real.__mro__ if isinstance(real, type) else type(real).__mro__
        is_inherited = any(written is base for base in bases) and name not in getattr(
            real, "__dict__", ()
        )
        is_global = is_a(other, names.Global) and type(real) is ModuleType
        if is_inherited or (is_global and vars(real) is trace.output.root_tx.f_globals):
            raise names.Unsupported(f"`{name}` is read by another route than it was written")
        is_argument = is_a(other.source, names.LocalSource) or is_a(owner.source, names.LocalSource)
        if type(written) is type(real) and is_argument and owner.source is not None:
            trace.part(_Apart)[other.source, owner.source] = None


def check_items(trace: Trace, container: Variable) -> None:
    """Items are about to be read. They may be those of a `__dict__`, set as attributes."""
    if not trace.has_logged or not trace.part(Writes).names:
        return
    effects, real, container = trace.output.side_effects, real_value(container), settled(container)
    if issubclass(type(real), dict) or (is_a(container, names.Dict) and container.source):
        for owner in effects.store_attr_mutations:
            is_global = is_a(owner, names.Global)
            fields = trace.output.root_tx.f_globals if is_global else _dict_of(owner)
            if real is fields or effects.id_to_variable.get(id(fields)) is container:
                trace.leave_frame(refusals.read_another_way("an attribute as an item"))


def check_global(trace: Trace, tx: Translator, name: str) -> None:
    """A global is about to be read. It may have been set in `globals()`, or on its module."""
    if not trace.has_logged or not (writes := trace.part(Writes)).names:
        return
    effects, scope = trace.output.side_effects, tx.f_globals
    whole = effects.id_to_variable.get(id(scope))
    if whole in writes.changed and is_a(whole, names.Dict) and has_new_item(whole, name):
        trace.leave_frame(refusals.read_another_way("an item as a global"))
    # Dynamo reads the globals of any other module as its attributes.
    if name in writes.names and scope is trace.output.root_tx.f_globals:
        for owner, fields in effects.store_attr_mutations.items():
            if name in fields and _dict_of(owner) is scope:
                trace.leave_frame(refusals.read_another_way("an attribute as a global"))


def _check_own_dict(trace: Trace, owner: Variable, name: str) -> None:
    """The attribute may have been set as an item of its owner's `__dict__`."""
    if (fields := _dict_of(owner)) is None:
        return
    whole = trace.output.side_effects.id_to_variable.get(id(fields))
    is_changed = whole is not None and variables.builtin_part(whole) in trace.part(Writes).changed
    kept = containers.steps_on(trace, fields)
    if not (kept or (is_changed and trace.has_logged)):
        return
    if not inspect.isroutine(inspect.getattr_static(type(real_value(owner)), name, None)):
        if kept:
            trace.deny(kept)
        trace.leave_frame(refusals.read_another_way("an item as an attribute"))


def _dict_of(owner: Variable) -> object:
    try:
        return object.__getattribute__(real_value(owner), "__dict__")
    except AttributeError:
        return None


def finish(trace: Trace) -> None:
    """Called at the end of a graph in which something was logged."""
    if sources := [source for pair in trace.part(_Apart) for source in pair]:
        claim = "an argument that is changed is not another that is read"
        guard_together(
            trace,
            sources,
            claim,
            lambda *v: all(a is not b for a, b in zip(v[::2], v[1::2], strict=True)),
        )
    effects = trace.output.side_effects
    if any(is_a(owner, names.Logger) for owner in effects.store_attr_mutations):
        # Torch 2.16 traces such a write, and never makes it.
        trace.leave_frame(refusals.lost_write("logger", "Keep that state in another object."))
    changed = {owner for owner in trace.part(Writes).changed if not variables.is_new(owner)}
    if trace.decisions and is_change_forgotten(trace):
        advice = "Read the object before the subgraph or the hook does."
        trace.leave_frame(refusals.lost_write("value that a subgraph was first to read", advice))
    if trace.decisions and (dicts := {owner for owner in changed if is_a(owner, names.Dict)}):
        seen = seen_objects(trace).values()
        if may_be_viewed(trace, [real for real, it in seen if variables.builtin_part(it) in dicts]):
            trace.leave_frame(refusals.read_another_way("a view of a dict's keys"))
    sets = [owner for owner in changed if is_a(owner, names.Set)]
    for whole in effects.id_to_variable.values() if sets and trace.decisions else ():
        # A change to a subclass of set is never written back.
        part = variables.builtin_part(whole)
        if part is not whole and any(part is owner for owner in sets):
            trace.leave_frame(refusals.lost_write("subclass of set", "Use a plain set."))
