"""Guard on the outcome of a test such as `step % 100 == 0`, and not on the number in it.

There are then two graphs, and the silent one has none of the work of the log line.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule
from torch.fx import Node as GraphNode

from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.tracing import placement, purity
from compile_safe_log._dynamo.tracing.guards import guard_together
from compile_safe_log._dynamo.tracing.purity import Effect
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan.nodes import Input, Items, Step, ingredients, inputs_of
from compile_safe_log._plan.text import as_function

# Tests with different periods give a graph for each combination, and Dynamo stops at eight.
_MOST_VERSIONS = 4
_MOST_STEPS = 200


class _Decided(dict[Step, bool]):
    """The tests that this graph takes to be settled."""


def decide(trace: Trace, test: Step) -> bool | None:
    """The outcome on this step, which is guarded from now on. None if no guard could compute it."""
    if not trace.has_guards or trace.region is not None:
        return None
    steps = _steps_for(trace, [test])
    if len(steps) > _MOST_STEPS or any(step.is_stateful or step.conditions for step in steps):
        return None
    if len(names.cache_entries(trace.output.root_tx.f_code)) >= _MOST_VERSIONS:
        return None
    if (found := _from_entry(trace, steps)) is None:
        return None
    try:
        outcome = bool(found[0](*(real for _, real in found[1])))
    except Exception:  # eager code raises here too
        return None
    trace.part(_Decided)[test] = outcome
    return outcome


def guard_all(trace: Trace) -> None:
    """One guard computes every test, so that a model with many layers pays for one call."""
    if decided := trace.part(_Decided):
        together = Step(Items(list, list(decided)))
        found = _from_entry(trace, [*_steps_for(trace, list(decided)), together])
        assert found is not None
        (compute, leaves), expected = found, list(decided.values())
        places = dict.fromkeys(f"{s.path[-1][0].filename}:{s.path[-1][1]}" for s in decided)
        claim = f"the test at {', '.join(places)} has the same outcome"
        guard_together(trace, [s for s, _ in leaves], claim, lambda *v: compute(*v) == expected)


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
    trace: Trace, steps: Sequence[Step]
) -> tuple[Callable[..., Any], list[tuple[Any, Any]]] | None:
    """A function that computes the last step, and the source and the value of each argument."""
    inputs = inputs_of(steps)
    loaded = [item for item in inputs if item.origin is not None]
    fixed = [item for item in inputs if item.origin is None and item.variable is None]
    computed = [item for item in inputs if item.variable is not None]
    function, constants = as_function(steps, [*fixed, *loaded, *computed]), [i.real for i in fixed]
    leaves = [(item.origin, item.real) for item in loaded]
    if not computed:
        return (lambda *values: function(*constants, *values)) if fixed else function, leaves
    if (found := _from_counters(trace, computed)) is None:
        return None
    module, counters = found

    def compute(*values: Any) -> Any:
        copies = (counter.clone() for counter in values[len(loaded) :])
        return function(*constants, *values[: len(loaded)], *module.forward(*copies))

    return compute, [*leaves, *((item.source, item.example) for item in counters)]


def _from_counters(trace: Trace, wanted: Sequence[Input]) -> tuple[GraphModule, list[Any]] | None:
    """The part of the graph that gives these tensors, if it reads nothing but whole numbers."""
    outputs = [item.variable.as_proxy().node for item in wanted]
    needed, storages = set(outputs), set[int]()
    nodes: list[GraphNode] = []
    for node in reversed(trace.output.graph.nodes):
        if node not in needed and not (storages and _writes(trace, node, storages)):
            continue
        fake = node.meta.get("example_value")
        effect = purity.effect_of_node(node)
        is_number = isinstance(fake, torch.Tensor) and fake.shape in ((), (1,))
        if not is_number or not (effect <= Effect.PURE or effect is Effect.WRITES_FIRST):
            return None
        if node.op == "get_attr" or (node.op == "placeholder" and not _is_counter(node)):
            return None
        nodes.append(node)
        needed.update(node.all_input_nodes)
        storages |= purity.storages_of(n.meta.get("example_value") for n in node.all_input_nodes)
    graph, copies = Graph(), dict[GraphNode, GraphNode]()
    for node in reversed(nodes):
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta, copies[node].type = {}, None
    graph.output([copies[node] for node in outputs])
    counters = [node.meta["grapharg"] for node in reversed(nodes) if node.op == "placeholder"]
    return GraphModule(torch.nn.Module(), graph), counters


def _writes(trace: Trace, node: GraphNode, storages: set[int]) -> bool:
    return bool(storages & purity.storages_of(purity.written_by(node, trace.output.nn_modules)))


def _is_counter(placeholder: GraphNode) -> bool:
    """A whole number in a module's buffer. An argument may be data, which goes either way.

    On a GPU each guard would wait for the device, which is an error while a stream is captured.
    """
    argument, fake = placeholder.meta["grapharg"], placeholder.meta["example_value"]
    is_whole = fake.dtype in (torch.int32, torch.int64)
    return is_whole and "_buffers" in repr(argument.source) and not placement.is_on_gpu(fake)
