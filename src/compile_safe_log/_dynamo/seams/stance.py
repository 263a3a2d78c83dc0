"""Seam: the stance `fail_on_recompile`, under which a guard for logging must not stop the step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FrameType
from typing import Any

from compile_safe_log import _state
from compile_safe_log._dynamo.internals import names, releases
from compile_safe_log._dynamo.internals.patches import Patches
from compile_safe_log._dynamo.tracing import guards

_FAILING = "fail_callback", "_FailOnRecompileCallback"


def patch(patches: Patches) -> None:
    if releases.HAS_FRAME_STRATEGIES:
        patches.replace(names.CHOOSE_CALLBACK, _lenient)


def _lenient(choose_callback: Callable[[Any], Any]) -> Callable[[Any], Any]:
    # This runs on every call of a compiled function, so it is a plain function.
    def choose(callback: Any) -> Any:
        chosen = choose_callback(callback)
        if chosen is callback or getattr(chosen, "__name__", type(chosen).__name__) not in _FAILING:
            return chosen
        return functools.update_wrapper(functools.partial(_on_miss, chosen), chosen)

    return choose


def _on_miss(fail: Callable[..., Any], frame: FrameType, *args: Any, **kwargs: Any) -> Any:
    """Run a frame in eager code if a version of it fails on nothing but our own guards."""
    code = frame.f_code
    with guards.waived() as claims:
        for version in names.cache_entries(code):
            claims.clear()
            if version.guard_manager.check(frame.f_locals) and claims:
                break
        else:
            claims.clear()
    if not claims:
        return fail(frame, *args, **kwargs)
    _state.report_once(
        (code.co_filename, code.co_firstlineno, "stance"),
        f"{code.co_name} ({code.co_filename}:{code.co_firstlineno}) was compiled for the case that "
        f"{claims[0]}. That has changed, and the stance forbids compiling again, so it runs in "
        "eager code, with all of its log lines, until that holds again. To avoid this, warm it "
        "up once at the most verbose level before you set the stance.",
    )
    skip = names.FrameExecStrategy(names.FrameAction.SKIP, names.FrameAction.SKIP)
    return names.ConvertFrameReturn(frame_exec_strategy=skip, apply_to_code=False)
