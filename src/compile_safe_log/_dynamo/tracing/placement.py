"""Where a graph runs: on which device, and on which of its streams."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node as GraphNode

from compile_safe_log._dynamo.devices import hardware
from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.translators import contexts_of
from compile_safe_log._dynamo.internals.variables import is_a, unwrap
from compile_safe_log._dynamo.tracing import purity
from compile_safe_log._dynamo.tracing.trace import Trace

_SET_STREAM = frozenset({"set_stream", "_set_stream_by_id", "_cuda_setStream"})


class _Switches:
    def __init__(self) -> None:
        self.are_present = False
        self.checked_at: GraphNode | None = None


def is_on_gpu(fake: Any) -> bool:
    return isinstance(fake, torch.Tensor) and hardware.is_gpu(fake.device)


def gpu_of(trace: Trace) -> torch.device | None:
    """The first GPU that the graph so far uses."""
    nodes = (node for tracer in trace.output.tracers for node in tracer.graph.nodes)
    fakes = (node.meta.get("example_value") for node in nodes)
    return next((fake.device for fake in fakes if fake is not None and is_on_gpu(fake)), None)


def may_be_on_side_stream(trace: Trace) -> bool:
    """Whether work that is added now may go to another stream than the one that the plan is on."""
    found = trace.part(_Switches)
    for node in purity.nodes_after(trace.output.tracers[0].graph, found.checked_at):
        found.are_present |= getattr(node.target, "__name__", "") in _SET_STREAM
    found.checked_at = trace.position
    contexts = map(unwrap, contexts_of(trace.output.current_tx))
    return found.are_present or any(
        is_a(item, names.StreamContextVariable, names.StreamVariable) for item in contexts
    )
