"""Seam: Dynamo's notes of the Python objects that the frame reads and changes."""

from __future__ import annotations

from compile_safe_log import _state
from compile_safe_log._dynamo.capture.writes import Writes
from compile_safe_log._dynamo.conditions import state
from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.patches import Original, Patches
from compile_safe_log._dynamo.internals.protocols import SideEffects, Variable
from compile_safe_log._dynamo.messages import late_text
from compile_safe_log._dynamo.tracing import log_only, seen_objects
from compile_safe_log._dynamo.tracing.trace import Trace, trace_of


def patch(patches: Patches) -> None:
    patches.wrap(names.STORE_ATTRIBUTE, _store_attribute)
    patches.wrap(names.MUTATION, _change_contents)
    patches.wrap(names.COPY_EFFECTS, _copy)


def _store_attribute(
    original: Original, effects: SideEffects, owner: Variable, name: str, value: Variable
) -> None:
    trace = _trace_of(effects)
    if trace is not None and "branches" in _state.seams:
        if (marker := state.divert(trace, owner, name, value)) is not None:
            original(owner, name, marker)
            return
    original()
    _note(trace, owner, name)


def _change_contents(original: Original, effects: SideEffects, container: Variable) -> None:
    original()
    _note(_trace_of(effects), container, None)


def _copy(original: Original, effects: SideEffects) -> object:
    if (trace := _trace_of(effects)) is not None:
        seen_objects.note_copy(trace, effects)
    return original()


def _trace_of(effects: SideEffects) -> Trace | None:
    output = effects.output_graph_weakref()
    return None if output is None else trace_of(output)


def _note(trace: Trace | None, owner: Variable, name: str | None) -> None:
    if trace is not None:
        trace.part(Writes).note(owner, name)
        log_only.note_change(trace, owner)
        late_text.note_change(trace, owner)
        seen_objects.note_change(trace, owner)
