"""Seam: a custom op for calls in a Function's backward, which runs long after the plan has."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch._dynamo import compiled_autograd
from torch._higher_order_ops import effects

from compile_safe_log._dynamo import entry
from compile_safe_log._dynamo.internals.patches import Patches, require
from compile_safe_log._dynamo.tracing.guards import guard
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan.nodes import Input, Step, inputs_of, plan_for, upstream
from compile_safe_log._policy import refusals

_TENSOR = object()
# An op takes only tensors and numbers, so it is given an index into this list.
_calls: list[tuple[str, list[object]]] = []


def patch(patches: Patches) -> None:
    require(effects, "_register_effectful_op", "_EffectType")
    patches.wrap(compiled_autograd.AutogradCompilerInstance, "dce", _keep_calls, "self")


def run_in_graph(trace: Trace, tx: Any, call: Step) -> None:
    needed = upstream([call])
    steps = [*(step for step in trace.steps if step in needed), call]
    for step in steps:
        step.must_run = False  # it runs here, not with the plan
        names = [scope.name for scope, _ in step.path]
        if "backward" in names:  # the frames above it are those of the forward pass
            step.path = step.path[names.index("backward") :]
        step.outer_frames = 0
    inputs = inputs_of(steps)
    tensors = [item.variable.as_proxy() for item in inputs if item.variable is not None]
    if any(item.live_tensors for item in inputs):
        raise refusals.inside("given an object that holds tensors in a backward")
    if torch.cuda.is_available() and not hasattr(torch.Tag, "cudagraph_unsafe"):
        raise refusals.needs_seam("a call in a backward that CUDA graphs may replay")
    _calls.append((plan_for(steps, inputs), [_fixed_value(trace, item) for item in inputs]))
    proxy = tx.output.create_proxy("call_function", _operator(), (tensors, len(_calls) - 1), {})
    proxy.node.meta["example_value"] = None


def _keep_calls(wrapped: Any, compiler: Any, args: Any, kwargs: Any) -> Any:
    """Compiled autograd drops a compiled backward's effect tokens, and the ops that take one."""
    graph = compiler.fx_tracer.graph
    for node in graph.find_nodes(op="call_function", target=effects.with_effects) if _calls else ():
        if node.args[1] is _operator():
            with graph.inserting_before(node):
                graph.call_function(_operator(), node.args[2:])
            for user in list(node.users):
                user.replace_all_uses_with(node.args[0])
                graph.erase_node(user)
            graph.erase_node(node)
    return wrapped(*args, **kwargs)


def _fixed_value(trace: Trace, item: Input) -> object:
    if item.variable is not None:
        return _TENSOR
    is_scalar = type(item.real) in (int, float, str, bool, type(None))
    guard(trace, item.origin, "CONSTANT_MATCH" if is_scalar else "ID_MATCH")
    return item.real


def _replay(tensors: list[torch.Tensor], index: int) -> None:
    plan, values = _calls[index]
    # Inductor reuses the memory of an op's inputs, and a handler may keep the record.
    copies = (tensor.clone() for tensor in tensors)
    entry.replay(plan, [next(copies) if value is _TENSOR else value for value in values])


@functools.cache
def _operator() -> Any:
    name = "compile_safe_log::log_in_backward"
    tags = [tag for tag in [getattr(torch.Tag, "cudagraph_unsafe", None)] if tag is not None]
    torch.library.define(name, "(Tensor[] tensors, int index) -> ()", tags=tags)
    torch.library.impl(name, "CompositeExplicitAutograd", _replay)
    torch.library.register_fake(name, lambda tensors, index: None)
    operator = torch.ops.compile_safe_log.log_in_backward.default
    effects._register_effectful_op(operator, effects._EffectType.ORDERED)
    torch.fx.node.has_side_effect(operator)
    # In older releases, compiled autograd goes by a list of its own alone.
    if (kept := vars(compiled_autograd).get("_impure_targets")) is not None:
        kept.add(operator)
    return operator
