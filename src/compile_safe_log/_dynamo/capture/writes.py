"""The frame's changes to objects from outside it, as steps that go before the call that sees them.

Nothing is assumed about what a filter, a handler or a `__str__` reads: every change is shown.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from compile_safe_log._dynamo.capture.arguments import Capture, Purpose
from compile_safe_log._dynamo.internals import names, side_effects, variables
from compile_safe_log._dynamo.internals.protocols import Translator, Variable
from compile_safe_log._dynamo.internals.variables import entries_of, field, is_a, unwrap
from compile_safe_log._dynamo.tracing.call_stack import place_of
from compile_safe_log._dynamo.tracing.steps import Input, Step, inputs_of, needed_steps, refusal_in
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan.nodes import (
    Items,
    Literal,
    Node,
    RuntimeName,
    method_call,
    runtime_call,
)
from compile_safe_log._plan.stand_ins import Path
from compile_safe_log._policy import refusals

# An object and the name of an attribute, or None for its contents.
Location = tuple[Variable, str | None]
_ABSENT = RuntimeName("ABSENT")
_NOTHING = Literal(None)


class _Write(NamedTuple):
    step: Step
    place: Sequence[Node]  # the arguments of `rewind.place_of`
    values: Sequence[Node]


class Writes:
    """The writes of one trace."""

    def __init__(self) -> None:
        self.last: Step | None = None
        self.locations: dict[Location, None] = {}  # all that the frame has written
        self.pending: dict[Location, None] = {}  # since the last step that sees state
        self.tensors: list[Variable] = []  # those that have been stored where a step can see them
        # By owner, and then by the name or the key.
        self._writes: defaultdict[Variable, dict[object, list[_Write]]] = defaultdict(dict)
        self._contents: dict[Variable, Any] = {}  # the variables that were in each at the last step
        # Where each object that the frame has made is stored, so that a change to it counts there.
        self._holders: defaultdict[Variable, set[Location]] = defaultdict(set)
        self._globals: Variable | None = None  # one variable stands for them all
        self._stale: set[Variable] = set()
        self._owners: dict[Variable, Input] = {}

    def note(self, owner: Variable, name: str | None) -> None:
        """Record that Dynamo has traced a write."""
        if is_a(owner, names.NewGlobalVariable):
            owner = self._globals = self._globals or owner
        if holders := self._holders.pop(owner, None):
            self.pending |= dict.fromkeys(holders)
            self._stale.update(holder for holder, _ in holders)
        # A mode of torch functions is gone again after the graph, and no log call depends on one.
        if not variables.is_new(owner) and not is_a(owner, names.TorchFunctionModeStackVariable):
            self.pending[owner, name] = self.locations[owner, name] = None

    def attribute(self, owner: Variable, name: str) -> tuple[Node, Node, Node]:
        """Return the place of an attribute, or of a global in the compiled function's module."""
        if is_a(owner, names.NewGlobalVariable):
            return Literal("item"), runtime_call("builtins.globals"), Literal(name)
        return Literal("attribute"), self._owner(owner), Literal(name)

    def show(self, trace: Trace, tx: Translator, reader: Step) -> None:
        """Have a step see all that the frame has changed so far."""
        self._add_steps(trace, tx, with_values=True)
        reader.sees_state, reader.follows = True, self.last

    def weave(self, trace: Trace, tx: Translator) -> tuple[list[Step], Step | None]:
        """Return the steps of the whole plan, and the one that makes its `Rewind`, if any.

        Dynamo has made every change when the plan runs. So an object that was last changed before
        the plan's first look needs no step, and the last change to any other needs no value.
        """
        first = next((step for step in needed_steps(trace.steps) if step.sees_state), None)
        if first is None or not self.locations:
            return needed_steps(trace.steps), None
        self._add_steps(trace, tx, with_values=False)
        early = set(trace.steps[: trace.steps.index(first)])
        rewind = Step(_NOTHING, place_of(tx.output.root_tx))
        places, idle = list[Node](), set[Step]()
        for owner, table in self._writes.items():
            fields = side_effects.stored_fields(trace.output, owner)
            is_early = all(writes[-1].step in early for writes in table.values())
            for key, writes in table.items():
                *earlier, last = writes
                if type(key) is str and key not in fields:  # the plan has taken it over
                    continue
                if is_early or refusal_in(*last.place):
                    _leave_to_dynamo(writes, idle)
                    continue
                index = Literal(len(places))
                places.append(Items(tuple, last.place))
                for write in earlier if key is None else ():
                    write.step.value = method_call(rewind, "splice", index, *write.values)
                last.step.value = method_call(rewind, "restore", index, *last.values[: key is None])
                last.step.refusal = None
                last.step.must_run = True
        rewind.value = runtime_call("Rewind", *places)
        self._check_values(trace, tx, idle)
        steps = [step for step in needed_steps(trace.steps) if step not in idle]
        return ([rewind, *steps], rewind) if places else (steps, None)

    def _check_values(self, trace: Trace, tx: Translator, idle: set[Step]) -> None:
        """Deal with the values that are stored for a while, and are not the frame's last."""
        steps = needed_steps(trace.steps)
        needed = set(steps)
        for owner, table in self._writes.items():
            for write in (w for writes in table.values() for w in writes if w.step in needed):
                if write.step.refusal is not None:
                    later = [step for step in steps[steps.index(write.step) :] if step.sees_state]
                    if any(step.live_inputs or not trace.must_compile for step in later):
                        trace.refuse(later, refusals.unsupported_state(_describe(owner, write)))
                    _leave_to_dynamo([write], idle)
                for item in inputs_of([write.step]):
                    # An output that the program does not have must send no gradient back.
                    is_made = item.has_tensor and item.variable.source is None
                    if is_made and variables.fake_of(item.variable).requires_grad:
                        item.variable = item.variable.call_method(tx, "detach", [], {})

    def _owner(self, owner: Variable) -> Input:
        return self._owners.setdefault(owner, Input(variable=owner, is_inert=False))

    def _add_steps(self, trace: Trace, tx: Translator, *, with_values: bool) -> None:
        pending, self.pending = self.pending, {}
        for owner, name in (location for location in pending if location[0].source is not None):
            capture = Capture(trace, tx, Purpose.STATE)
            for key, place, items in self._changes(capture, owner, name):
                # A key that has moved is removed and set again. Dynamo has only its last value.
                is_given = with_values or items[0] is _ABSENT
                given = items if is_given else items[: key is None]  # how many items stay
                values = [item if isinstance(item, Node) else capture(item) for item in given]
                step = Step(runtime_call("store", *place, *values), path_for(tx, owner))
                step.is_stateful = True
                step.live_inputs = []  # it only moves them about
                step.follows, self.last = self.last, step
                trace.steps.append(step)
                self._writes[owner].setdefault(key, []).append(_Write(step, place, values))
                self.tensors += [item.variable for item in inputs_of([step]) if item.has_tensor]
            for variable, _ in capture.copied:
                self._holders[variable].add((owner, name))
        self._stale.clear()

    def _changes(
        self, capture: Capture, owner: Variable, name: str | None
    ) -> Iterator[tuple[object, Sequence[Node], Sequence[Node | Variable]]]:
        """Yield the key, the place and the new values of each change since the last step."""
        before = self._contents.get(owner)

        def is_same(old: Variable | None, new: Variable) -> bool:
            return unwrap(old) is unwrap(new) and not (
                owner in self._stale and variables.is_new(unwrap(new))
            )

        if name is not None:
            # It is not there if Dynamo has taken a subgraph's changes back.
            value = side_effects.stored_fields(capture.tx.output, owner).get(name)
            if value is not None:
                is_deleted = is_a(value, names.DeletedVariable)
                yield name, self.attribute(owner, name), [_ABSENT if is_deleted else value]
        elif is_a(owner, names.ListVariable, names.DequeVariable):
            items = self._contents[owner] = [*map(unwrap, field(owner, "items"))]
            same = (
                map(is_same, before, items) if before is not None else _are_in_place(owner, items)
            )
            kept = [*same, False].index(False)
            place = Literal("contents"), self._owner(owner), _NOTHING
            yield None, place, [Literal(kept), *items[kept:]]
        elif is_a(owner, names.ConstDictVariable, names.SetVariable):
            is_set = is_a(owner, names.SetVariable)
            entries = self._contents[owner] = dict(entries_of(owner))
            before = _original_entries(owner) if before is None else before
            # A dict adds at its end, so the keys that have not moved come first, in order.
            rest = iter(before)
            in_order = itertools.takewhile(lambda key: key in rest, entries)
            unmoved = before.keys() & entries.keys() if is_set else set(in_order)
            changes: list[tuple[Any, Any]] = [
                (key, _ABSENT) for key in before if key not in unmoved
            ]
            for key, item in entries.items():
                if key not in unmoved or not (is_set or is_same(before[key], item)):
                    changes.append((key, Literal(True) if is_set else item))
            for key, item in changes:
                how = Literal("member" if is_set else "item")
                yield key, (how, self._owner(owner), capture(key.vt)), [item]


