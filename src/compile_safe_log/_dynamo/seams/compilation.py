"""Seam: the start of a frame's compilation, which is where its options can be seen."""

from __future__ import annotations

import threading
from typing import Any

from torch._dynamo.convert_frame import ConvertFrameAssert

from compile_safe_log._dynamo.internals.patches import Patches
from compile_safe_log._settings.mode_rules import current_rules

_state = threading.local()


def patch(patches: Patches) -> None:
    patches.wrap(ConvertFrameAssert, "__call__", _convert, "self", "frame", "cache_entry", "hooks")


def keeps_every_guard() -> bool:
    """False under a guard filter, and for ways of compiling that do not pass through here."""
    return getattr(_state, "keeps_guards", False)


def _convert(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    current_rules()  # raises here, where Dynamo does not call a bad setting its own internal error
    hooks = args[2] if len(args) > 2 else kwargs["hooks"]
    before = keeps_every_guard()
    _state.keeps_guards = getattr(hooks, "guard_filter_fn", None) is None
    try:
        return wrapped(*args, **kwargs)
    finally:
        _state.keeps_guards = before
