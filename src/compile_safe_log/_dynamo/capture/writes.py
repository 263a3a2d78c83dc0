"""The frame's changes to objects from outside it, as steps that go before the call that sees them.

Nothing is assumed about what a filter, a handler or a `__str__` reads: every change is shown.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from compile_safe_log._dynamo.capture.arguments import Capture, Purpose
from compile_safe_log._dynamo.internals import names, variables
from compile_safe_log._dynamo.internals.protocols import Translator, Variable
from compile_safe_log._dynamo.internals.variables import entries_of, field, is_a, unwrap
from compile_safe_log._dynamo.tracing.call_stack import place_of
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan import nodes
from compile_safe_log._plan.nodes import Input, Literal, Node, RuntimeName, Step, method_call
from compile_safe_log._policy import refusals
from compile_safe_log._policy.refusals import Refusal

# An object and the name of an attribute, or None for its contents.
Location = tuple[Variable, str | None]
_ABSENT = RuntimeName("ABSENT")


class Writes:
    def __init__(self) -> None:
        self.rewind = nodes.Rewind()
        self.last: Step | None = None
        self.pending: dict[Location, None] = {}
        self.shown: dict[Location, Any] = {}  # the variables that were there at the last call
        self.values: list[Input] = []  # what has been stored, and is not a copy
        self.changed: set[Variable] = set()
        self.names: set[str | None] = set()  # of the attributes and globals that have been set
        # Where each object that the frame has made is stored, so that a change to it counts there.
        self._holders: defaultdict[Variable, set[Location]] = defaultdict(set)
        self._owners: dict[Variable, Input] = {}

    def note(self, owner: Variable, name: str | None) -> None:
        self.changed.add(owner)
        for location in self._holders.pop(owner, ()):
            self.pending[location] = None
            self.shown[location] = None
        # A mode of torch functions is gone again after the graph, and no log call depends on one.
        if not variables.is_new(owner) and not is_a(owner, names.TorchFunctionModeStackVariable):
            self.pending[owner, name] = None
            self.names.add(name)

    def change(self, tx: Translator, method: str, owner: Variable, name: str, *value: Node) -> Step:
        """The step that calls a method of `Rewind` for an attribute or a global."""
        if is_a(owner, names.NewGlobalVariable):  # always the compiled function's
            target = Literal("item"), nodes.runtime_call("builtins.globals"), Literal(name)
            tx = tx.output.root_tx
        else:
            target = Literal("attribute"), self.owner(owner), Literal(name)  # type: ignore[assignment]
        return self._step(tx, method, *target, *value)

    def owner(self, variable: Variable) -> Input:
        return self._owners.setdefault(variable, Input(variable=variable, is_inert=False))

    def show(self, trace: Trace, tx: Translator) -> Refusal | None:
        """Add the steps for what has changed since the last call. Returns what cannot be shown."""
        obstacle = None
        for location in list(self.pending):
            capture = Capture(trace, tx, Purpose.STATE)
            steps, contents = self._steps_for(capture, *location)
            if steps is None or any(step.refusal for step in steps):
                obstacle = obstacle or refusals.unsupported_state(_describe(*location))
                continue
            del self.pending[location]
            self.shown[location] = contents
            for variable in capture.copied:
                self._holders[variable].add(location)
            for step in steps:
                self.append(trace, step)
                self.values += [s for s in nodes.inputs_of([step]) if s.has_tensor or s.is_live]
        return obstacle

    def last_for(self, trace: Trace, tx: Translator, name: str) -> Step | None:
        """What a step on an attribute must follow, as its owner may be one of those changed."""
        if any(other == name for _, other in self.pending):
            self.show(trace, tx)
        return self.last if any(other == name for _, other in self.shown) else None

    def append(self, trace: Trace, step: Step) -> None:
        step.follows, self.last = self.last, step
        trace.steps.append(step)

    def bracket(self, trace: Trace, tx: Translator, steps: Sequence[Step]) -> list[Step]:
        """The whole plan: `steps`, with what protects a handler's own changes from Dynamo's."""
        self._detach_overwritten(trace, tx)
        before, after = [], []
        shown_names = {name for _, name in self.shown}
        for owner, name in {**self.shown, **self.pending}:
            is_overwritten = (owner, name) in self.pending and name in shown_names
            if name is not None and is_overwritten and owner.source is not None:
                after.append(self.change(tx, "overwrite", owner, name))
            elif name is None and _is_sequence(owner) and any(step.is_call for step in steps):
                before.append(self._step(tx, "splice", self.owner(owner)))
        return [*before, *steps, *after]

    def _step(self, tx: Translator, method: str, *args: Node) -> Step:
        step = Step(method_call(self.rewind, method, *args), place_of(tx))
        step.live_inputs = []  # it only moves them about
        return step

    def _steps_for(
        self, capture: Capture, owner: Variable, name: str | None
    ) -> tuple[list[Step] | None, Any]:
        tx, shown = capture.tx, self.shown.get((owner, name))
        if owner.source is None:
            return None, None
        if name is not None:
            table = tx.output.side_effects.store_attr_mutations.get(owner, {})
            if name not in table:  # Dynamo has taken a subgraph's changes back
                return [], None
            value = _ABSENT if is_a(table[name], names.DeletedVariable) else capture(table[name])
            return [self.change(tx, "show", owner, name, value)], None
        if _is_sequence(owner):
            items = [*map(unwrap, field(variables.builtin_part(owner), "items"))]
            kept = sum(1 for _ in _unchanged(owner, items, shown))
            added = map(capture, items[kept:])
            return [self._step(tx, "splice", self.owner(owner), Literal(kept), *added)], items
        if not is_a(owner, names.ConstDictVariable, names.SetVariable):
            return None, None
        how = "member" if is_a(owner, names.SetVariable) else "item"
        entries, original = dict(entries_of(owner)), _original_entries(owner)
        earlier = original if shown is None else shown
        changes = [(key, _ABSENT) for key in earlier if key not in entries] + [
            (key, Literal(True) if how == "member" else capture(item))
            for key, item in entries.items()
            if key not in earlier or (how == "item" and unwrap(earlier[key]) is not unwrap(item))
        ]
        target = Literal(how), self.owner(owner)
        return [self._step(tx, "show", *target, capture(k.vt), v) for k, v in changes], entries

    def _detach_overwritten(self, trace: Trace, tx: Translator) -> None:
        """An output that the program does not have must send no gradient back, not even zeros."""
        effects = trace.output.side_effects
        made = [item for item in self.values if item.has_tensor and item.variable.source is None]
        outside = [owner for owner in self.changed if not variables.is_new(owner)]
        kept = [*outside, *(effects.store_attr_mutations.get(owner, {}) for owner in outside)]
        still_stored = {*map(id, variables.variables_in(kept if made else ()))}
        for item in made:
            if (
                id(item.variable) not in still_stored
                and variables.fake_of(item.variable).requires_grad
            ):
                item.variable = item.variable.call_method(tx, "detach", [], {})
                trace.spare_nodes.append(item.variable.as_proxy().node)


def has_new_item(owner: Variable, name: str) -> bool:
    """Whether the frame has set or deleted this item of a dict."""
    key = names.HashableTracker(variables.constant(name))
    return unwrap(entries_of(owner).get(key)) is not unwrap(_original_entries(owner).get(key))


def _is_sequence(owner: Variable) -> bool:
    return is_a(owner, names.ListVariable, names.DequeVariable)


def _unchanged(
    owner: Variable, items: list[Variable], shown: list[Variable] | None
) -> Iterator[int]:
    """The leading items that are where the plan has them."""
    for index, item in enumerate(items):
        if shown is not None:
            is_same = index < len(shown) and unwrap(shown[index]) is item
        else:
            source = item.source
            is_item = is_a(source, names.GetItemSource)
            is_same = is_item and (source.base, source.index) == (owner.source, index)
        if not is_same:
            return
        yield index


def _original_entries(owner: Variable) -> dict[Any, Variable]:
    """By the same keys as its entries now. Dynamo keeps them by their variables."""
    wrapper = names.HashableTracker
    entries = entries_of(owner, "original_items")
    return {key if is_a(key, wrapper) else wrapper(key): item for key, item in entries.items()}


def _describe(owner: Variable, name: str | None) -> str:
    if name is not None:
        return f"something in `{name}` that cannot be copied"
    return f"the contents of a {getattr(variables.python_type(owner), '__name__', 'container')}"
