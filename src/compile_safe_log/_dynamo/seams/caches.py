"""Seam: the call of a function under `lru_cache`, by whatever route it is made."""

from __future__ import annotations

from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.patches import Original, Patches
from compile_safe_log._dynamo.internals.protocols import Translator, Variable
from compile_safe_log._dynamo.log_calls import dispatch
from compile_safe_log._dynamo.tracing.trace import trace_of


def patch(patches: Patches) -> None:
    patches.wrap(names.CALL_WRAPPER, _call)


def _call(
    original: Original,
    wrapper: Variable,
    tx: Translator,
    args: list[Variable],
    kwargs: dict[str, Variable],
) -> Variable:
    if (trace := trace_of(tx.output)) is None:
        return original()  # type: ignore[no-any-return]
    return dispatch.call_wrapper(trace, tx, wrapper, list(args), kwargs, original)
