"""Guards on what a decision about a log call relied on."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from compile_safe_log._decisions import OWN_GUARD
from compile_safe_log._dynamo.internals import names, releases
from compile_safe_log._dynamo.internals.protocols import Source
from compile_safe_log._dynamo.internals.variables import source_name
from compile_safe_log._dynamo.tracing.trace import Trace

_waived = contextvars.ContextVar[list[str] | None]("waived", default=None)


class _Guarded(set[object]):
    """What is guarded already."""


def guard(trace: Trace, source: Source, kind: str, **options: str) -> None:
    """Add one of Dynamo's own guards, such as TYPE_MATCH."""
    if source is not None and _is_new(trace, source, kind, *options.values()):
        method = getattr(names.GuardBuilder, kind)
        names.install_guard(
            source.make_guard(functools.partial(method, **options) if options else method)
        )


def guard_that(
    trace: Trace, source: Source, value: object, claim: str, check: Callable[[Any], bool]
) -> None:
    """Compile again once `check` fails on what `source` gives, or on `value` if there is none.

    `claim` says what is checked. It is what TORCH_LOGS=recompiles shows, and one guard is made
    for each claim about an object, however many calls rely on it.
    """
    if not trace.has_guards or not _is_new(trace, source or id(value), claim):
        return
    if source is not None and issubclass(type(value), dict):  # whose guards may not be functions
        guard_together(trace, [source], claim, check)
        return

    def test(found: object) -> bool:
        return check(value if source is None else found) or _is_waived(claim)

    def LOGGING_STATE(builder: Any, guard: Any) -> None:  # named as Dynamo names its guards
        text = [f"{guard.name if source is not None else repr(value)}: {claim}{OWN_GUARD}"]
        stack = [guard.user_stack] * releases.LAMBDA_GUARDS_TAKE_STACK
        builder.get_guard_manager(guard).add_lambda_guard(test, text, *stack)

    names.install_guard((source or _anchor(trace)).make_guard(LOGGING_STATE))


def guard_not_shadowed(trace: Trace, source: Source, name: str) -> None:
    """Compile again once an object has an attribute of its own in the place of its method."""
    if releases.GUARDS_ANY_INSTANCE_DICT:
        guard(trace, source, "NOT_PRESENT_IN_GENERIC_DICT", attr=name)
    elif source is not None:
        claim = f"its {name} is that of its class"
        guard_that(trace, source, None, claim, lambda it: name not in getattr(it, "__dict__", ()))


def guard_together(
    trace: Trace, sources: Sequence[Source], claim: str, check: Callable[..., bool]
) -> None:
    """Do as `guard_that` does, for a check that takes the values of several sources."""
    if not trace.has_guards:
        return
    for source in sources:
        guard(trace, source, "TYPE_MATCH")
    texts = [*map(source_name, sources)]

    def LOGGING_STATE(builder: Any, _: Any) -> None:
        waived = functools.partial(_is_waived, claim)
        helpers = {**names.get_closure_vars(), "___check_logging": check, "___waived": waived}
        code = f"(___check_logging({', '.join(texts)}) or ___waived())"
        builder.add_python_lambda_leaf_guard_to_root(
            [code], [claim + OWN_GUARD], closure_vars=helpers
        )

    names.install_guard(_anchor(trace).make_guard(LOGGING_STATE))


@contextlib.contextmanager
def waived() -> Iterator[list[str]]:
    """Let our own guards pass in this thread. Yield a list of the claims that no longer hold."""
    claims: list[str] = []
    token = _waived.set(claims)
    try:
        yield claims
    finally:
        _waived.reset(token)


def _is_waived(claim: str) -> bool:
    if (claims := _waived.get()) is not None:
        claims.append(claim)
    return claims is not None


def _anchor(trace: Trace) -> Source:
    """Return a source for a guard that looks at none, because every guard needs one."""
    return trace.output.root_tx.import_source("logging")


def _is_new(trace: Trace, *key: object) -> bool:
    guarded = trace.part(_Guarded)
    is_new = key not in guarded
    guarded.add(key)
    return is_new
