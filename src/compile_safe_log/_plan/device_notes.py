"""What a plan needs to know when its graph runs on a GPU. It is stored beside the plan, as JSON."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

from compile_safe_log import _state
from compile_safe_log._plan.nodes import Attribute, Call, Input, Node, Slot, Step, walk

_READ_EVERY_ELEMENT = ("tolist", "cpu", "numpy")


class Notes(NamedTuple):
    # For each tensor on the device: its place in `v`, the bodies that read it, and whether all of
    # it is wanted, rather than what printing it shows. Body 0 is what runs under no test.
    tensors: Sequence[tuple[int, Sequence[int], bool]]
    borrowed: Sequence[int]  # the places of the program's own CPU tensors, which the plan copies
    unsafe_steps: Sequence[int]  # those that may read the device, by their index
    calls: Sequence[str]


def write_notes(steps: Sequence[Step], inputs: Sequence[Input]) -> str:
    bodies: dict[tuple[Node, ...], int] = {(): 0}
    readers: dict[Slot, set[int]] = {}
    wanted_whole: set[Node] = set()
    unsafe: set[Slot] = {item for item in inputs if item.is_on_device}
    for step in steps:
        body = bodies.setdefault(tuple(step.conditions), len(bodies))
        slots = list(step.reads())
        for slot in slots:
            readers.setdefault(slot, set()).add(body)
        if not unsafe.isdisjoint(slots) or _shows_object(step):
            unsafe.add(step)
        for node in walk(step.value):
            match node:
                case Call(Attribute(Call(Attribute(owner, "clone")) | owner, name)):
                    wanted_whole.update([owner] * (name in _READ_EVERY_ELEMENT))
    notes = Notes(
        [(n, [*readers[i]], i in wanted_whole) for n, i in enumerate(inputs) if i.is_on_device],
        [place for place, item in enumerate(inputs) if item.is_borrowed],
        [index for index, step in enumerate(steps) if step in unsafe],
        list(dict.fromkeys(step.label for step in steps if step.is_call)),
    )
    return json.dumps(notes)


@_state.cached
def read_notes(text: str) -> Notes:
    return Notes(*json.loads(text))


def _shows_object(step: Step) -> bool:
    """An object of the program's may hold a tensor, and read it to make its text."""
    makes_text = step.is_call or isinstance(step.example, str)
    return makes_text and not all(item.is_inert for item in step.live_inputs)