def path_for(tx: Translator, owner: Variable) -> Path:
    """Return the frame for a step that writes. A global is always the compiled function's."""
    return place_of(tx.output.root_tx if is_a(owner, names.NewGlobalVariable) else tx)


def _leave_to_dynamo(writes: Sequence[_Write], idle: set[Step]) -> None:
    for write in writes:
        write.step.value, write.step.refusal = _NOTHING, None
        idle.add(write.step)


def _are_in_place(owner: Variable, items: list[Variable]) -> Iterator[bool]:
    """Yield whether each item is the one that the real list has at its index."""
    for index, item in enumerate(items):
        is_item = is_a(source := item.source, names.GetItemSource)
        yield is_item and (source.base, source.index) == (owner.source, index)


def _original_entries(owner: Variable) -> dict[Any, Variable]:
    """Return a dict's first entries by the same keys as its present ones."""
    wrapper = names.HashableTracker
    entries = entries_of(owner, "original_items")
    return {key if is_a(key, wrapper) else wrapper(key): item for key, item in entries.items()}


def _describe(owner: Variable, write: _Write) -> str:
    name = getattr(write.place[2], "value", None)
    kind = getattr(variables.python_type(owner), "__name__", "container")
    return f"`{name}`" if isinstance(name, str) else f"a {kind}"
