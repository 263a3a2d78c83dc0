"""Write a plan's nodes down as Python, which reads its values from `v` and its runtime from `k`.

The stored form is the JSON list `[scopes, steps, spare slots, outer frames]`. A plan that changes
the program's state has a fifth item, the slot of its `Rewind`.
"""

from __future__ import annotations

import json
import keyword
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from compile_safe_log._plan import runtime
from compile_safe_log._plan.nodes import (
    UNKNOWN,
    Attribute,
    Call,
    Input,
    Items,
    Literal,
    Node,
    Operation,
    Pairs,
    Rewind,
    RuntimeName,
    Slot,
    Step,
    slots_in,
)
from compile_safe_log._plan.stand_ins import Scope

_Places = Mapping[Slot, int]


def write_plan(steps: Sequence[Step], inputs: Sequence[Input]) -> str:
    places = _places(steps, inputs)
    scopes: dict[Scope, int] = {}
    rows = [
        (
            [(scopes.setdefault(scope, len(scopes)), line) for scope, line in step.path],
            _statement(step, places),
        )
        for step in steps
    ]
    outer_frames = max(step.outer_frames for step in steps)
    rewind = [place for slot, place in places.items() if isinstance(slot, Rewind)]
    return json.dumps([list(scopes), rows, len(places) - len(inputs), outer_frames, *rewind])


def as_function(steps: Sequence[Step], inputs: Sequence[Input]) -> Callable[..., Any]:
    """A function of the inputs that gives the last step's value, for a guard to call."""
    places = {slot: place for place, slot in enumerate([*inputs, *steps])}
    lines = [f" v[{places[step]}] = {source(step.value, places)}" for step in steps]
    namespace: dict[str, Any] = {"k": runtime, "spare": [None] * len(steps)}
    exec("\n".join(["def run(*v):", " v = [*v, *spare]", *lines, " return v[-1]"]), namespace)
    return namespace["run"]  # type: ignore[no-any-return]


def try_out(value: Node) -> Any:
    """Compute a value from the examples of its slots. UNKNOWN if one of them has none."""
    slots = list(dict.fromkeys(slots_in(value)))
    if any(slot.example is UNKNOWN for slot in slots):
        return UNKNOWN
    text = source(value, {slot: place for place, slot in enumerate(slots)})
    return eval(text, {"k": runtime, "v": [slot.example for slot in slots]})


def source(node: Node, places: _Places) -> str:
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


def _places(steps: Sequence[Step], inputs: Sequence[Input]) -> _Places:
    read = (slot for step in steps for slot in step.reads())
    return {slot: place for place, slot in enumerate(dict.fromkeys([*inputs, *read]))}


def _statement(step: Step, places: _Places) -> str:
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
