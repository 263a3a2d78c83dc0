"""Seam: closure cells, whose contents Dynamo looks at even where the program only passes them on.

Comprehensions and generator expressions are closures too, so messages often go through cells.
"""

from __future__ import annotations

import logging
from typing import Any, NoReturn

from compile_safe_log._dynamo.guessing import guess
from compile_safe_log._dynamo.guessing.evidence import Evidence
from compile_safe_log._dynamo.internals import names, side_effects, translators, variables
from compile_safe_log._dynamo.internals.patches import Original, Patches
from compile_safe_log._dynamo.internals.protocols import Variable
from compile_safe_log._dynamo.internals.variables import field, is_a
from compile_safe_log._dynamo.tracing.speculative import Speculative
from compile_safe_log._dynamo.tracing.trace import Trace, trace_of
from compile_safe_log._policy.families import LOGGING


def patch(patches: Patches) -> None:
    patches.wrap(names.LOAD_CELL, _load_cell)
    patches.wrap(names.CHECK_INLINING, _check_inlining)
    patches.wrap(names.NAME_ARGUMENTS, _without_real_function)


def _load_cell(original: Original, effects: object, cell: Variable) -> Any:
    output = side_effects.output_of(effects)
    contents = None if output is None else side_effects.cell_contents(output, cell)
    return contents if is_a(contents, Speculative) else original()


def _check_inlining(original: Original, function: Any) -> Any:
    """Keep Dynamo from building a real function just to look it up in its lists."""
    root = translators.current_root()
    if root is None or trace_of(root.output) is None:
        return original()
    if is_a(function, names.UserFunctionVariable) and _leads_to_override(field(function, "fn")):
        return names.SkipResult(
            False, "traced down to an override"
        )  # older releases skip `logging`
    if is_a(function, names.LocalGeneratorFunctionVariable):
        function = field(function, "vt")
    return _without_real_function(original, function)


def _without_real_function(original: Original, function: Any) -> Any:
    """Keep Dynamo from realizing the closure of a function that logs, where it can do without."""
    root = translators.current_root()
    if root is None or (trace := trace_of(root.output)) is None:
        return original()
    if not (
        is_a(function, names.NestedUserFunctionVariable) and _closes_over_message(trace, function)
    ):
        return original()
    vars(function)["get_function"] = _not_a_constant
    try:
        return original()
    finally:
        del vars(function)["get_function"]


def _leads_to_override(function: Any) -> bool:
    is_stdlib = getattr(function, "__globals__", None) is vars(logging)
    return is_stdlib and function.__name__ in (*LOGGING.methods, "process")


def _closes_over_message(trace: Trace, function: Any) -> bool:
    tx, cells = trace.output.current_tx, function.closure.items if function.closure else ()
    contents = variables.variables_in(side_effects.cell_contents(tx.output, c) for c in cells)
    if any(is_a(item, Speculative) for item in contents):
        return True
    if not any(map(variables.is_unrealized_scalar, contents)):
        return False
    is_for_logging = guess.for_value(trace, tx, may_be_tested=False) is Evidence.CERTAIN
    return is_for_logging or guess.has_own_leaf(trace, tx, function)


def _not_a_constant(*_: object, **__: object) -> NoReturn:
    raise NotImplementedError
