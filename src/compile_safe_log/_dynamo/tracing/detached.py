"""Find the steps of a plan that can run late: they read nothing that may change meanwhile."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

from compile_safe_log import _state
from compile_safe_log._dynamo.tracing.steps import Input, Step, upstream
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan.nodes import SCALARS, Call, Literal, Node, RuntimeName, Slot, walk
from compile_safe_log._policy.leaves import family_of


class Wishes:
    """What the rules and the families say of a graph's calls."""

    def __init__(self) -> None:
        self.late: set[Step] = set()
        self.refused: dict[
            Step, str
        ] = {}  # those that the rules make late, each with why it is not
        self.take_host_copies: set[Step] = set()  # they want all elements, and show no device
        self.silent: set[Step] = set()  # they write no record, so they need not keep their turn


def wish(trace: Trace, call: Step, obstacle: str = "") -> None:
    """Note that a call's mode is `late`."""
    if obstacle:
        trace.part(Wishes).refused[call] = obstacle
    else:
        trace.part(Wishes).late.add(call)


def of_queue(name: str) -> Node:
    """Return the expression for a function of the queue."""
    return RuntimeName(f"compile_safe_log._late:{name}")


def find(trace: Trace, steps: Sequence[Step]) -> set[Step]:
    """Return the late calls that can be detached, and the steps that serve those alone."""
    wished = trace.part(Wishes).late
    late = {step for step in steps if wished and _could_wait(step, step in wished)}
    readers = collections.defaultdict[Slot, list[Step]](list)
    for step in steps:
        for slot in step.reads():
            readers[slot].append(step)
    queue = list(late)
    while queue:
        if (step := queue.pop()) in late:
            has_inputs = all(slot in late or _is_frozen(slot) for slot in step.reads())
            if not has_inputs or step is trace.result or not late.issuperset(readers[step]):
                late.remove(step)
                queue += [*readers[step], *(it for it in step.reads() if isinstance(it, Step))]
    return late


def replayable(steps: Sequence[Step], late: set[Step]) -> set[Slot]:
    """Return the late steps that can run after each replay, because they rest on no other step."""
    found = set[Slot]()
    for step in steps:
        if step in late and all(it in found or isinstance(it, Input) for it in step.reads()):
            found.add(step)
    return found & upstream(step for step in steps if step in found and step.must_run)


def with_marks(trace: Trace, steps: Sequence[Step], late: set[Step]) -> list[Step]:
    """Add what keeps the calls in order, and tells how far the plan got if a statement raises."""
    marked, follows_late_call, silent = list[Step](), False, trace.part(Wishes).silent
    for step in steps:
        is_in_order = step.is_call and step not in silent
        if step in late:
            follows_late_call |= step.must_run
        elif is_in_order or follows_late_call:
            for must_wait in [False] * follows_late_call + [True] * is_in_order:
                mark = Call(of_queue("reach"), [Literal(len(marked)), Literal(must_wait)])
                marked.append(Step(mark, step.path, step.conditions if must_wait else []))
            follows_late_call = False
        marked.append(step)
    return marked


def tell_of_waits(trace: Trace, steps: Sequence[Step], late: set[Step]) -> None:
    """Say once for each call why it is made at once, although its mode is `late`."""
    wishes = trace.part(Wishes)
    for step in steps:
        if step.is_call and step not in late and (step in wishes.late or step in wishes.refused):
            why = wishes.refused.get(step, "it is given an object or state that may change")
            tell_of_wait(f"The call at {step.label} is made at once, because {why}")
    writes = [step for step in steps if step.must_run and step.is_stateful and step.has_tensor]
    if any(isinstance(slot, Input) and slot.is_on_device for slot in upstream(writes)):
        scope, line = writes[0].path[-1]
        tell_of_wait(f"The step keeps a number from the device, as at {scope.filename}:{line}")


def tell_of_wait(cause: str) -> None:
    """Say once that something makes a step wait under `late`."""
    _state.report_once(cause, f"{cause}. So its step waits for the device, although it is late.")


def _could_wait(step: Step, is_wished: bool) -> bool:
    if step.is_stateful or (step.must_run and not is_wished):
        return False
    # Reading a DTensor may be a collective, which every rank must make at the same point.
    names = (node.path for node in walk(step.value) if isinstance(node, RuntimeName))
    return "dtensor" not in names and all(map(_is_frozen, step.live_inputs))


def _is_frozen(slot: Any) -> bool:
    """Return whether a value that is there before the late steps run will still be the same."""
    if isinstance(slot, Step):
        return slot.is_number or type(slot.example) in SCALARS
    if slot.variable is not None:  # the graph has made a copy, or it is a size
        return bool(slot.is_inert)
    family = family_of(slot.real)
    is_plain_tuple = type(slot.real) is tuple and all(type(it) in SCALARS for it in slot.real)
    return not slot.is_live or is_plain_tuple or (family is not None and family.can_wait)
