"""The writes that Dynamo is known to follow within one graph, and to write back.

It reads an old value after some other writes, and loses a few. The break at a log call hides that,
so a frame that makes any write but these keeps its breaks.
"""

from __future__ import annotations

import builtins
import collections
import logging
from types import FunctionType, ModuleType

from compile_safe_log._dynamo.capture.writes import Writes
from compile_safe_log._dynamo.internals import names, side_effects
from compile_safe_log._dynamo.internals.protocols import Variable
from compile_safe_log._dynamo.internals.variables import builtin_part, is_a, last_name, real_value
from compile_safe_log._dynamo.tracing import purity
from compile_safe_log._dynamo.tracing.outside import Outside, guard_apart, namespace_of
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan.nodes import UNKNOWN
from compile_safe_log._policy import refusals


class _Imports:
    follow_a_write = False


def note_import(trace: Trace) -> None:
    """Record an `import`, which reads a module afresh, without the frame's writes to it."""
    scopes = names.NewGlobalVariable, names.PythonModuleVariable
    if any(is_a(owner, *scopes) for owner, _ in trace.part(Writes).locations):
        trace.part(_Imports).follow_a_write = True


def check(trace: Trace) -> None:
    """Trace again without deferring, unless each write of a finished frame is a safe one."""
    locations, outside = trace.part(Writes).locations, trace.part(Outside)
    if any(
        is_a(it, names.LoggingLoggerVariable) for it in side_effects.all_stored_fields(trace.output)
    ):
        trace.leave_frame(refusals.lost_write("a logger"))  # which torch 2.16 traces and forgets
    if not trace.decisions:
        return
    tracked = {*side_effects.tracked_variables(trace.output)}
    tracked |= {builtin_part(item) for item in tracked}
    for owner, _ in locations:
        if type(real := outside.real(owner)) is not set and isinstance(real, set):
            trace.leave_frame(refusals.lost_write("a subclass of set"))
        if owner not in tracked and real is not UNKNOWN:
            trace.leave_frame(refusals.lost_write("an object that a subgraph was first to read"))
    if trace.must_compile:
        return  # the results are those of the frame without its log lines
    routes = outside.routes() if locations else collections.Counter()
    for owner, name in locations:
        if what := _why_unsafe(trace, owner, name, routes):
            trace.leave_frame(refusals.unsafe_write(what))
    if trace.part(_Imports).follow_a_write:
        trace.leave_frame(refusals.unsafe_write("a global, and then imports"))
    if _writes_an_array(trace):
        trace.leave_frame(refusals.unsafe_write("a NumPy array"))
    changed = {owner for owner, name in locations if name is not None and owner in outside}
    guard_apart(trace, (outside[owner] for owner in changed), only_arguments=True)


def _why_unsafe(
    trace: Trace, owner: Variable, name: str | None, routes: collections.Counter[int]
) -> str:
    """Return what has been written, or "" if that is safe."""
    if is_a(owner, names.CellVariable, names.TensorVariable):
        return ""
    real, scope = trace.part(Outside).real(owner), trace.output.root_tx.f_globals
    real = real_value(owner) if real is UNKNOWN else real
    kind, own_routes = type(real), int(owner in trace.part(Outside) or name is None)
    if is_a(owner, names.NewGlobalVariable):
        store, is_safe = scope, name in scope or name not in vars(builtins)
    elif issubclass(kind, ModuleType):
        store = vars(real)
        own_routes = int(any(item.real is real for item in trace.part(Outside).values()))
        is_safe = name in store and store is not scope and real is not builtins
    elif name is not None:
        store = namespace_of(real)
        is_safe = real is not UNKNOWN and not issubclass(kind, (type, FunctionType, logging.Logger))
    else:
        store, is_safe = real, issubclass(kind, (list, collections.deque, set, dict))
        is_safe &= not last_name(owner.source).startswith("__")  # such as a function's defaults
        is_safe &= not (issubclass(kind, dict) and dict.__contains__(real, "__builtins__"))
    what = f"`{name}`" if name else f"a {'container' if real is UNKNOWN else kind.__name__}"
    if not is_safe:
        return what
    return f"{what}, which it can also read another way" if routes[id(store)] > own_routes else ""


def _writes_an_array(trace: Trace) -> bool:
    """Return whether the graph writes to an array from outside, whose memory a tensor may share."""
    nodes = list(trace.output.graph.nodes)
    inputs = (node for node in nodes if "grapharg" in node.meta)
    arrays = [n for n in inputs if is_a(n.meta["grapharg"].source, names.NumpyTensorSource)]
    storages = purity.storages_of(node.meta["example_value"] for node in arrays)
    writes = (purity.written_by(node, trace.output.nn_modules) for node in nodes if storages)
    return any(storages & purity.storages_of(fakes) for fakes in writes)
