"""Bring the steps that were recorded in a subgraph out into the graph around it.

A tensor leaves as one more output of the subgraph, added once Dynamo has built its node.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.variables.builder import wrap_fx_proxy

from compile_safe_log._dynamo.capture import tensors as snapshots
from compile_safe_log._dynamo.internals.patches import active_seams
from compile_safe_log._dynamo.tracing.call_stack import translators
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan.nodes import Input, Step, inputs_of, needed_steps
from compile_safe_log._policy import refusals
from compile_safe_log._policy.refusals import Refusal

_FUNCTION = "autograd.Function"
_REUSED = "invoke_subgraph"
# The subgraphs that run once and in place, or not at all.
_SUPPORTED = frozenset(
    {"tag_activation_checkpoint", "wrap_activation_checkpoint", "wrap", "cond", _FUNCTION, _REUSED}
)


def check(trace: Trace, tx: Any) -> None:
    """Refuse a call in a kind of subgraph that it cannot be brought out of."""
    for tracer in _open_regions(trace):
        kind = _kind(tracer)
        if kind == _FUNCTION and _kind(tracer.parent) == _FUNCTION:
            if not is_in_backward(trace, tx):
                raise refusals.inside("in a subgraph of an autograd.Function's backward")
            if "backward" not in active_seams or trace.is_saved:
                raise refusals.inside("in an autograd.Function's backward")
            return
        if kind not in _SUPPORTED:
            raise refusals.inside(f"under {kind}")
        if kind == _REUSED and "region_reuse" not in active_seams:
            raise refusals.needs_seam("a call under nested_compile_region")


def is_in_backward(trace: Trace, tx: Any) -> bool:
    """Dynamo traces a Function's backward as a child of its forward."""
    tracer = trace.region
    return (
        tracer is not None
        and _kind(tracer) == _kind(tracer.parent) == _FUNCTION
        and any(frame.f_code.co_name == "backward" for frame in translators(tx))
    )


def forbid_reuse(trace: Trace) -> None:
    """A region that is reused is not traced again, and its log calls would go unseen."""
    trace.unreusable_regions.update(t for t in _open_regions(trace) if _kind(t) == _REUSED)


def has_collectives(trace: Trace) -> bool:
    """Whether ranks could wait for each other in the graph so far. Their graphs must then agree."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    modules = [m for m in trace.output.nn_modules.values() if isinstance(m, torch.fx.GraphModule)]
    for holder in (*trace.output.tracers, *modules):
        for node in reversed(holder.graph.nodes):
            if trace.nodes_without_collectives is None or node in trace.nodes_without_collectives:
                break
            trace.nodes_without_collectives.add(node)
            name = f"{getattr(node.target, '__module__', '')} {node.target}"
            is_distributed = snapshots.is_dtensor(node.meta.get("example_value"))
            if is_distributed or "c10d" in name or "distributed" in name:
                trace.nodes_without_collectives = None
    return trace.nodes_without_collectives is None


@functools.cache
def can_widen_functions() -> bool:
    """Whether an autograd.Function's forward graph returns a flat tuple, which can be added to."""
    from torch._functorch import autograd_function

    call = getattr(getattr(autograd_function, "AutogradFunctionApply", None), "__call__", None)  # noqa: B004
    return "saved_for_backward_idx" in getattr(getattr(call, "__code__", None), "co_consts", ())


def hoist_finished(trace: Trace, tx: Any, first_step: int) -> None:
    """Handle the steps, from `first_step` on, whose subgraph has been traced to its end."""
    still_open = {None, *_open_regions(trace)}
    finished = [step for step in trace.steps[first_step:] if step.region not in still_open]
    by_region: dict[Any, list[Step]] = {}
    for step in needed_steps(finished):
        by_region.setdefault(step.region, []).append(step)
    for tracer, steps in by_region.items():
        try:
            _hoist(trace, tx, tracer, steps)
        except Refusal as refusal:
            trace.refuse([step for step in steps if step.must_run], refusal)


def _hoist(trace: Trace, tx: Any, tracer: Any, steps: Sequence[Step]) -> None:
    kind = _kind(tracer)
    if kind not in _SUPPORTED or tracer.parent is not tx.output.current_tracer:
        raise refusals.inside(f"under {kind}")
    tensors = [item for item in inputs_of(steps) if item.region is tracer]
    if tensors or kind == "cond":
        node, modules = _node_of(tx, tracer)
        if tensors:
            _widen(tx, tracer, node, modules, tensors)
        for item in tensors:
            item.region = trace.region
        if kind == "cond":
            condition = _predicate(trace, tx, node.args[0]), modules[0].graph is tracer.graph
            for step in steps:
                step.conditions.insert(0, condition)
    for step in steps:
        step.region = trace.region


