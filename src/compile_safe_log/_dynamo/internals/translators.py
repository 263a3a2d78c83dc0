"""Questions to a translator whose answers are found differently from release to release."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from compile_safe_log._dynamo.internals import names, releases
from compile_safe_log._dynamo.internals.protocols import (
    Output,
    Source,
    Tracer,
    Translator,
    Variable,
)
from compile_safe_log._dynamo.internals.variables import field, is_a


def parent_of(tx: Translator) -> Translator | None:
    return vars(tx).get("parent")


def frames_of(tx: Translator | None) -> Iterator[Translator]:
    """The translator of each inlined frame, the innermost first."""
    while tx is not None:
        yield tx
        tx = parent_of(tx)


def current_root() -> Translator | None:
    """The translator of the frame that this thread is tracing."""
    try:
        return names.InstructionTranslator.current_tx()  # type: ignore[no-any-return]
    except AttributeError:
        return None


def is_exporting(tx: Translator) -> bool:
    return tx.export or (releases.HAS_IS_EXPORTING and torch.compiler.is_exporting())


def has_package(output: Output) -> bool:
    """Whether the compiled code goes into a precompile package, for other processes to load."""
    return vars(output).get(names.PACKAGE) is not None


def guarded_sources(output: Output) -> list[Source]:
    """Dynamo guards on whatever it has looked at."""
    return [guard.originating_source for guard in output.guards]


def built_variables(output: Output) -> list[Variable]:
    """Those that Dynamo has made for objects from outside."""
    built = getattr(output, names.BUILT_VARIABLES)
    return list(getattr(built, "cache", built).values())  # before 2.13, an object holds the dict


def contexts_of(tx: Translator) -> Iterator[Variable]:
    """Each context manager that has been entered, in any inlined frame."""
    for frame in frames_of(tx):
        yield from vars(frame).get(names.GENERIC_CONTEXTS, ())
        yield from (
            field(item, "ctx") for item in frame.stack if is_a(item, names.WithExitFunctionVariable)
        )


def handled_exception(tx: Translator) -> Variable | None:
    """What `sys.exc_info()` would give."""
    stacks = (vars(frame)[names.EXCEPTION_STACK] for frame in frames_of(tx))
    return next((stack[-1] for stack in stacks if len(stack)), None)


def raised_exception(tx: Translator) -> Variable | None:
    """The exception for which a handler is being looked for."""
    if releases.HAS_EXCEPTION_STACK:
        return vars(tx)[names.EXCEPTION_STACK]._current_exception  # type: ignore[no-any-return]
    return handled_exception(tx)


def operator_of(tracer: Tracer | None) -> Any:
    """The higher-order operator that a subgraph is traced for."""
    found = vars(tracer)[names.SUBGRAPH_OPERATOR]
    return (found[-1][1] if found else None) if isinstance(found, list) else found
