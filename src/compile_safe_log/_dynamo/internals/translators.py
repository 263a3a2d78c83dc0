"""Questions to a translator whose answers are found differently from release to release."""

from __future__ import annotations

import inspect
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
    """Return the translator of the frame into which this one is inlined."""
    return vars(tx).get("parent")


def frames_of(tx: Translator | None) -> Iterator[Translator]:
    """Yield the translator of each inlined frame, the innermost first."""
    while tx is not None:
        yield tx
        tx = parent_of(tx)


def current_root() -> Translator | None:
    """Return the translator of the frame that this thread is tracing."""
    try:
        return names.InstructionTranslator.current_tx()  # type: ignore[no-any-return]
    except AttributeError:
        return None


def is_star_argument(variable: Variable) -> bool:
    """Return whether this is the compiled function's `*args` or `**kwargs`, which hold no state."""
    root, name = current_root(), getattr(variable.source, "local_name", "")
    return root is not None and name in inspect.getargs(root.f_code)[1:]


def gives_up_arguments(root: Translator) -> bool:
    """Return whether the graph empties a list that it is given, as compiled autograd's does."""
    return bool(names.locals_to_steal(root.f_locals.get("self")))


def uses_inductor(output: Output) -> bool:
    """Return whether the backend is known to be Inductor."""
    return getattr(output.compiler_fn, "_compiler_name", "") == "inductor"


def is_exporting(tx: Translator) -> bool:
    """Return whether the frame is traced for `torch.export`."""
    return tx.export or (releases.HAS_IS_EXPORTING and torch.compiler.is_exporting())


def has_package(output: Output) -> bool:
    """Return whether the compiled code goes into a package for other processes to load."""
    return vars(output).get(names.PACKAGE) is not None


def guarded_sources(output: Output) -> list[Source]:
    """Return the sources that Dynamo has looked at, and so guards on."""
    return [guard.originating_source for guard in output.guards]


def count_size_constraints(output: Output) -> int:
    """Return how many guards and runtime assertions the trace has put on symbolic sizes."""
    return len(output.shape_env.guards) + int(output.shape_env.num_deferred_runtime_asserts)


def forbids_breaks(tx: Translator) -> bool:
    """Return whether the instruction is under `error_on_graph_break`."""
    return bool(vars(tx).get(names.ERROR_ON_BREAK))


def contexts_of(tx: Translator) -> Iterator[Variable]:
    """Yield each context manager that has been entered, in any inlined frame."""
    for frame in frames_of(tx):
        yield from vars(frame).get(names.GENERIC_CONTEXTS, ())
        yield from (
            field(item, "ctx") for item in frame.stack if is_a(item, names.WithExitFunctionVariable)
        )


def handled_exception(tx: Translator) -> Variable | None:
    """Return what `sys.exc_info()` would give."""
    stacks = (vars(frame)[names.EXCEPTION_STACK] for frame in frames_of(tx))
    return next((stack[-1] for stack in stacks if len(stack)), None)


def raised_exception(tx: Translator) -> Variable | None:
    """Return the exception for which a handler is being looked for."""
    if releases.HAS_EXCEPTION_STACK:
        return vars(tx)[names.EXCEPTION_STACK]._current_exception  # type: ignore[no-any-return]
    return handled_exception(tx)


def operator_of(tracer: Tracer | None) -> Any:
    """Return the higher-order operator that a subgraph is traced for."""
    found = vars(tracer)[names.SUBGRAPH_OPERATOR]
    return (found[-1][1] if found else None) if isinstance(found, list) else found
