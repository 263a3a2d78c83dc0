"""Seam: closure cells, whose contents Dynamo looks at even where the program only passes them on.

Comprehensions and generator expressions are closures too, so messages often go through cells.
"""

from __future__ import annotations

from types import CellType, FunctionType
from typing import Any, NoReturn

from torch._dynamo import trace_rules
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.functions import NestedUserFunctionVariable

from compile_safe_log._dynamo.internals.patches import Patches
from compile_safe_log._dynamo.messages.guessing import Evidence, evidence_of_logging
from compile_safe_log._dynamo.tracing.speculative import Speculative
from compile_safe_log._dynamo.tracing.trace import existing_trace
from compile_safe_log._dynamo.tracing.variables import is_a, is_unread_scalar, leaves
from compile_safe_log._policy.callees import mentions_logging


def patch(patches: Patches) -> None:
    patches.wrap(SideEffects, "load_cell", _load_cell, "self", "cellvar")
    patches.wrap(trace_rules, "check_verbose", _check_inlining, "obj")


def _load_cell(wrapped: Any, effects: Any, args: Any, kwargs: Any) -> Any:
    contents = _contents(effects, args[0] if args else kwargs["cellvar"])
    return contents if is_a(contents, Speculative) else wrapped(*args, **kwargs)


def _check_inlining(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo builds a real function to look it up in its lists, though it can do without."""
    function = args[0] if args else None
    if "GeneratorFunction" in type(function).__name__:
        function = vars(function).get("vt")
    if not (is_a(function, NestedUserFunctionVariable) and _closes_over_message(function)):
        return wrapped(*args, **kwargs)
    vars(function)["get_function"] = _not_a_constant
    try:
        return wrapped(*args, **kwargs)
    finally:
        del vars(function)["get_function"]


def _closes_over_message(function: Any) -> bool:
    output = InstructionTranslator.current_tx().output
    if (trace := existing_trace(output)) is None or not function.closure:
        return False
    cells = function.closure.items
    contents = leaves([_contents(output.side_effects, cell) for cell in cells])
    if any(is_a(item, Speculative) for item in contents):
        return True
    if not any(map(is_unread_scalar, contents)):
        return False
    blank_cells = tuple(CellType() for _ in cells)
    likeness = FunctionType(function.get_code(), function.f_globals, closure=blank_cells)
    if mentions_logging(likeness):
        return True
    return evidence_of_logging(trace, output.current_tx) is Evidence.STRONG


def _contents(effects: Any, cell: Any) -> Any:
    stored = effects.store_attr_mutations.get(cell, {})
    return stored.get("cell_contents", getattr(cell, "pre_existing_contents", None))


def _not_a_constant(*_: object, **__: object) -> NoReturn:
    raise NotImplementedError
