"""Seam: the cache by which `nested_compile_region` reuses a trace without running its Python."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any

from compile_safe_log._dynamo.internals.patches import Patches
from compile_safe_log._dynamo.tracing.trace import existing_trace

_MODULE = "torch._dynamo.variables.invoke_subgraph"


def patch(patches: Patches) -> None:
    if importlib.util.find_spec(_MODULE):  # older releases trace every use
        patches.wrap(importlib.import_module(_MODULE), "save_reuse_entry", _save, "tx")


def _save(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    output = (args[0] if args else kwargs["tx"]).output
    if (trace := existing_trace(output)) is not None:
        finished = {t for t in trace.unreusable_regions if t.parent is output.current_tracer}
        if finished:
            trace.unreusable_regions -= finished
            return None
    return wrapped(*args, **kwargs)
