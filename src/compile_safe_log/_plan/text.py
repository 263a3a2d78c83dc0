"""Write a plan's nodes down as Python, which reads its values from `v` and its tools from `k`.

The stored form is a JSON object with the fields of `StoredPlan`. Format 1 was a list.
"""

from __future__ import annotations

import json
import keyword
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from compile_safe_log import _state
from compile_safe_log._plan import runtime
from compile_safe_log._plan.nodes import (
    Attribute,
    Call,
    Items,
    Literal,
    Node,
    Operation,
    Pairs,
    RuntimeName,
    Slot,
    Statement,
)
from compile_safe_log._plan.stand_ins import Scope

_Places = Mapping[Slot, int]


VERSION = 2


class StoredPlan(NamedTuple):
    """A plan as it is kept in compiled code."""

    scopes: Sequence[Sequence[str]]  # the fields of each `Scope`
    # For each statement: its frames, as pairs of a scope's index and a line, and its source.
    statements: Sequence[tuple[Sequence[Sequence[int]], str]]
    spare_slots: int
    outer_frames: int
    rewind_slot: int | None = None  # the first statement fills it, before Dynamo's writes
    version: int = 1
    result_slot: int | None = None  # holds what the compiled function returns


def write_plan(
    steps: Sequence[Statement],
    inputs: Sequence[Slot],
    rewind: Slot | None = None,
    result: Slot | None = None,
) -> str:
    """Return the text of a plan that is to be given the values of `inputs`."""
    read = (slot for step in steps for slot in step.reads())
    slots = dict.fromkeys([*inputs, *read, *filter(None, [result])])
    places = {slot: place for place, slot in enumerate(slots)}
    scopes: dict[Scope, int] = {}
    rows = [
        (
            [(scopes.setdefault(scope, len(scopes)), line) for scope, line in step.path],
            _statement(step, places),
        )
        for step in steps
    ]
    outer_frames = max(step.outer_frames for step in steps)
    spare, slot = len(places) - len(inputs), None if rewind is None else places[rewind]
    plan = StoredPlan(
        list(scopes),
        rows,
        spare,
        outer_frames,
        slot,
        VERSION,
        None if result is None else places[result],
    )
    return json.dumps(plan._asdict())


def read_plan(text: str) -> StoredPlan:
    """Return the plan in a text. One of a later format is reported, and comes back empty."""
    stored = json.loads(text)
    if isinstance(stored, list):
        return StoredPlan(*stored)
    if stored["version"] <= VERSION:
        return StoredPlan(**stored)
    message = (
        f"Saved code holds its log calls in format {stored['version']}, and this release reads up "
        f"to format {VERSION}, so they are not made. Upgrade compile_safe_log, or compile again."
    )
    _state.report_once(message, message, logging.ERROR)
    return StoredPlan([], [], 0, 0)


def function_source(steps: Sequence[Statement], inputs: Sequence[Slot]) -> str:
    """Return the source of a function of the inputs that gives the last step's value."""
    places = {slot: place for place, slot in enumerate([*inputs, *steps])}
    lines = [f" v[{places[step]}] = {source(step.value, places)}" for step in steps]
    return "\n".join(
        ["def run(*v):", f" v = [*v, *[None] * {len(steps)}]", *lines, " return v[-1]"]
    )


def load_function(text: str) -> Callable[..., Any]:
    """Return the function that `function_source` wrote."""
    namespace: dict[str, Any] = {"k": runtime}
    exec(text, namespace)
    return namespace["run"]  # type: ignore[no-any-return]


def evaluate(value: Node, values: Mapping[Slot, object]) -> Any:
    """Compute an expression from the values of its slots."""
    text = source(value, {slot: place for place, slot in enumerate(values)})
    return eval(text, {"k": runtime, "v": list(values.values())})


def source(node: Node, places: _Places) -> str:
    """Return an expression as Python, with each slot read from its place in `v`."""

    def of(part: Node) -> str:
        return source(part, places)

    match node:
        case Slot():
            return f"v[{places[node]}]"
        case Literal(value):
            return f"({value!r})"
        case RuntimeName(path):
            module, _, name = path.rpartition(":")
            return f"k.loaded({module!r}).{name}" if module else f"k.{name}"
        case Attribute(owner, name):
            is_word = _is_word(name)
            return f"{of(owner)}.{name}" if is_word else f"k.builtins.getattr({of(owner)},{name!r})"
        case Call(function, args, kwargs):
            keywords = (
                f"{name}={of(item)}" if _is_word(name) else f"**{{{name!r}:{of(item)}}}"
                for name, item in kwargs.items()
            )
            return f"{of(function)}({','.join([*map(of, args), *keywords])})"
        case Items(kind, items):
            listed = "".join(f"{of(item)}," for item in items)
            return f"[{listed}]" if kind is list else f"({listed})"
        case Pairs(pairs):
            return "{" + ",".join(f"{of(key)}:{of(item)}" for key, item in pairs) + "}"
        case Operation("[]", (whole, index)):
            return f"{of(whole)}[{of(index)}]"
        case Operation("if", (test, if_true, if_false)):
            return f"({of(if_true)} if {of(test)} else {of(if_false)})"
        case Operation(symbol, (operand,)):
            return f"({symbol} {of(operand)})"
        case Operation(symbol, operands):
            return "(" + f" {symbol} ".join(map(of, operands)) + ")"
    raise TypeError(f"{node!r} cannot be part of a plan")


def _is_word(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


def _statement(step: Statement, places: _Places) -> str:
    lines = [(f"v[{places[step]}] = " if step in places else "") + source(step.value, places)]
    if step.context is not None:
        lines = [f"with {source(step.context, places)}: {lines[0]}"]
    if step.is_in_try:
        scope, line = step.path[-1]
        report = f" k.escaped({scope.filename!r}, {line})"
        lines = ["try:", f" {lines[0]}", "except k.builtins.Exception:", report]
    if step.handling is not None:
        lines = [
            f"try: raise {source(step.handling, places)}",
            "except k.builtins.BaseException as error:",
            " error.__traceback__ = error.__traceback__.tb_next",
            *(f" {line}" for line in lines),
        ]
    if step.conditions:
        tests = " and ".join(source(test, places) for test in step.conditions)
        lines = [f"if {tests}:", *(f" {line}" for line in lines)]
    return "\n".join(lines)
