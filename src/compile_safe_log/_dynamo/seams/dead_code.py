"""Seam: the finished graph, from which the work for calls that will not run is removed."""

from __future__ import annotations

from typing import Any

from torch._dynamo.output_graph import OutputGraph

from compile_safe_log._dynamo.internals.patches import Patches
from compile_safe_log._dynamo.tracing.purity import is_pure
from compile_safe_log._dynamo.tracing.trace import existing_trace


def patch(patches: Patches) -> None:
    patches.wrap(OutputGraph, "remove_unused_graphargs", _remove_spare_nodes, "self")


def _remove_spare_nodes(wrapped: Any, output: Any, args: Any, kwargs: Any) -> Any:
    trace = existing_trace(output)
    queue = trace.spare_nodes if trace is not None else []
    subgraphs = set()
    while queue:
        node = queue.pop()
        if not node.users and not node._erased and is_pure(node):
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
