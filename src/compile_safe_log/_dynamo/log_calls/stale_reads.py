"""Changes that Dynamo loses sight of within one graph, which a break at a log call would hide."""

from __future__ import annotations

import inspect
from types import FunctionType, ModuleType
from typing import Any

from compile_safe_log._dynamo.capture.writes import Writes, has_new_item
from compile_safe_log._dynamo.conditions import containers
from compile_safe_log._dynamo.internals import names, variables
from compile_safe_log._dynamo.internals.protocols import Source, Translator, Variable
from compile_safe_log._dynamo.internals.variables import is_a, is_unrealized, real_value, unwrap
from compile_safe_log._dynamo.tracing.guards import guard_that, guard_together
from compile_safe_log._dynamo.tracing.seen_objects import (
    is_change_forgotten,
    may_be_viewed,
    seen_objects,
)
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan.nodes import UNKNOWN
from compile_safe_log._policy import refusals

_DICT_READERS = "get", "setdefault", "pop", "items", "values", "keys", "copy"


class _Apart(dict[tuple[Source, Source], None]):
    """Pairs of objects of which one was written and the other then read, under one name."""


class _Absent(dict[tuple[Source, str], object]):
    """Names that were asked of a module or a function that lacks them. Dynamo has no guard."""


def note_asked(trace: Trace, owner: Variable, name: str) -> None:
    """Dynamo, and not the plan, is about to answer `getattr` or `hasattr`."""
    real = real_value(owner)
    is_absent = type(real) in (ModuleType, FunctionType) and name not in vars(real)
    if is_absent and owner.source is not None:
        trace.part(_Absent)[owner.source, name] = real


def check(trace: Trace, owner: Variable, name: str) -> None:
    """An attribute is about to be read. Dynamo looks for a pending write on that variable alone."""
    if not trace.has_logged and not trace.steps:
        return
    if name in _DICT_READERS:
        check_items(trace, owner)
    _check_own_dict(trace, owner, name)
    if not trace.has_logged:
        return
    real, table = real_value(owner), trace.output.side_effects.store_attr_mutations
    # A class's `__dict__` lacks what the frame has set, and so does a function's on torch 2.14.
    is_behind = name == "__dict__" and issubclass(type(real), (type, FunctionType))
    if is_behind and any(real_value(it) is real for it in (*trace.part(Writes).changed, *table)):
        trace.leave_frame(refusals.read_another_way("an attribute as an item"))
    if name not in trace.part(Writes).names:
        return
    for other in [other for other, fields in table.items() if name in fields]:
        if other is owner or other.source is None:
            continue
        if _may_miss(trace, owner, name, other):
            raise names.Unsupported(f"`{name}` is read by another route than it was written")
        written = real_value(other)
        is_argument = is_a(other.source, names.LocalSource) or is_a(owner.source, names.LocalSource)
        is_alike = written is not real and type(written) is type(real)
        if is_alike and is_argument and owner.source is not None:
            trace.part(_Apart)[other.source, owner.source] = None


def _may_miss(trace: Trace, owner: Variable, name: str, other: Variable) -> bool:
    """False if reading `owner` surely finds the write to `other`, or has nothing to do with it."""
    real, written = real_value(owner), real_value(other)
    if (scope := _scope_of(trace, other)) is not None:
        # An `import` makes a new variable, while an unrealized one will become the one that Dynamo has.
        return _dict_of(owner) is scope and not (written is real and is_unrealized(owner))
    if not issubclass(type(written), type) or written is real:
        return False
    if is_a(owner, names.SuperVariable):
        owner = unwrap(variables.field(owner, "objvar") or owner)
        real, is_own = real_value(owner), False
    elif (own := _pending_on(trace, owner).get(name)) is not None:
        is_own = not is_a(own, names.DeletedVariable)
    else:
        is_own = name in (_dict_of(owner) or ())
    kind = variables.python_type(owner) if real is UNKNOWN else type(real)
    if kind is None:
        return True
    bases = (*kind.__mro__, *real.__mro__) if issubclass(type(real), type) else kind.__mro__
    return not is_own and any(written is base for base in bases)


