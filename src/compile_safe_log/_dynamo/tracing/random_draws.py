"""Keep the random ops of a call that is not made, which the backend would take for dead code."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch.fx import Node as GraphNode
from torch.fx import Proxy

from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.protocols import Translator
from compile_safe_log._dynamo.tracing import purity
from compile_safe_log._dynamo.tracing.call_stack import place_of
from compile_safe_log._dynamo.tracing.purity import Effect
from compile_safe_log._dynamo.tracing.steps import Input, Step
from compile_safe_log._dynamo.tracing.tensor_copies import as_output, nodes_for_logging
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan.nodes import Items


def keep(trace: Trace, tx: Translator, needed: Iterable[Input]) -> list[Step]:
    """Return a step that does nothing with their results, which makes those outputs."""
    dead = nodes_for_logging(trace, tx, needed)
    outputs = [_as_output(trace, tx, node) for node in dead if _may_draw(node)]
    return [Step(Items(tuple, outputs), place_of(tx))] if outputs else []


def _may_draw(node: GraphNode) -> bool:
    fake = node.meta.get("example_value")
    is_plain = isinstance(fake, torch.Tensor) and not names.is_functorch_wrapped_tensor(fake)
    return is_plain and purity.effect_of_node(node) in (Effect.READS, Effect.UNKNOWN)


def _as_output(trace: Trace, tx: Translator, node: GraphNode) -> Input:
    proxy = Proxy(node, tx.output.current_tracer)  # type: ignore[arg-type]
    detached = tx.output.create_proxy("call_method", "detach", (proxy,), {})
    return as_output(trace, names.wrap_fx_proxy(tx, detached))
