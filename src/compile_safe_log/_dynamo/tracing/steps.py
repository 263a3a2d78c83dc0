"""What the tracer notes on the slots of a plan. None of it is stored."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from compile_safe_log._dynamo.tracing.verdicts import Objection, Site
from compile_safe_log._plan import text
from compile_safe_log._plan.nodes import UNKNOWN, Node, Slot, Statement, slots_in, walk
from compile_safe_log._policy.refusals import Refusal


class Moment(NamedTuple):
    """A point in a trace."""

    node: Any  # the last node of the main graph
    changes: int  # how many changes to Python objects came before


@dataclass(eq=False)
class Refused(Node):
    """A value that cannot be had after the graph. That is no obstacle to dropping its call."""

    refusal: Refusal


@dataclass(eq=False, kw_only=True)
class Notes(Slot):
    """A slot, with what is known of its value while tracing."""

    example: Any = UNKNOWN  # a value of the same type and shape, to try operations on
    region: Any = None  # the tracer of the subgraph that it belongs to, if any
    has_tensor: bool = False
    is_inert: bool = True  # it holds no object whose methods are the user's


@dataclass(eq=False, kw_only=True)
class Input(Notes):
    """What compiled code hands over: a traced `variable`, a load from `origin`, or else `real`."""

    variable: Any = None
    origin: Any = None
    real: Any = UNKNOWN
    is_live: bool = False  # not a copy, so a tensor in it shows what the graph did later
    is_on_device: bool = False  # a copy that the graph has made on a GPU
    is_borrowed: bool = False  # a CPU tensor that the plan copies, because the graph is on a GPU


@dataclass(eq=False)
class Step(Statement, Notes):
    """A statement of the plan, with the tracer's notes on it."""

    site: Site = ()
    position: Any = None  # the last node of the graph when it was recorded
    is_call: bool = False
    callee: str = ""  # what reports call it
    message: Sequence[Node] = ()  # the arguments of a call that make its text
    must_run: bool = False
    sees_state: bool = False  # it may look at the program's objects
    follows: Step | None = None  # the last change to those that it must see
    is_stateful: bool = False  # its value depends on what the plan has done before it
    may_get_copies: bool = True  # False if it may change the containers that it is given
    is_number: bool = False  # it is known to be one, even if it has no example
    is_trusted: bool = False  # it runs code of the user's that is meant to be deferred
    has_fixed_length: bool = False  # it is as long as its example, on every step
    is_iterator: bool = False  # its example is the list of its items
    fields: Sequence[str] = ()  # the attributes that its result is known to have
    # The variables of which its value holds a copy where eager code would hold the thing itself.
    holds: Sequence[tuple[Any, Moment]] = ()
    objection: Objection | None = None  # to a branch that it depends on, if the program uses it
    live_inputs: Sequence[Input] = field(init=False)
    refusal: Refusal | None = field(init=False)

    def __post_init__(self) -> None:
        slots = self.operands()
        self.refusal = refusal_in(self.value)
        self.has_tensor = any(slot.has_tensor for slot in slots)
        self.is_inert = all(slot.is_inert for slot in slots)
        self.live_inputs = [slot for slot in slots if isinstance(slot, Input) and slot.is_live]

    @property
    def label(self) -> str:
        """Return a call's place and name, for a notice."""
        scope, line = self.path[-1]
        return f"{scope.filename}:{line}: {self.callee}"

    def tests(self, *conditions: Node) -> list[Slot]:
        """Return the slots in some of its conditions, or in all of them."""
        return list(slots_in(*conditions or self.conditions))

    def operands(self) -> list[Notes]:
        """Return the slots in its value."""
        return [node for node in walk(self.value) if isinstance(node, Notes)]


def refusal_in(*roots: Node) -> Refusal | None:
    """Return why one of these expressions cannot be computed after the graph, if so."""
    found = (node.refusal for node in walk(*roots) if isinstance(node, (Refused, Step)))
    return next(filter(None, found), None)


def ingredients(step: Step) -> set[Step]:
    """Return a step, and the steps that its value is computed from."""
    found, queue = {step}, [step]
    while queue:
        parts = {slot for slot in queue.pop().operands() if isinstance(slot, Step)} - found
        found |= parts
        queue += parts
    return found


def upstream(roots: Iterable[Slot]) -> set[Slot]:
    """Return the slots given, and all that must be there before they can run."""
    found: set[Slot] = set()
    queue = list(roots)
    while queue:
        if (slot := queue.pop()) not in found:
            found.add(slot)
            if isinstance(slot, Step):
                queue += [*slot.reads(), *filter(None, [slot.follows])]
    return found


def needed_steps(steps: Sequence[Step]) -> list[Step]:
    """Return the steps that must run and those that they need, in order."""
    needed = upstream(step for step in steps if step.must_run)
    return [step for step in steps if step in needed]


def inputs_of(steps: Iterable[Step]) -> list[Input]:
    """Return what compiled code must hand to these steps, each once."""
    slots = (slot for step in steps for slot in step.reads())
    return list(dict.fromkeys(slot for slot in slots if isinstance(slot, Input)))


def try_out(value: Node) -> Any:
    """Compute a value from the examples of its slots. Return UNKNOWN if one of them has none."""
    examples = {slot: getattr(slot, "example", UNKNOWN) for slot in slots_in(value)}
    is_known = all(example is not UNKNOWN for example in examples.values())
    return text.evaluate(value, examples) if is_known else UNKNOWN
