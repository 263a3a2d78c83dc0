"""Seam: the finished graph, from which the work for calls that will not run is removed."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch._dynamo.output_graph import OutputGraph

from compile_safe_log._dynamo.patches import Patches
from compile_safe_log._dynamo.trace import existing_trace

_PURE_OPERATORS = frozenset(
    getattr(operator, name)
    for name in (
        *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "neg", "abs"),
        *("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "xor", "invert", "getitem"),
    )
)
_PURE_METHODS = frozenset(
    {"float", "double", "half", "bfloat16", "int", "long", "bool", "cpu", "to_local"}
)
# Their schemas do not show that they can update running statistics or weights.
_HIDDEN_WRITES = ("batch_norm", "instance_norm", "embedding")


def patch(patches: Patches) -> None:
    patches.wrap(OutputGraph, "remove_unused_graphargs", _remove_spare_nodes, "self")


def _remove_spare_nodes(wrapped: Any, output: Any, args: Any, kwargs: Any) -> Any:
    trace = existing_trace(output)
    queue = trace.spare_nodes if trace is not None else []
    subgraphs = set()
    while queue:
        node = queue.pop()
        if not node.users and not node._erased and _is_pure(node):
            queue += node.all_input_nodes
            if node.graph is output.graph:
                output.remove_node(node)
            else:
                node.graph.erase_node(node)
                subgraphs.add(node.graph)
    for graph in subgraphs:
        if graph.owning_module is not None:
            graph.owning_module.recompile()
    return wrapped(*args, **kwargs)


def _is_pure(node: Any) -> bool:
    """Dynamo's graph still has in-place and random ops, so only what is known to be pure goes."""
    if "out" in node.kwargs or node.meta.get("unbacked_bindings"):
        return False
    target = node.target
    if node.op == "call_method":
        return target in _PURE_METHODS or _is_pure_aten(target)
    if node.op != "call_function":
        return False
    if target is getattr or target in _PURE_OPERATORS:
        return True
    if "inplace" in getattr(getattr(target, "__code__", None), "co_varnames", ()):
        is_set = any(argument is True for argument in (*node.args, *node.kwargs.values()))
        if is_set:
            return False
    module = str(getattr(target, "__module__", None))
    is_core = module in ("torch", "torch.functional", "torch.nn.functional")
    return (is_core or module.startswith("torch._C.")) and _is_pure_aten(target.__name__)


@functools.cache
def _is_pure_aten(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    if packet is None or not hasattr(packet, "overloads") or any(w in name for w in _HIDDEN_WRITES):
        return False
    overloads = [getattr(packet, overload) for overload in packet.overloads()]
    return not any(
        torch.Tag.nondeterministic_seeded in overload.tags
        or any(
            argument.alias_info and argument.alias_info.is_write and not argument.kwarg_only
            for argument in overload._schema.arguments
            if "Tensor" in str(argument.type)
        )
        for overload in overloads
    )
