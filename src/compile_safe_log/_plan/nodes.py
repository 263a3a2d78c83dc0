"""The expressions and statements that a plan is stored as."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from compile_safe_log._plan.stand_ins import Path

SCALARS = (int, float, bool, str, type(None))
UNKNOWN: Final[Any] = object()
"""Stands for a value that cannot be had without running the program."""


class Node:
    """An expression that gives a value when the plan runs."""

    def parts(self) -> Sequence[Node]:
        """Return the expressions that it is made of."""
        return ()


@dataclass(eq=False)
class Literal(Node):
    value: str | bytes | int | float | None


@dataclass(eq=False)
class RuntimeName(Node):
    """A name in `runtime`, such as "builtins.format", or "module:name" of a loaded module."""

    path: str


@dataclass(eq=False)
class Attribute(Node):
    owner: Node
    name: str

    def parts(self) -> Sequence[Node]:
        return (self.owner,)


@dataclass(eq=False)
class Call(Node):
    function: Node
    args: Sequence[Node] = ()
    kwargs: Mapping[str, Node] = field(default_factory=dict)

    def parts(self) -> Sequence[Node]:
        return (self.function, *self.args, *self.kwargs.values())


@dataclass(eq=False)
class Items(Node):
    """A list or a tuple."""

    kind: type
    items: Sequence[Node]

    def parts(self) -> Sequence[Node]:
        return self.items


@dataclass(eq=False)
class Pairs(Node):
    """A dict."""

    pairs: Sequence[tuple[Node, Node]]

    def parts(self) -> Sequence[Node]:
        return [part for pair in self.pairs for part in pair]


@dataclass(eq=False)
class Operation(Node):
    """One of Python's operators. "[]" is a subscript, and "if" takes a test and two values."""

    symbol: str
    operands: Sequence[Node]

    def parts(self) -> Sequence[Node]:
        return self.operands


class Slot(Node):
    """A value that has a place in the list `v` while the plan runs."""


@dataclass(eq=False)
class Statement(Slot):
    """A log call, a change to the program's state, or a value for one of those."""

    value: Node
    path: Path = ()  # the frames that it runs in
    conditions: list[Node] = field(default_factory=list)
    outer_frames: int = 0  # how many of the compiled function's callers it may look at
    handling: Node | None = None  # the exception in whose `except` block it runs
    context: Node | None = None  # the context manager that it runs under
    is_in_try: bool = False

    def reads(self) -> list[Slot]:
        """Return the slots that must be filled before it runs."""
        around = filter(None, (self.handling, self.context))
        return list(slots_in(self.value, *around, *self.conditions))


def walk(*roots: Node) -> Iterator[Node]:
    """Yield the nodes of expressions, down to their slots."""
    queue = list(reversed(roots))
    while queue:
        yield (node := queue.pop())
        queue += reversed(node.parts())


def slots_in(*roots: Node) -> Iterator[Slot]:
    """Yield the slots that expressions read."""
    return (node for node in walk(*roots) if isinstance(node, Slot))


def is_literal(value: Any) -> bool:
    """Return whether `repr` gives source text for it."""
    if type(value) is float:
        return value - value == 0
    if type(value) is int:
        return value.bit_length() < 1024
    return type(value) in (str, bytes, bool, type(None))


def runtime_call(path: str, *args: Node) -> Call:
    """Return the expression that calls a function of `runtime`."""
    return Call(RuntimeName(path), args)


def method_call(owner: Node, name: str, *args: Node) -> Call:
    """Return the expression that calls a method."""
    return Call(Attribute(owner, name), args)
