"""Refuse a call that could read, through an object, a tensor that the graph changes after it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from compile_safe_log._dynamo.capture.writes import Writes
from compile_safe_log._dynamo.internals.variables import fake_of
from compile_safe_log._dynamo.tracing.guards import guard_together
from compile_safe_log._dynamo.tracing.purity import storages_of, written_by
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan.nodes import Input, Step
from compile_safe_log._policy import refusals
from compile_safe_log._policy.held_tensors import tensors_held_by


def check(trace: Trace, steps: Sequence[Step]) -> None:
    """Called once the graph is complete."""
    readers = [step for step in steps if step.live_inputs]
    graph_nodes = list(trace.output.graph.nodes) if readers else []
    order = {node: index for index, node in enumerate(graph_nodes)}
    last_writes = {
        storage: order[node]
        for node in graph_nodes
        for storage in storages_of(written_by(node, trace.output.nn_modules))
    }
    if not last_writes:
        return

    def last_write(fake: object) -> int:
        return max(last_writes.get(storage, -1) for storage in storages_of([fake]))

    arguments = [
        (last_write(node.meta.get("example_value")), node.meta["grapharg"])
        for node in graph_nodes
        if "grapharg" in node.meta
    ]
    stored = trace.part(Writes).values
    stored_until = max(
        (last_write(fake_of(s.variable)) for s in stored if s.has_tensor), default=-1
    )
    stale, cleared = [], set[Input]()
    for step in readers:
        start = order.get(step.position, -1)
        written = [argument for index, argument in arguments if index > start]
        seen = [*step.live_inputs, *(item for item in stored if item.is_live)]
        # The earliest step that gets an object has the most writes still to come.
        unchecked = [item for item in seen if item not in cleared]
        if stored_until > start or not _stays_apart(trace, unchecked, written):
            stale.append(step)
        else:
            cleared.update(unchecked)
    if (
        untried := {step.site for step in stale if step.may_get_copies}
        - trace.memory.copies_containers
    ):
        trace.memory.copies_containers |= untried
        trace.restart()
    if stale:
        trace.refuse(stale, refusals.changed_tensor())


def _stays_apart(trace: Trace, objects: Sequence[Input], written: Sequence[Any]) -> bool:
    """Whether the objects hold none of the written tensors. If so, that is guarded from now on."""
    if not objects or not written:
        return True
    loaded = [item for item in objects if item.origin is not None]
    fixed = [item.real for item in objects if item.origin is None]
    count = len(loaded)

    def are_apart(*values: object) -> bool:
        held = tensors_held_by([*fixed, *values[:count]], torch.Tensor)
        return held == [] or (
            held is not None and not storages_of(held) & storages_of(values[count:])
        )

    if not are_apart(*(item.real for item in loaded), *(item.example for item in written)):
        return False
    sources = [*(item.origin for item in loaded), *(item.source for item in written)]
    claim = "an object that is logged holds no tensor that the graph changes afterwards"
    guard_together(trace, sources, claim, are_apart)
    return True
