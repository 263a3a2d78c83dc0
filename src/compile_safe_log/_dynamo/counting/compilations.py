"""Tell the flight recorder of each frame that Dynamo compiles, why, and how long it takes."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable
from functools import partial
from types import CodeType
from typing import Any

from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.patches import Original, Patches, SeamChangedError

_patches = Patches()
_thread = threading.local()


def report_to(listener: Callable[..., None] | None) -> None:
    """Call `listener(text, is_repeat=...)` after each compilation from now on. None stops that."""
    _patches.undo()
    if listener is not None:
        # `doctor` says so if Dynamo has changed, since the counter needs the same places.
        with contextlib.suppress(AttributeError, SeamChangedError):
            _patches.wrap(names.COMPILE, partial(_compile, listener))
            _patches.wrap(names.RECOMPILE_CAUSES, _note_causes)


def _compile(listener: Callable[..., None], original: Original, code: CodeType) -> Any:
    started, outer, _thread.causes = time.monotonic(), getattr(_thread, "causes", None), None
    try:
        return original()
    finally:
        causes, _thread.causes = _thread.causes, outer  # a backend may compile, too
        with contextlib.suppress(Exception):
            # Not at the top: importing that module may be what imports Dynamo, and so this one.
            from compile_safe_log._dynamo.counting.frame import FrameWatch

            watch = FrameWatch(code, {}, fullgraph=False)
            verb, cause = "compile", ""
            if causes is not None:
                watch.recompiling(causes)
                verb, cause = "recompile", f", because of {watch.outcome.recompile_cause}"
            verb = f"{verb}d" if original.is_done else f"tried to {verb}"
            place = f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}"
            text = f"{verb} {watch.outcome.function} ({place}) in {time.monotonic() - started:.2f}s"
            listener(text + cause, is_repeat=causes is not None)


def _note_causes(original: Original) -> Any:
    causes = original()
    if not original.kwargs.get("skip_logging"):  # torch 2.9 asks again, under other settings
        _thread.causes = causes
    return causes
