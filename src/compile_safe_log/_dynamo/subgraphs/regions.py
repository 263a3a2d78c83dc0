"""Bring the steps that were recorded in a subgraph out into the graph around it.

A tensor leaves as one more output of the subgraph, added once Dynamo has built its node.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule
from torch.fx import Node as GraphNode

from compile_safe_log import _state
from compile_safe_log._dynamo.internals import names, releases
from compile_safe_log._dynamo.internals.protocols import Fake, Tracer, Translator
from compile_safe_log._dynamo.internals.translators import frames_of, operator_of
from compile_safe_log._dynamo.internals.variables import constant, fake_of
from compile_safe_log._dynamo.tracing import tensor_copies
from compile_safe_log._dynamo.tracing.purity import is_dtensor, is_pure, nodes_after
from compile_safe_log._dynamo.tracing.steps import Input, Step, inputs_of, needed_steps
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._dynamo.tracing.verdicts import Stage
from compile_safe_log._plan.nodes import Operation
from compile_safe_log._policy import refusals
from compile_safe_log._policy.refusals import Refusal

_FUNCTION = "autograd.Function"
_REUSED = "invoke_subgraph"
_HOOK = "register_hook"
# The subgraphs that run once and in place, or not at all.
_SUPPORTED = frozenset(
    {"tag_activation_checkpoint", "wrap_activation_checkpoint", "wrap", "cond", _FUNCTION, _REUSED}
)


class _Unreusable(set[Tracer]):
    """The regions in which something was logged or asked of a logger."""


class _Collectives:
    def __init__(self) -> None:
        self.are_present = False
        self.checked: set[GraphNode] = set()


def check(trace: Trace, tx: Translator) -> None:
    """Refuse a call in a kind of subgraph that it cannot be brought out of."""
    if is_in_backward(trace, tx):
        if "backward" not in _state.seams or trace.is_saved:
            raise refusals.inside("in a backward pass")
        return
    for tracer in _open_regions(trace):
        kind = _kind(tracer)
        if kind == _FUNCTION and _kind(tracer.parent) == _FUNCTION:
            raise refusals.inside("in a subgraph of an autograd.Function's backward")
        if kind not in _SUPPORTED:
            raise refusals.inside(f"under {kind}")
        trace.must_compile |= kind in ("cond", _REUSED)  # these allow no break
        if kind == _REUSED and "region_reuse" not in _state.seams:
            raise refusals.needs_seam("a call under nested_compile_region")


def is_in_backward(trace: Trace, tx: Translator) -> bool:
    """Return whether this is a gradient hook, or a Function's backward."""
    if (tracer := trace.region) is None:
        return False
    return _kind(tracer) == _HOOK or (
        _kind(tracer) == _kind(tracer.parent) == _FUNCTION
        and any(frame.f_code.co_name == "backward" for frame in frames_of(tx))
    )


def forbid_reuse(trace: Trace) -> None:
    """Keep the open regions from being reused, which would hide their log calls."""
    trace.part(_Unreusable).update(t for t in _open_regions(trace) if _kind(t) == _REUSED)


def may_reuse_last_region(trace: Trace) -> bool:
    """Return whether the region that has just been traced is free of logging."""
    unreusable = trace.part(_Unreusable)
    finished = {tracer for tracer in unreusable if tracer.parent is trace.output.current_tracer}
    unreusable -= finished
    return not finished


def all_graphs(trace: Trace) -> list[Graph]:
    """Return the main graph and its subgraphs, finished or not."""
    modules = [m for m in trace.output.nn_modules.values() if isinstance(m, GraphModule)]
    return [*(tracer.graph for tracer in trace.output.tracers), *(m.graph for m in modules)]


def has_collectives(trace: Trace) -> bool:
    """Return whether ranks could wait for each other in the graph so far."""
    if not _has_process_group():
        return False
    found = trace.part(_Collectives)
    for graph in all_graphs(trace):
        for node in reversed(graph.nodes):
            if found.are_present or node in found.checked:
                break
            found.checked.add(node)
            name = f"{getattr(node.target, '__module__', '')} {node.target}"
            is_distributed = is_dtensor(node.meta.get("example_value"))
            found.are_present = is_distributed or "c10d" in name or "distributed" in name
    return found.are_present


def may_communicate_after(trace: Trace, position: GraphNode | None) -> bool:
    """Return whether a later node of the main graph could be a collective, or hide one."""
    if not _has_process_group():
        return False
    for node in nodes_after(trace.output.graph, position):
        is_op = isinstance(node.target, (names.OpOverload, names.OpOverloadPacket))
        if is_op and not str(node.target).startswith(("aten.", "prims.")):
            return True
        fakes = (item.meta.get("example_value") for item in node.all_input_nodes)
        if (not is_pure(node) or any(map(is_dtensor, fakes))) and has_collectives(trace):
            return True
    return False


def _has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def hoist_finished(trace: Trace, tx: Translator, first_step: int) -> None:
    """Handle the steps, from `first_step` on, whose subgraph has been traced to its end."""
    still_open = {None, *_open_regions(trace)}
    finished = [step for step in trace.steps[first_step:] if step.region not in still_open]
    by_region: dict[Tracer, list[Step]] = {}
    for step in needed_steps(finished) if trace.memory.stage is Stage.WHOLE else ():
        by_region.setdefault(step.region, []).append(step)
    for tracer, steps in by_region.items():
        try:
            _hoist(trace, tx, tracer, steps)
        except Refusal as refusal:
            trace.refuse([step for step in steps if step.must_run], refusal)


