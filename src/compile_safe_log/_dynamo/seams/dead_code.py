"""Seam: the finished graph, from which the work for calls that will not run is removed."""

from __future__ import annotations

from typing import Any

from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.patches import Original, Patches
from compile_safe_log._dynamo.internals.protocols import Output
from compile_safe_log._dynamo.tracing import tensor_copies
from compile_safe_log._dynamo.tracing.trace import trace_of


def patch(patches: Patches) -> None:
    patches.wrap(names.REMOVE_UNUSED, _remove_spare_nodes)


def _remove_spare_nodes(original: Original, output: Output) -> Any:
    if (trace := trace_of(output)) is not None:
        tensor_copies.remove_spare_nodes(trace)
    return original()
