"""Every object from outside that Dynamo has looked into, also where it has since forgotten that.

Dynamo lists them in its table of side effects. Before a subgraph it copies the table, and
afterwards it goes on with the copy, which lacks what only the subgraph has read.
"""

from __future__ import annotations

from collections.abc import Iterable

from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.protocols import SideEffects, Variable
from compile_safe_log._dynamo.internals.translators import built_variables
from compile_safe_log._dynamo.internals.variables import (
    builtin_part,
    entries_of,
    is_a,
    is_new,
    literal_value,
)
from compile_safe_log._dynamo.tracing.trace import Trace

# By the id of the object, which is held so that the id stays its own.
Seen = dict[int, tuple[object, Variable]]


class _Tables:
    def __init__(self) -> None:
        self.copied: SideEffects | None = None  # a subgraph may still be adding to it
        self.seen: Seen = {}
        self.variables: set[Variable] = set()  # an object that was forgotten may get a second
        self.changed: set[Variable] = set()  # outside any subgraph

    def gather(self, table: SideEffects | None) -> None:
        if table is not None:
            known = table.id_to_variable
            self.seen.update((id(i), (i, known[id(i)])) for i in table.keepalive if id(i) in known)
            self.variables.update(known.values())


def note_copy(trace: Trace, table: SideEffects) -> None:
    tables = trace.part(_Tables)
    if tables.copied is not table:
        tables.gather(tables.copied)
        tables.copied = table


def note_change(trace: Trace, owner: Variable) -> None:
    if trace.region is None and not is_new(owner):
        trace.part(_Tables).changed.add(owner)


def seen_objects(trace: Trace) -> Seen:
    tables = trace.part(_Tables)
    tables.gather(tables.copied)
    tables.gather(trace.output.side_effects)
    return tables.seen


def may_be_viewed(trace: Trace, containers: Iterable[object]) -> bool:
    """Dynamo copies a `keys()` view from outside, and does not know of which dict it is."""
    views = [view for view in built_variables(trace.output) if is_a(view, names.DictKeySetVariable)]
    copies = [{literal_value(key.vt) for key in entries_of(view)} for view in views]
    dicts = (item for item in containers if isinstance(item, dict))
    return any(dict.keys(item) == keys for item in dicts for keys in copies)


def is_change_forgotten(trace: Trace) -> bool:
    """Dynamo writes back only what is in its table."""
    tables = trace.part(_Tables)
    tables.gather(tables.copied)
    forgotten = tables.variables.difference(trace.output.side_effects.id_to_variable.values())
    return not tables.changed.isdisjoint([*forgotten, *map(builtin_part, forgotten)])