def _widen(tx: Any, tracer: Any, node: Any, modules: list[Any], tensors: list[Input]) -> None:
    kind, examples = _kind(tracer), node.meta.get("example_value")
    if not isinstance(examples, (tuple, list)) or (kind == _FUNCTION and not can_widen_functions()):
        raise refusals.needs_seam(f"a tensor that is logged under {kind}")
    fakes = [snapshots.fake_of(item.variable) for item in tensors]
    copies = [item.variable.as_proxy().node for item in tensors]
    graph = tracer.graph
    if kind == _REUSED and modules[0].graph is not graph:
        # Dynamo has found the subgraph equal to an earlier one, node for node, and shares that.
        graph = modules[0].graph
        twins = dict(zip(tracer.graph.nodes, graph.nodes, strict=True))
        copies = [twins[copy] for copy in copies]
    outputs = _add_outputs(graph, copies, is_nested=kind == _FUNCTION)
    for other in (module.graph for module in modules if module.graph is not graph):
        if kind == "cond":
            _add_outputs(other, [_padding(other, fake) for fake in fakes], is_nested=False)
        else:
            _ignore_gradients(node, other, len(outputs) - len(copies), len(copies))
    for module in modules:
        module.recompile()
    added = (output.meta["example_value"] for output in outputs[len(examples) :])
    node.meta["example_value"] = (*examples, *added)
    for item, copy, fake in zip(tensors, copies, fakes, strict=True):
        item.variable = snapshots.element_of(tx, node, outputs.index(copy), fake)
        if kind == _REUSED:  # on older releases, each of its outputs comes to require a gradient
            item.variable = item.variable.call_method(tx, "detach", [], {})


def _add_outputs(graph: Any, nodes: list[Any], *, is_nested: bool) -> tuple[Any, ...]:
    """Returns all the outputs."""
    (output,) = graph.find_nodes(op="output")
    results, *saved = output.args[0] if is_nested else output.args
    if not isinstance(results, (tuple, list)):
        raise refusals.needs_seam("a tensor that is logged in this subgraph")
    widened = (*results, *(node for node in nodes if node not in results))
    output.args = ((widened, *saved),) if is_nested else (widened,)
    return widened


def _padding(graph: Any, fake: Any) -> Any:
    """What the branch that does not log returns in the place of a logged tensor."""
    sizes = {
        str(example): node
        for node in graph.find_nodes(op="placeholder")
        if isinstance(example := node.meta.get("example_value"), torch.SymInt)
    }
    shape = [length if isinstance(length, int) else sizes.get(str(length)) for length in fake.shape]
    if any(length is None for length in shape):
        raise refusals.inside("given a tensor of changing shape under cond")
    with graph.inserting_before(graph.find_nodes(op="output")[0]):
        node = graph.call_function(
            torch.zeros, (shape,), {"dtype": fake.dtype, "device": fake.device}
        )
    node.meta["example_value"] = fake
    return node


def _ignore_gradients(node: Any, backward: Any, first: int, count: int) -> None:
    """A Function's backward graph takes a gradient for each output, before its saved values."""
    indexes = [*node.kwargs["non_differentiable_idx"], *range(first, first + count)]
    node.update_kwarg("non_differentiable_idx", indexes)
    if (dtypes := node.kwargs.get("output_grad_dtypes")) is not None:
        node.update_kwarg("output_grad_dtypes", [*dtypes, *[None] * count])
    following = list(backward.nodes)[first]
    with backward.inserting_before(following):
        for index in range(first, first + count):
            backward.placeholder(f"unused_gradient_{index}")


def _predicate(trace: Trace, tx: Any, node: Any) -> Input:
    proxy = torch.fx.Proxy(node, tx.output.current_tracer)
    if not isinstance(node.meta["example_value"], torch.Tensor):
        return snapshots.number_as_tensor(trace, tx, proxy, torch.bool)
    copy = wrap_fx_proxy(tx, tx.output.create_proxy("call_method", "clone", (proxy,), {}))
    return Input(variable=copy, region=trace.region)


def _node_of(tx: Any, tracer: Any) -> tuple[Any, list[Any]]:
    """The node that runs a subgraph, and all the subgraphs that it is given."""
    for node in reversed(tx.output.current_tracer.graph.nodes):
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            names = [item.target for item in node.all_input_nodes if item.op == "get_attr"]
            modules = [tx.output.nn_modules.get(name) for name in names]
            modules = [module for module in modules if isinstance(module, torch.fx.GraphModule)]
            is_shared = _kind(tracer) == _REUSED and node.target is _operator(tracer)
            if is_shared or any(module.graph is tracer.graph for module in modules):
                return node, modules
    raise refusals.needs_seam(f"a tensor that is logged under {_kind(tracer)}")


def _open_regions(trace: Trace) -> Iterator[Any]:
    tracer = trace.output.current_tracer
    while tracer.parent is not None:
        yield tracer
        tracer = tracer.parent


def _kind(tracer: Any) -> str:
    target = _operator(tracer)
    return str(getattr(target, "__name__", target))


def _operator(tracer: Any) -> Any:
    if hasattr(tracer, "source_target"):
        return tracer.source_target
    return tracer.source_fn_stack[-1][1] if tracer.source_fn_stack else None
