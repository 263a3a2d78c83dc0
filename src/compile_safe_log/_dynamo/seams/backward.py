"""Seam: compiled autograd's pruning of its graph, which must keep the calls of a backward pass."""

from __future__ import annotations

from typing import Any

from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.patches import Original, Patches
from compile_safe_log._dynamo.subgraphs import backward


def patch(patches: Patches) -> None:
    patches.wrap(names.PRUNE_AUTOGRAD, _prune)


def _prune(original: Original, compiler: Any) -> Any:
    backward.keep_calls(compiler.fx_tracer.graph)
    return original()
