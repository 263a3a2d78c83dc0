"""The expressions and steps that a plan is built from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from compile_safe_log._plan.stand_ins import Path
from compile_safe_log._policy.refusals import Refusal

# Where an instruction is: the id of its code and its index, then the same for each inlining frame.
Site = tuple[tuple[int, int], ...]
SCALARS = (int, float, bool, str, type(None))
UNKNOWN: Final[Any] = object()
"""Stands for a value that cannot be had without running the program."""


class Node:
    """An expression that gives a value when the plan runs."""

    def parts(self) -> Sequence[Node]:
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


@dataclass(eq=False)
class Refused(Node):
    """A value that cannot be had after the graph. That is no obstacle to dropping its call."""

    refusal: Refusal


@dataclass(eq=False, kw_only=True)
class Slot(Node):
    """A value that has a place in the list `v` while the plan runs."""

    example: Any = UNKNOWN  # a value of the same type and shape, to try operations on
    preview: str = "<?>"  # what is known of its text without running the graph
    region: Any = None  # the tracer of the subgraph that it belongs to, if any
    has_tensor: bool = False
    is_inert: bool = True  # it holds no object whose methods are the user's


@dataclass(eq=False, kw_only=True)
class Input(Slot):
    """What compiled code hands over: a traced `variable`, a load from `origin`, or else `real`."""

    variable: Any = None
    origin: Any = None
    real: Any = UNKNOWN
    is_live: bool = False  # not a copy, so a tensor in it shows what the graph did later
    is_on_device: bool = False  # a copy that the graph has made on a GPU
    is_borrowed: bool = False  # a CPU tensor that the plan copies, because the graph is on a GPU


@dataclass(eq=False, kw_only=True)
class Rewind(Slot):
    """The object through which a plan sets the program's state to what it was at a call."""


@dataclass(eq=False)
class Step(Slot):
    """A statement: a log call, a change to the program's state, or a value for one of those."""

    value: Node
    path: Path = ()
    site: Site = ()
    is_call: bool = False
    must_run: bool = False
    conditions: list[Node] = field(default_factory=list)
    follows: Step | None = None  # the last change of state that it must see
    position: Any = None  # the last node of the graph when it was recorded
    outer_frames: int = 0  # how many of the compiled function's callers it may look at
    handling: Node | None = None  # the exception in whose `except` block it runs
    context: Node | None = None  # the context manager that it runs under
    is_in_try: bool = False
    is_stateful: bool = False  # its value depends on what the plan has done before it
    may_get_copies: bool = True  # False if it may change the containers that it is given
    has_fixed_length: bool = False  # it is as long as its example, on every step
    is_iterator: bool = False  # its example is the list of its items
    fields: Sequence[str] = ()  # the attributes that its result is known to have
    # CPU tensors whose memory it shares, as `numpy()` does, each with the node that it dates from.
    views: Sequence[tuple[Any, Any]] = ()
    # For a value that depends on a branch: that branch, and what to say if the program uses it.
    objection: tuple[tuple[int, int], Refusal] | None = None
    operands: Sequence[Slot] = field(init=False, repr=False)  # the slots in `value`
    live_inputs: Sequence[Input] = field(init=False)
    refusal: Refusal | None = field(init=False)

    def __post_init__(self) -> None:
        slots = self.operands = list(slots_in(self.value))
        self.refusal = refusal_in(self.value)
        self.has_tensor = any(slot.has_tensor for slot in slots)
        self.is_inert = all(slot.is_inert for slot in slots)
        self.live_inputs = [slot for slot in slots if isinstance(slot, Input) and slot.is_live]

    @property
    def label(self) -> str:
        scope, line = self.path[-1]
        return f"{scope.filename}:{line}: {self.preview}"

    def reads(self) -> Sequence[Slot]:
        around = [*filter(None, (self.handling, self.context)), *self.conditions]
        return [*self.operands, *slots_in(*around)] if around else self.operands


def walk(*roots: Node) -> Iterator[Node]:
    """The nodes of expressions, down to their slots."""
    queue = list(reversed(roots))
    while queue:
        yield (node := queue.pop())
        queue += reversed(node.parts())


def slots_in(*roots: Node) -> Iterator[Slot]:
    return (node for node in walk(*roots) if isinstance(node, Slot))


def refusal_in(*roots: Node) -> Refusal | None:
    found = (node.refusal for node in walk(*roots) if isinstance(node, (Refused, Step)))
    return next(filter(None, found), None)


def ingredients(step: Step) -> set[Step]:
    """A step, and the steps that its value is computed from."""
    found, queue = {step}, [step]
    while queue:
        parts = {slot for slot in queue.pop().operands if isinstance(slot, Step)} - found
        found |= parts
        queue += parts
    return found


def upstream(roots: Iterable[Slot]) -> set[Slot]:
    """The slots given, and all that must be there before they can run."""
    found: set[Slot] = set()
    queue = list(roots)
    while queue:
        if (slot := queue.pop()) not in found:
            found.add(slot)
            if isinstance(slot, Step):
                queue += [*slot.reads(), *filter(None, [slot.follows])]
    return found


def needed_steps(steps: Sequence[Step]) -> list[Step]:
    needed = upstream(step for step in steps if step.must_run)
    return [step for step in steps if step in needed]


def inputs_of(steps: Iterable[Step]) -> list[Input]:
    slots = (slot for step in steps for slot in step.reads())
    return list(dict.fromkeys(slot for slot in slots if isinstance(slot, Input)))


def is_literal(value: Any) -> bool:
    """Whether `repr` gives source text for it."""
    if type(value) is float:
        return value - value == 0
    if type(value) is int:
        return value.bit_length() < 1024
    return type(value) in (str, bytes, bool, type(None))


def runtime_call(path: str, *args: Node) -> Call:
    return Call(RuntimeName(path), args)


def method_call(owner: Node, name: str, *args: Node) -> Call:
    return Call(Attribute(owner, name), args)