def _hoist(trace: Trace, tx: Translator, tracer: Tracer, steps: Sequence[Step]) -> None:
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
            test = _predicate(trace, tx, node.args[0])
            condition = test if modules[0].graph is tracer.graph else Operation("not", [test])
            for step in steps:
                step.conditions.insert(0, condition)
    for step in steps:
        step.region = trace.region


def _widen(
    tx: Translator,
    tracer: Tracer,
    node: GraphNode,
    modules: list[GraphModule],
    tensors: list[Input],
) -> None:
    kind, examples = _kind(tracer), node.meta.get("example_value")
    is_closed = kind == _FUNCTION and not releases.CAN_WIDEN_FUNCTIONS
    if not isinstance(examples, (tuple, list)) or is_closed:
        raise refusals.needs_seam(f"a tensor that is logged under {kind}")
    dtypes = [fake_of(item.variable).dtype for item in tensors]
    copies = [item.variable.as_proxy().node for item in tensors]
    graph = tracer.graph
    if kind == _REUSED and modules[0].graph is not graph:
        # Dynamo has found the subgraph equal to an earlier one, node for node, and shares that.
        graph = modules[0].graph
        twins = dict(zip(tracer.graph.nodes, graph.nodes, strict=True))
        copies = [twins[copy] for copy in copies]
    operands = (item.meta.get("example_value") for item in node.all_input_nodes)
    if kind == "cond" and any(getattr(fake, "requires_grad", False) for fake in operands):
        copies = [*map(_as_floats, copies)]
    fakes = [copy.meta["example_value"] for copy in copies]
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
    for item, copy, fake, dtype in zip(tensors, copies, fakes, dtypes, strict=True):
        variable = tensor_copies.element_of(tx, node, outputs.index(copy), fake)
        if kind in (_REUSED, "cond"):  # each of their outputs may come to require a gradient
            variable = variable.call_method(tx, "detach", [], {})
        if fake.dtype is not dtype:
            variable = variable.call_method(tx, "view", [constant(torch.int64)], {})
            variable = variable.call_method(tx, "to", [constant(dtype)], {})
        item.variable = variable


def _as_floats(node: GraphNode) -> GraphNode:
    """Return an integer's bits as floats, because `cond` wants a gradient for each output."""
    fake = node.meta["example_value"]
    if fake.is_floating_point() or fake.is_complex():
        return node
    for method, dtype in ("to", torch.int64), ("view", torch.float64):
        with node.graph.inserting_after(node), fake.fake_mode:
            fake = getattr(fake, method)(dtype)
            node = node.graph.call_method(method, (node, dtype))
        node.meta["example_value"] = fake
    return node


def _add_outputs(graph: Graph, nodes: list[GraphNode], *, is_nested: bool) -> tuple[Any, ...]:
    """Add outputs to a subgraph, and return all of them."""
    (output,) = graph.find_nodes(op="output")
    results, *saved = output.args[0] if is_nested else output.args
    if not isinstance(results, (tuple, list)):
        raise refusals.needs_seam("a tensor that is logged in this subgraph")
    widened = (*results, *(node for node in nodes if node not in results))
    output.args = ((widened, *saved),) if is_nested else (widened,)
    return widened


def _padding(graph: Graph, fake: Fake) -> GraphNode:
    """Return what the branch that does not log returns in the place of a logged tensor."""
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


def _ignore_gradients(node: Any, backward: Graph, first: int, count: int) -> None:
    """Have a Function's backward graph take, and ignore, gradients for new outputs."""
    indexes = [*node.kwargs["non_differentiable_idx"], *range(first, first + count)]
    node.update_kwarg("non_differentiable_idx", indexes)
    if (dtypes := node.kwargs.get("output_grad_dtypes")) is not None:
        node.update_kwarg("output_grad_dtypes", [*dtypes, *[None] * count])
    following = list(backward.nodes)[first]
    with backward.inserting_before(following):
        for index in range(first, first + count):
            backward.placeholder(f"unused_gradient_{index}")


def _predicate(trace: Trace, tx: Translator, node: Any) -> Input:
    proxy = torch.fx.Proxy(node, tx.output.current_tracer)  # type: ignore[arg-type]
    if not isinstance(node.meta["example_value"], torch.Tensor):
        return tensor_copies.number_as_tensor(trace, tx, proxy, torch.bool)
    copy = tx.output.create_proxy("call_method", "clone", (proxy,), {})
    return tensor_copies.as_output(trace, names.wrap_fx_proxy(tx, copy))


def _node_of(tx: Translator, tracer: Tracer) -> tuple[GraphNode, list[GraphModule]]:
    """Return the node that runs a subgraph, and all the subgraphs that it is given."""
    for node in reversed(tx.output.current_tracer.graph.nodes):
        if isinstance(node.target, names.HigherOrderOperator):
            targets = [item.target for item in node.all_input_nodes if item.op == "get_attr"]
            modules = [
                m for m in map(tx.output.nn_modules.get, targets) if isinstance(m, GraphModule)
            ]
            is_shared = _kind(tracer) == _REUSED and node.target is operator_of(tracer)
            if is_shared or any(module.graph is tracer.graph for module in modules):
                return node, modules
    raise refusals.needs_seam(f"a tensor that is logged under {_kind(tracer)}")


def _open_regions(trace: Trace) -> Iterator[Tracer]:
    tracer = trace.output.current_tracer
    while tracer.parent is not None:
        yield tracer
        tracer = tracer.parent


def _kind(tracer: Tracer | None) -> str:
    target = operator_of(tracer) or vars(tracer).get(names.SUBGRAPH_DESCRIPTION)
    return str(getattr(target, "__name__", target))
