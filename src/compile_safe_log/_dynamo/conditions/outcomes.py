"""Guard on the outcome of a test such as `step % 100 == 0`, and not on the number in it.

There are then two graphs, and the silent one has none of the work of the log line.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from compile_safe_log._dynamo.tracing.guards import guard_together
from compile_safe_log._dynamo.tracing.steps import Input, Step, ingredients, inputs_of
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan.nodes import Items
from compile_safe_log._plan.text import function_source, load_function

# Tests with different periods give a graph for each combination, and Dynamo stops at eight.
_MOST_VERSIONS = 4
_MOST_STEPS = 200


class _Decided(dict[Step, bool]):
    """The tests that this graph takes to be settled."""


def decide(trace: Trace, test: Step) -> bool | None:
    """Return a test's outcome on this step, and guard on it. None if no guard could."""
    if not trace.has_guards or trace.region is not None:
        return None
    steps = _steps_for(trace, [test])
    if len(steps) > _MOST_STEPS or any(step.is_stateful or step.conditions for step in steps):
        return None
    if trace.history.versions >= _MOST_VERSIONS:
        return None
    if (found := _from_entry(steps)) is None:
        return None
    try:
        outcome = bool(found[0](*(item.real for item in found[1])))
    except Exception:  # eager code raises here too
        return None
    trace.part(_Decided)[test] = outcome
    return outcome


def guard_all(trace: Trace) -> None:
    """Add one guard for all decided tests, so that a deep model pays for one call."""
    if decided := trace.part(_Decided):
        together = Step(Items(list, list(decided)))
        found = _from_entry([*_steps_for(trace, list(decided)), together])
        assert found is not None
        (compute, leaves), expected = found, list(decided.values())
        places = dict.fromkeys(f"{s.path[-1][0].filename}:{s.path[-1][1]}" for s in decided)
        claim = f"the test at {', '.join(places)} has the same outcome"
        guard_together(trace, [i.origin for i in leaves], claim, lambda *v: compute(*v) == expected)


def _steps_for(trace: Trace, tests: Sequence[Step]) -> list[Step]:
    needed = set().union(*map(ingredients, tests))
    found: list[Step] = []
    for step in reversed(trace.steps):
        if len(found) == len(needed):
            break
        if step in needed:
            found.append(step)
    return found[::-1]


def _from_entry(
    steps: Sequence[Step],
) -> tuple[Callable[..., Any], list[Input]] | None:
    """Return a function that computes the last step, and its arguments. None if the graph must."""
    inputs = inputs_of(steps)
    if any(item.variable is not None for item in inputs):
        return None
    loaded = [item for item in inputs if item.origin is not None]
    fixed = [item for item in inputs if item.origin is None]
    function = load_function(function_source(steps, [*fixed, *loaded]))
    return functools.partial(function, *(item.real for item in fixed)), loaded
