"""Seam: the tracing of a gradient hook, and compiled autograd's pruning of its graph."""

from __future__ import annotations

from typing import Any

from compile_safe_log._dynamo.internals import names, side_effects, translators
from compile_safe_log._dynamo.internals.patches import Original, Patches
from compile_safe_log._dynamo.subgraphs import backward
from compile_safe_log._dynamo.tracing.trace import trace_of


def patch(patches: Patches) -> None:
    patches.wrap(names.PRUNE_AUTOGRAD, _prune)
    patches.wrap(names.REGISTER_HOOK, _register_hook)


def _register_hook(original: Original) -> Any:
    root = translators.current_root()
    if root is None or (trace := trace_of(root.output)) is None:
        return original()
    with side_effects.keeping_table(root.output, lambda: trace.has_logged):
        return original()


def _prune(original: Original, compiler: Any) -> Any:
    backward.keep_calls(compiler.fx_tracer.graph)
    return original()
