"""Guards on what a decision about a log call relied on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._dynamo.guards import GuardBuilder, install_guard

from compile_safe_log._dynamo.tracing.trace import Trace


def guard(trace: Trace, source: Any, kind: str) -> None:
    """Add one of Dynamo's own guards, such as TYPE_MATCH."""
    if source is not None and (source, kind) not in trace.guarded:
        trace.guarded.add((source, kind))
        install_guard(source.make_guard(getattr(GuardBuilder, kind)))


def guard_that(
    trace: Trace, source: Any, value: object, claim: str, check: Callable[[Any], bool]
) -> None:
    """Compile again once `check` fails on what `source` gives, or on `value` if there is none.

    `claim` says what is checked. It is what TORCH_LOGS=recompiles shows, and one guard is made
    for each claim about an object, however many calls rely on it.
    """
    key = source or id(value), claim
    if key in trace.guarded or trace.is_saved:  # a function cannot be saved with the code
        return
    trace.guarded.add(key)
    test = check if source is not None else lambda _: check(value)

    def LOGGING_STATE(builder: Any, guard: Any) -> None:  # named as Dynamo names its guards
        text = [f"{guard.name if source is not None else repr(value)}: {claim}"]
        manager = builder.get_guard_manager(guard)
        try:
            manager.add_lambda_guard(test, text, guard.user_stack)
        except TypeError:  # older releases take no stack
            manager.add_lambda_guard(test, text)

    anchor = source or trace.output.root_tx.import_source("logging")
    install_guard(anchor.make_guard(LOGGING_STATE))
