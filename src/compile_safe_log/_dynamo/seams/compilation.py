"""Seam: the start of a frame's compilation, which is where its options can be seen."""

from __future__ import annotations

import contextvars
from typing import Any

from compile_safe_log import _state
from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.patches import Original, Patches
from compile_safe_log._settings.mode_rules import current_rules, is_strict

_keeps_guards = contextvars.ContextVar[bool | None]("keeps_guards", default=None)


def patch(patches: Patches) -> None:
    patches.wrap(names.CONVERT_FRAME, _convert)


def keeps_every_guard() -> bool:
    """False under a guard filter, and for ways of compiling that do not pass through here."""
    return bool(_keeps_guards.get())


def is_ahead_of_time() -> bool:
    """`aot_compile` traces a function without passing through here, and names no package."""
    return "compilation" in _state.seams and _keeps_guards.get() is None


def _convert(original: Original, _: object, __: object, ___: object, hooks: object) -> Any:
    # They raise here, where Dynamo does not call a bad setting its own internal error.
    current_rules()
    is_strict()
    token = _keeps_guards.set(vars(hooks).get(names.GUARD_FILTER) is None)
    try:
        return original()
    finally:
        _keeps_guards.reset(token)
