"""Seam: the start of a frame's compilation, where its options and earlier versions can be seen."""

from __future__ import annotations

import contextvars
import dataclasses
import weakref
from types import FrameType
from typing import Any, NamedTuple

from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.patches import Original, Patches
from compile_safe_log._dynamo.log_calls import back_off
from compile_safe_log._dynamo.tracing.verdicts import History
from compile_safe_log._settings.mode_rules import current_rules, is_strict


class Compilation(NamedTuple):
    """The compilation of one frame."""

    keeps_every_guard: bool  # False under a guard filter
    history: History


current = contextvars.ContextVar[Compilation | None]("compilation", default=None)
"""None for ways of compiling that do not pass through here, such as `aot_compile`."""


def patch(patches: Patches) -> None:
    patches.wrap(names.CONVERT_FRAME, _convert)
    patches.wrap(names.EXCEEDS_LIMIT, _exceeds_limit)


def _convert(
    original: Original, _: object, frame: FrameType, __: object, hooks: object, state: Any
) -> Any:
    # They raise here, where Dynamo does not call a bad setting its own internal error.
    current_rules()
    is_strict()
    # Dynamo drops a code's context when it is reset, and a history's refusals die with its code.
    shared = names.code_context.get_context(_convert.__code__)
    backed_off = shared.setdefault("backed_off", weakref.WeakValueDictionary())
    history = state.setdefault("compile_safe_log", History(backed_off=backed_off))
    versions = names.cache_entries(frame.f_code)
    history.versions = len(versions)
    if history.has_calls:
        checks = (version.guard_manager.check_verbose(frame.f_locals) for version in versions)
        back_off.note_failures(history, (check.verbose_code_parts for check in checks))
    token = current.set(Compilation(vars(hooks).get(names.GUARD_FILTER) is None, history))
    try:
        return original()
    finally:
        current.reset(token)


def _exceeds_limit(original: Original, size: Any) -> Any:
    answer = original()
    if not answer[0] or (compilation := current.get()) is None:
        return answer
    back_off.at_limit(compilation.history)
    counted = getattr(size, names.VERSION_COUNT) - compilation.history.uncounted_versions
    return original(dataclasses.replace(size, **{names.VERSION_COUNT: counted}))
