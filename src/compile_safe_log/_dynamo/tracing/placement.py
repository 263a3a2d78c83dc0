"""Where a graph runs: on which device and stream, and what its plan must know of that."""

from __future__ import annotations

import collections
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node as GraphNode

from compile_safe_log._dynamo.devices import hardware
from compile_safe_log._dynamo.internals import names
from compile_safe_log._dynamo.internals.translators import contexts_of
from compile_safe_log._dynamo.internals.variables import is_a, unwrap
from compile_safe_log._dynamo.tracing import detached, purity
from compile_safe_log._dynamo.tracing.steps import Input, Step, upstream
from compile_safe_log._dynamo.tracing.trace import Trace
from compile_safe_log._plan.device_notes import DeviceNotes
from compile_safe_log._plan.nodes import Attribute, Call, Node, RuntimeName, Slot, walk
from compile_safe_log._plan.text import write_plan

_SET_STREAM = frozenset({"set_stream", "_set_stream_by_id", "_cuda_setStream", "_xpu_setStream"})
_READ_EVERY_ELEMENT = ("tolist", "cpu", "numpy")


class _Switches:
    def __init__(self) -> None:
        self.are_present = False
        self.checked_at: GraphNode | None = None


def is_on_gpu(fake: Any) -> bool:
    """Return whether a value is a tensor on a GPU."""
    return isinstance(fake, torch.Tensor) and hardware.is_gpu(fake.device)


def gpu_of(trace: Trace) -> torch.device | None:
    """Return the first GPU that the graph so far uses."""
    return next(_gpus(trace), None)


def gpus_of(trace: Trace) -> tuple[torch.device, ...]:
    """Return each GPU that the graph uses."""
    return tuple(set(_gpus(trace)))


def _gpus(trace: Trace) -> Iterator[torch.device]:
    nodes = (node for tracer in trace.output.tracers for node in tracer.graph.nodes)
    fakes: Iterator[Any] = (node.meta.get("example_value") for node in nodes)
    return (fake.device for fake in fakes if is_on_gpu(fake))


def may_be_on_side_stream(trace: Trace) -> bool:
    """Return whether work that is added now may go to another stream than the plan's."""
    found = trace.part(_Switches)
    for node in purity.nodes_after(trace.output.tracers[0].graph, found.checked_at):
        found.are_present |= getattr(node.target, "__name__", "") in _SET_STREAM
    found.checked_at = trace.position
    contexts = map(unwrap, contexts_of(trace.output.current_tx))
    return found.are_present or any(
        is_a(item, names.StreamContextVariable, names.StreamVariable) for item in contexts
    )


def write(
    trace: Trace, steps: Sequence[Step], inputs: Sequence[Input], *special: Step | None
) -> tuple[str, str]:
    """Return the texts of a plan and of its `DeviceNotes`, which are "" if it needs none."""
    late, is_on_gpu = detached.find(trace, steps), gpu_of(trace) is not None
    if trace.rules.has_late:
        detached.tell_of_waits(trace, steps if is_on_gpu else (), late)
        steps = detached.with_marks(trace, steps, late)
    plan = write_plan(steps, inputs, *special)
    return plan, _write_notes(trace, steps, inputs, late) if is_on_gpu or late else ""


def _write_notes(
    trace: Trace, steps: Sequence[Step], inputs: Sequence[Input], late: set[Step]
) -> str:
    bodies: dict[tuple[Node, ...], int] = {(): 0}
    readers: dict[Slot, set[int]] = {}
    wanted_whole, on_host = set[Node](), trace.part(detached.Wishes).take_host_copies
    unsafe: set[Slot] = {item for item in inputs if item.is_on_device}
    for step in steps:
        body = bodies.setdefault(tuple(step.conditions), len(bodies))
        slots = step.reads()
        for slot in step.tests() if step.is_trusted else slots:  # such code reads for itself
            readers.setdefault(slot, set()).add(body)
        if not unsafe.isdisjoint(slots) or _shows_object(step):
            unsafe.add(step)
        for node in walk(step.value):
            match node:
                case Call(Attribute(Call(Attribute(owner, "clone")) | owner, name)):
                    wanted_whole.update([owner] * (name in _READ_EVERY_ELEMENT or step in on_host))
    unsafe -= upstream(filter(None, [trace.result]))  # a result cannot be left out
    replayed = detached.replayable(steps, late)
    unsafe.update(step for step in steps if step in replayed and step.must_run)
    notes = DeviceNotes(
        [
            (n, [*readers[i]], i in wanted_whole)
            for n, i in enumerate(inputs)
            if i.is_on_device and i in readers
        ],
        [place for place, item in enumerate(inputs) if item.is_borrowed],
        [index for index, step in enumerate(steps) if step in unsafe],
        list(dict.fromkeys(step.label for step in steps if step.is_call and step not in replayed)),
        [index for index, step in enumerate(steps) if step in late],
        [index for index, step in enumerate(steps) if step in replayed],
        _needed_only_on_host(late, on_host, inputs),
    )
    return json.dumps(notes)


def _needed_only_on_host(
    steps: set[Step], writers: set[Step], inputs: Sequence[Input]
) -> list[int]:
    """Return the places of the tensors for which a plain copy on the host would do."""
    other_uses = collections.Counter[Node](slot for step in steps for slot in step.reads())
    for node in walk(*(step.value for step in steps)):
        match node:
            case Call(Attribute(owner, "item" | "tolist")):
                other_uses[owner] -= 1
            case Call(RuntimeName("builtins.bool" | "builtins.float" | "builtins.int"), [owner]):
                other_uses[owner] -= 1
    other_uses.subtract(slot for step in steps & writers for slot in step.operands())
    return [n for n, item in enumerate(inputs) if item.is_on_device and not other_uses[item]]


def _shows_object(step: Step) -> bool:
    """Return whether a step makes text of an object, which may hold a tensor and read it."""
    makes_text = step.is_call or isinstance(step.example, str)
    return makes_text and not all(item.is_inert for item in step.live_inputs)