def check_items(trace: Trace, container: Variable) -> None:
    """Items are about to be read. They may be those of a `__dict__`, set as attributes."""
    if not trace.has_logged or not trace.part(Writes).names:
        return
    effects, real, container = trace.output.side_effects, real_value(container), unwrap(container)
    if issubclass(type(real), dict) or (
        is_a(container, names.ConstDictVariable) and container.source
    ):
        for fields in map(_dict_of, effects.store_attr_mutations):
            if real is fields or effects.id_to_variable.get(id(fields)) is container:
                trace.leave_frame(refusals.read_another_way("an attribute as an item"))


def check_global(trace: Trace, tx: Translator, name: str) -> None:
    """A global is about to be read. It may have been set in `globals()`, or on its module."""
    if not trace.has_logged or not (writes := trace.part(Writes)).names:
        return
    effects, scope = trace.output.side_effects, tx.f_globals
    whole = effects.id_to_variable.get(id(scope))
    if (
        whole in writes.changed
        and is_a(whole, names.ConstDictVariable)
        and has_new_item(whole, name)
    ):
        trace.leave_frame(refusals.read_another_way("an item as a global"))
    is_root = scope is trace.output.root_tx.f_globals
    for owner, fields in effects.store_attr_mutations.items() if name in writes.names else ():
        written = _scope_of(trace, owner) if name in fields else None
        # Dynamo finds a name that is there already: as a global, or on any other module.
        is_found = (
            written is scope and name in scope and is_a(owner, names.NewGlobalVariable) == is_root
        )
        if not is_found and (written is scope or written is tx.f_builtins):
            trace.leave_frame(refusals.read_another_way("an attribute as a global"))


def _scope_of(trace: Trace, owner: Variable) -> object:
    """The globals that a write to this variable goes to, if it is a global or a module."""
    if is_a(owner, names.NewGlobalVariable):
        return trace.output.root_tx.f_globals
    return _dict_of(owner) if issubclass(type(real_value(owner)), ModuleType) else None


def _pending_on(trace: Trace, owner: Variable) -> dict[str, Variable]:
    effects = trace.output.side_effects
    tracked = effects.id_to_variable.get(id(real_value(owner)), owner)
    return effects.store_attr_mutations.get(tracked, {})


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


def _dict_of(owner: Variable) -> Any:
    try:
        return object.__getattribute__(real_value(owner), "__dict__")
    except AttributeError:
        return None


def _guard_absent(trace: Trace, source: Source, owner: object, name: str) -> None:
    guard_that(trace, source, owner, f"it has no {name}", lambda it: name not in vars(it))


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
    for (source, name), real in trace.part(_Absent).items():
        if name in trace.part(Writes).names:
            _guard_absent(trace, source, real, name)
    effects = trace.output.side_effects
    if any(is_a(owner, names.LoggingLoggerVariable) for owner in effects.store_attr_mutations):
        # Torch 2.16 traces such a write, and never makes it.
        trace.leave_frame(refusals.lost_write("logger", "Keep that state in another object."))
    changed = {owner for owner in trace.part(Writes).changed if not variables.is_new(owner)}
    scopes = {id(_scope_of(trace, owner)) for owner in effects.store_attr_mutations} - {id(None)}
    if scopes and not scopes.isdisjoint(seen_objects(trace)):
        trace.leave_frame(refusals.read_another_way("a global as an item"))
    if any(it.source and variables.last_name(it.source) == "__kwdefaults__" for it in changed):
        trace.leave_frame(refusals.read_another_way("a function's default"))
    if trace.decisions and is_change_forgotten(trace):
        advice = "Read the object before the subgraph or the hook does."
        trace.leave_frame(refusals.lost_write("value that a subgraph was first to read", advice))
    if trace.decisions and (
        dicts := {owner for owner in changed if is_a(owner, names.ConstDictVariable)}
    ):
        seen = seen_objects(trace).values()
        if may_be_viewed(trace, [real for real, it in seen if variables.builtin_part(it) in dicts]):
            trace.leave_frame(refusals.read_another_way("a view of a dict's keys"))
    sets = [owner for owner in changed if is_a(owner, names.SetVariable)]
    for whole in effects.id_to_variable.values() if sets and trace.decisions else ():
        # A change to a subclass of set is never written back.
        part = variables.builtin_part(whole)
        if part is not whole and any(part is owner for owner in sets):
            trace.leave_frame(refusals.lost_write("subclass of set", "Use a plain set."))
