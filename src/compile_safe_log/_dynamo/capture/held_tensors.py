"""Refuse a call that could read, through an object, a tensor that the graph changes after it."""

from __future__ import annotations

from collections.abc import Sequence
from gc import get_referents
from typing import Any

import torch

from compile_safe_log._dynamo.capture.writes import Writes
from compile_safe_log._dynamo.internals.variables import fake_of
from compile_safe_log._dynamo.tracing.guards import guard_that
from compile_safe_log._dynamo.tracing.outside import namespace_of
from compile_safe_log._dynamo.tracing.purity import storages_of, written_by
from compile_safe_log._dynamo.tracing.steps import Input, Step
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._dynamo.tracing.verdicts import Verdict
from compile_safe_log._plan.nodes import SCALARS
from compile_safe_log._policy import refusals
from compile_safe_log._policy.held_tensors import tensors_held_by

_MOST_FIELDS = 64


def check(trace: Trace, steps: Sequence[Step]) -> None:
    """Trace again if a step of a finished graph is given an object that is not known to be safe."""
    readers = [step for step in steps if step.live_inputs]
    nodes = list(trace.output.graph.nodes) if readers else []
    order = {node: index for index, node in enumerate(nodes)}
    last_writes = {
        storage: order[node]
        for node in nodes
        for storage in storages_of(written_by(node, trace.output.nn_modules))
    }
    if not last_writes:
        return

    def last_write(fake: object) -> int:
        return max(last_writes.get(storage, -1) for storage in storages_of([fake]))

    inputs = (node for node in nodes if "grapharg" in node.meta)
    arguments = [(last_write(n.meta.get("example_value")), n.meta["grapharg"]) for n in inputs]
    stored_until = max(map(last_write, map(fake_of, trace.part(Writes).tensors)), default=-1)
    stale, cleared = [], set[Input]()
    for step in readers:
        start = order.get(step.position, -1)
        written = [argument.example for index, argument in arguments if index > start]
        # The earliest step that gets an object has the most writes still to come.
        unchecked = [item for item in step.live_inputs if item not in cleared]
        if stored_until > start or (written and _may_hold(trace, step, unchecked, written)):
            stale.append(step)
        else:
            cleared.update(step.live_inputs)
    sites = {step.site for step in stale if step.may_get_copies}
    if untried := [site for site in sites if (Verdict.COPY, site) not in trace.verdicts]:
        trace.restart_with(Verdict.COPY, untried)
    if stale:
        trace.refuse(stale, refusals.changed_tensor())


def _may_hold(trace: Trace, step: Step, objects: Sequence[Input], written: Sequence[Any]) -> bool:
    """Return whether the objects may lead to one of these tensors, on this step or a later one.

    A cheap guard can tell only for a flat object. Those of a `deferred` function or a metric, and
    any where a break is an error, are judged by what they hold now.
    """
    if not trace.must_compile and not step.is_trusted:
        if not trace.has_guards or not all(_is_flat(item.real) for item in objects):
            return True
        for item in objects:
            guard_that(trace, item.origin, item.real, "it holds only numbers and text", _is_flat)
    held = tensors_held_by([item.real for item in objects], torch.Tensor)
    return held is None or bool(storages_of(held) & storages_of(written))


def _is_flat(real: object) -> bool:
    """Return whether an object is a few fields that hold scalars, as a set of options is."""
    fields = namespace_of(real)
    if type(fields) is not dict or len(fields) > _MOST_FIELDS:
        return False
    parts = [*fields.values(), *get_referents(real)]
    return all(type(part) in SCALARS or part is fields or part is type(real) for part in parts)
