"""Run the plan of a graph that is on a GPU."""

from __future__ import annotations

import contextlib
import math
import sys
from typing import Any

import torch

from compile_safe_log import _late, _state
from compile_safe_log._dynamo.devices import hardware, late
from compile_safe_log._dynamo.devices.reads import BatchedReads, in_batches
from compile_safe_log._dynamo.internals.lookup import missing
from compile_safe_log._plan import runner
from compile_safe_log._plan.device_notes import DeviceNotes, read_notes

_MOST_CALLS_NAMED = 20


def run(plan: str, values: list[Any], later: list[Any] | None, notes_text: str) -> Any:
    """Run a plan, with its reads of the device batched."""
    notes = read_notes(notes_text)
    for place in notes.borrowed:
        value = values[place]
        values[place] = value.detach().clone() if isinstance(value, torch.Tensor) else value.copy()
    if hardware.is_capturing():
        _warn_of_capture(notes)
        if notes.replayed_steps:
            late.keep_for_replays(plan, notes_text, values)
        return runner.run(runner.without_steps(plan, tuple(notes.unsafe_steps)), values, later)
    if notes.late_steps:
        must_queue = _late.deliver_arrived() or notes.tensors
        # A call may log the exception that its caller is handling, which will be gone later.
        if must_queue and sys.exc_info()[0] is None and not missing.get("transfers"):
            return _run_with_late_steps(plan, values, notes_text)
        _late.flush()
    with _batched_reads(notes, values):
        return runner.run(plan, values, later)


def _batched_reads(notes: DeviceNotes, values: list[Any]) -> Any:
    if not notes.tensors or missing.get("transfers"):
        return contextlib.nullcontext()
    return BatchedReads(in_batches(values, notes.tensors))


def _run_with_late_steps(plan: str, values: list[Any], notes_text: str) -> Any:
    """Run what cannot wait, and queue the late statements that the plan has come past."""
    if (part := late.between(plan, notes_text)) is not None and part.is_whole_plan:
        return part.queue(part.pick(values), part.callers())
    notes, made, reached = read_notes(notes_text), 0, 0.0

    def note(index: int, is_in_order: bool) -> None:
        nonlocal made, reached
        reached = index
        if is_in_order:
            earlier, made = late.between(plan, notes_text, made, index), index
            if earlier is not None:
                earlier.run(values, callers)

    callers, token = part.callers() if part else [], _late.progress.set((values, note))
    try:
        with _batched_reads(notes, values):
            now = runner.without_steps(plan, tuple(notes.late_steps))
            result, reached = runner.run(now, values, keeps_values=True), math.inf
        return result
    finally:
        _late.progress.reset(token)
        if (rest := late.between(plan, notes_text, made, reached)) is not None:
            rest.queue(rest.pick(values), callers)
        values.clear()


def _warn_of_capture(notes: DeviceNotes) -> None:
    lines = list(notes.calls[:_MOST_CALLS_NAMED])
    if rest := len(notes.calls) - len(lines):
        lines.append(f"and {rest} more")
    if lines:
        # By place, so that the same lines in graphs for other sizes are not named again.
        _state.report_once(
            frozenset(call.partition(": ")[0] for call in notes.calls),
            "A CUDA graph is being captured, and its replays run no Python, so they will not make "
            "these calls. Those that may read the device are left out of the capture too. With "
            "COMPILE_SAFE_LOG_MODE=late, a call that can be detached is made after each replay. "
            'Else return the values and log them then, or use mode="reduce-overhead".\n  '
            + "\n  ".join(lines),
        )
