"""Seam: Dynamo's notes of the Python objects that the frame reads and changes."""

from __future__ import annotations

from typing import Any

from compile_safe_log import _state
from compile_safe_log._dynamo.capture.writes import Writes
from compile_safe_log._dynamo.internals import names, side_effects
from compile_safe_log._dynamo.internals.patches import Original, Patches
from compile_safe_log._dynamo.internals.protocols import Variable
from compile_safe_log._dynamo.internals.variables import is_a
from compile_safe_log._dynamo.kept import attributes, containers
from compile_safe_log._dynamo.log_calls import back_off
from compile_safe_log._dynamo.tracing.outside import Outside, Seen
from compile_safe_log._dynamo.tracing.trace import Trace, trace_of
from compile_safe_log._plan.nodes import SCALARS


def patch(patches: Patches) -> None:
    patches.wrap(names.STORE_ATTRIBUTE, _store_attribute)
    patches.wrap(names.MUTATION, _change_contents)
    patches.wrap(names.BUILD_VARIABLE, _build)


def _store_attribute(
    original: Original, effects: object, owner: Variable, name: str, value: Variable
) -> None:
    trace = _trace_of(effects)
    if trace is not None and "branches" in _state.seams:
        if (marker := attributes.divert(trace, owner, name, value)) is not None:
            original(owner, name, marker)
            return
    original()
    _note(trace, owner, name)


def _change_contents(original: Original, effects: object, container: Variable) -> None:
    original()
    _note(_trace_of(effects), container, None)


def _build(original: Original, builder: Any, value: object) -> Variable:
    variable: Variable = original()
    trace = trace_of(builder.tx.output)
    if trace is not None and not is_a(variable, names.LazyVariableTracker):
        if type(value) not in SCALARS:
            containers.note_read(trace, value)
            trace.part(Outside).setdefault(variable, Seen(value, builder.source))
        back_off.note_read(trace, builder.source, value, variable)
    return variable


def _trace_of(effects: object) -> Trace | None:
    output = side_effects.output_of(effects)
    return None if output is None else trace_of(output)


def _note(trace: Trace | None, owner: Variable, name: str | None) -> None:
    if trace is not None:
        trace.part(Writes).note(owner, name)
        trace.changes.append(owner)
