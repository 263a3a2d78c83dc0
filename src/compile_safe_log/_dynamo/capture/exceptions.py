"""Exceptions that are raised while tracing, which the plan rebuilds with their tracebacks."""

from __future__ import annotations

from collections.abc import Callable

from compile_safe_log._dynamo.internals import side_effects, variables
from compile_safe_log._dynamo.internals.protocols import Translator, Variable
from compile_safe_log._dynamo.internals.translators import raised_exception
from compile_safe_log._dynamo.tracing.call_stack import line_of
from compile_safe_log._dynamo.tracing.steps import Refused
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan.nodes import Items, Literal, Node, Pairs, runtime_call
from compile_safe_log._plan.stand_ins import is_dynamo_code, original_name
from compile_safe_log._policy import refusals


class _Raised:
    def __init__(self) -> None:
        self.frames: dict[Variable | None, list[tuple[Translator, int]]] = {}
        self.simulated: set[Variable | None] = set()


def note_frame(trace: Trace, tx: Translator) -> None:
    """Record that the exception being raised passes through this frame."""
    raised, error = trace.part(_Raised), raised_exception(tx)
    is_library = is_dynamo_code(tx.f_code)
    is_first = error not in raised.frames
    if is_first and (is_library or tx.current_instruction.opname != "RAISE_VARARGS"):
        raised.simulated.add(error)
    frames = raised.frames.setdefault(error, [])
    if not is_library and not (frames and frames[-1][0] is tx):  # raising it again adds no entry
        frames.append((tx, line_of(tx)))


def has_simulated(trace: Trace) -> bool:
    """Return whether Dynamo has simulated any exception in this trace."""
    return bool(trace.part(_Raised).simulated)


def is_simulated(trace: Trace, variable: Variable | None) -> bool:
    """Return whether Dynamo made this exception, in its own words, in Python's place."""
    return variable in trace.part(_Raised).simulated


def rebuild(
    trace: Trace, variable: Variable, kind: Node, capture: Callable[[Variable], Node]
) -> Node:
    """Return the expression that makes the exception again, with its traceback."""
    if is_simulated(trace, variable):
        return Refused(refusals.simulated_exception())
    core = variables.builtin_part(variable)
    fields = dict(side_effects.stored_fields(trace.output, variable))
    for name in ("__context__", "__cause__", "__suppress_context__"):
        if (item := vars(core).get(name)) is not None and variables.real_value(item) is not None:
            fields[name] = item
    frames: list[tuple[str | int, ...]] = [
        (tx.f_code.co_filename, original_name(tx.f_code.co_name), line)
        for tx, line in trace.part(_Raised).frames.get(variable, ())
    ]
    return runtime_call(
        "exception",
        kind,
        Items(tuple, [*map(capture, variables.field(core, "args"))]),
        Pairs([(Literal(name), capture(item)) for name, item in fields.items()]),
        Items(list, [Items(tuple, [*map(Literal, frame)]) for frame in frames]),
    )
