"""Find out whether the compiled code changes something that a deferred call can see."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._policy.reach import Reach, reach_of


def reach_from(trace: Trace, value: object) -> Reach:
    # Real objects do not change during tracing, and a Reach keeps its root's id from being reused.
    if id(value) not in trace.reaches:
        reach = reach_of(value, torch.Tensor)
        if not reach.objects:
            return reach
        trace.reaches[id(value)] = reach
    return trace.reaches[id(value)]


def is_changed(trace: Trace, reach: Reach) -> bool:
    """Whether the frame has, so far, changed any of these objects or globals."""
    effects = trace.output.side_effects
    tracked = effects.id_to_variable
    return (
        not reach.is_complete
        or any(effects.is_modified(tracked[key]) for key in tracked.keys() & reach.objects.keys())
        or sets_global(trace, reach.names)
    )


def sets_global(trace: Trace, names: set[str]) -> bool:
    return bool(names) and any(
        type(owner).__name__ in ("NewGlobalVariable", "PythonModuleVariable")
        and names & set(fields)
        for owner, fields in trace.output.side_effects.store_attr_mutations.items()
    )


def storages_changed_by_graph(output: Any) -> set[int]:
    changed = set()
    for node in output.graph.nodes:
        fake, argument = node.meta.get("example_value"), node.meta.get("grapharg")
        is_input = argument is not None and isinstance(fake, torch.Tensor)
        if is_input and (fake.is_inference() or fake._version):
            changed |= storages_of([argument.example])
    return changed


def storages_of(tensors: Iterable[Any]) -> set[int]:
    storages = set()
    for tensor in tensors:
        try:
            storages.add(tensor.untyped_storage()._cdata)
        except (AttributeError, RuntimeError):  # sparse tensors, and some subclasses, have none
            storages.add(id(tensor))
    return storages
