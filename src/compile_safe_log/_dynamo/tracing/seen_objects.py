"""Every object from outside that Dynamo has looked into, also where it has since forgotten that.

Dynamo lists them in its table of side effects. Before a subgraph it copies the table, and
afterwards it goes on with the copy, which lacks what only the subgraph has read.
"""

from __future__ import annotations

from compile_safe_log._dynamo.internals.protocols import SideEffects, Variable
from compile_safe_log._dynamo.tracing.trace import Trace

# By the id of the object, which is held so that the id stays its own.
Seen = dict[int, tuple[object, Variable]]


class _Tables:
    def __init__(self) -> None:
        self.copied: SideEffects | None = None  # a subgraph may still be adding to it
        self.seen: Seen = {}


def note_copy(trace: Trace, table: SideEffects) -> None:
    tables = trace.part(_Tables)
    if tables.copied is not table:
        _gather(tables.seen, tables.copied)
        tables.copied = table


def seen_objects(trace: Trace) -> Seen:
    tables = trace.part(_Tables)
    for table in tables.copied, trace.output.side_effects:
        _gather(tables.seen, table)
    return tables.seen


def _gather(seen: Seen, table: SideEffects | None) -> None:
    if table is not None:
        known = table.id_to_variable
        seen.update((id(i), (i, known[id(i)])) for i in table.keepalive if id(i) in known)
