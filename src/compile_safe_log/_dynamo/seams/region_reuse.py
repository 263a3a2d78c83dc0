"""Seam: the cache by which `nested_compile_region` reuses a trace without running its Python."""

from __future__ import annotations

from typing import Any

from compile_safe_log._dynamo.internals import names, releases
from compile_safe_log._dynamo.internals.patches import Original, Patches
from compile_safe_log._dynamo.internals.protocols import Translator
from compile_safe_log._dynamo.subgraphs import regions
from compile_safe_log._dynamo.tracing.trace import trace_of


def patch(patches: Patches) -> None:
    if releases.REUSES_REGIONS:
        patches.wrap(names.SAVE_REGION, _save)


def _save(original: Original, tx: Translator) -> Any:
    trace = trace_of(tx.output)
    return original() if trace is None or regions.may_reuse_last_region(trace) else None
