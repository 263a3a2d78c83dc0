"""The expressions and statements that a plan is written from."""

from __future__ import annotations

import keyword
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from compile_safe_log._plan import helpers
from compile_safe_log._plan.runner import Path, write_plan
from compile_safe_log._policy.refusals import Refusal

UNKNOWN: Final[Any] = object()
# Where an instruction is, through all the frames that were inlined to reach it.
Site = tuple[tuple[int, int], ...]


@dataclass(eq=False)
class Value:
    """Python source, in pieces, that gives a value when the plan runs."""

    pieces: Sequence[str | Value] = ()
    preview: str = "<?>"  # what is known of its text without running the graph
    refusal: Refusal | None = None  # an obstacle only if the value is deferred, not if dropped
    literal: Any = UNKNOWN

    def __post_init__(self) -> None:
        for piece in self.pieces:
            if isinstance(piece, Value):
                self.refusal = self.refusal or piece.refusal

    def slots(self) -> Iterator[Slot]:
        """The inputs and earlier steps that this reads."""
        for piece in self.pieces:
            if isinstance(piece, Slot):
                yield piece
            elif isinstance(piece, Value):
                yield from piece.slots()

    def source(self, index_of: Callable[[Slot], int]) -> str:
        return "".join(
            f"v[{index_of(piece)}]"
            if isinstance(piece, Slot)
            else (piece if isinstance(piece, str) else piece.source(index_of))
            for piece in self.pieces
        )


@dataclass(eq=False)
class Slot(Value):
    example: Any = UNKNOWN  # a value of the same type and shape, to try operations on
    region: Any = None  # the tracer of the subgraph that it belongs to, if any


@dataclass(eq=False)
class Input(Slot):
    """What the compiled code hands over: a graph output, a load from a source, or a constant."""

    variable: Any = None
    origin: Any = None
    real: Any = UNKNOWN
    # Real tensors that can be seen through it, which are therefore not snapshots.
    live_tensors: Sequence[Any] = ()


@dataclass(eq=False)
class Step(Slot):
    """A statement: a log call, or a value that is computed on the host for one."""

    path: Path = ()
    site: Site = ()
    is_call: bool = False
    must_run: bool = False
    has_fixed_length: bool = False  # a list as long as its example, on every step
    fields: Sequence[str] = ()  # the attributes that its result is known to have
    outer_frames: int = 0
    handling: Value | None = None  # the exception in whose `except` block it runs
    context: Value | None = None  # the context manager that it runs under
    is_in_try: bool = False
    # CPU tensors whose memory it shares, as `numpy()` does, each with its version at the time.
    views: Sequence[tuple[Any, int]] = ()
    conditions: list[tuple[Input, bool]] = field(default_factory=list)

    def slots(self) -> Iterator[Slot]:
        yield from super().slots()
        tests = (test for test, _ in self.conditions)
        yield from Value([self.handling or "", self.context or "", *tests]).slots()


def is_literal(value: object) -> bool:
    if type(value) is float:
        return math.isfinite(value)
    if type(value) is int:
        return value.bit_length() < 1024
    return type(value) in (str, bytes, bool, type(None))


def literal(value: object) -> Value:
    return Value([f"({value!r})"], str(value), literal=value)


def sequence(opening: str, values: Iterable[Value], closing: str) -> Value:
    values = list(values)
    pieces = [opening, *(piece for value in values for piece in (value, ",")), closing]
    return Value(pieces, f"{opening[-1]}{', '.join(v.preview for v in values)}{closing[0]}")


def mapping(items: Iterable[tuple[Value, Value]]) -> Value:
    pairs = (Value([key, ":", item], f"{key.preview}: {item.preview}") for key, item in items)
    return sequence("{", pairs, "}")


def call(function: str | Value, args: Sequence[Value], kwargs: Mapping[str, Value]) -> Value:
    keywords = [
        Value([f"{name}=", value])
        if name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        else Value([f"**{{{name!r}:", value, "}"])
        for name, value in kwargs.items()
    ]
    return Value([function, sequence("(", [*args, *keywords], ")")])


def attribute(owner: Value, name: str) -> Value:
    if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
        return Value([owner, f".{name}"])
    return call("k.builtins.getattr", [owner, literal(name)], {})


def try_out(value: Value) -> Any:
    """Compute a value from the examples of its inputs. UNKNOWN if one of them has none."""
    slots: list[Slot] = list(value.slots())
    examples = [_example_of(slot) for slot in slots]
    if value.refusal is not None or any(example is UNKNOWN for example in examples):
        return UNKNOWN
    index = {slot: position for position, slot in enumerate(slots)}
    return eval(value.source(index.__getitem__), {"k": helpers, "v": examples})


def _example_of(slot: Slot) -> Any:
    """Never an object of the user's, whose methods must not run at compile time."""
    if isinstance(slot, Input) and slot.example is UNKNOWN:
        kind = slot.real if isinstance(slot.real, type) else type(slot.real)
        is_inert = kind.__module__ in ("builtins", "torch") and slot.origin is None
        return slot.real if is_inert and not callable(slot.real) else UNKNOWN
    return slot.example


def upstream(roots: Iterable[Slot]) -> set[Slot]:
    """The slots given, and all that they are computed from."""
    found: set[Slot] = set()
    queue = list(roots)
    while queue:
        if (slot := queue.pop()) not in found:
            found.add(slot)
            queue += slot.slots()
    return found


def needed_steps(steps: Sequence[Step]) -> list[Step]:
    needed = upstream(step for step in steps if step.must_run)
    return [step for step in steps if step in needed]


def inputs_of(steps: Iterable[Step]) -> list[Input]:
    slots = (slot for step in steps for slot in step.slots())
    return list(dict.fromkeys(slot for slot in slots if isinstance(slot, Input)))


def plan_for(steps: Sequence[Step], inputs: Sequence[Input]) -> str:
    read = {slot for step in steps for slot in step.slots()}
    results = [step for step in steps if step in read]
    index = {slot: position for position, slot in enumerate([*inputs, *results])}
    statements = [(step.path, _statement(step, index)) for step in steps]
    return write_plan(statements, len(results), max(step.outer_frames for step in steps))


def _statement(step: Step, index: Mapping[Slot, int]) -> str:
    lines = [(f"v[{index[step]}] = " if step in index else "") + step.source(index.__getitem__)]
    if step.context is not None:
        lines = [f"with {step.context.source(index.__getitem__)}: {lines[0]}"]
    if step.is_in_try:
        scope, line = step.path[-1]
        report = f" k.escaped({scope.filename!r}, {line})"
        lines = ["try:", f" {lines[0]}", "except k.builtins.Exception:", report]
    if step.handling is not None:
        error = Value([step.handling]).source(index.__getitem__)
        lines = [
            f"try: raise {error}",
            "except k.builtins.BaseException as error:",
            " error.__traceback__ = error.__traceback__.tb_next",
            *(f" {line}" for line in lines),
        ]
    if step.conditions:
        tests = (f"{'' if taken else 'not '}v[{index[test]}]" for test, taken in step.conditions)
        lines = [f"if {' and '.join(tests)}:", *(f" {line}" for line in lines)]
    return "\n".join(lines)
