"""Run the plan of a graph that is on a GPU."""

from __future__ import annotations

from typing import Any

import torch

from compile_safe_log import _state
from compile_safe_log._dynamo.devices import hardware
from compile_safe_log._dynamo.devices.reads import BatchedReads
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
        return runner.run(runner.without_steps(plan, tuple(notes.unsafe_steps)), values, later)
    if not notes.tensors or missing.get("transfers"):
        return runner.run(plan, values, later)
    reads = BatchedReads(values, notes.tensors)
    try:
        with reads:
            return runner.run(plan, values, later)
    finally:
        reads.release()


def _warn_of_capture(notes: DeviceNotes) -> None:
    lines = list(notes.calls[:_MOST_CALLS_NAMED])
    if rest := len(notes.calls) - len(lines):
        lines.append(f"and {rest} more")
    if lines:
        # By place, so that the same lines in graphs for other sizes are not named again.
        _state.report_once(
            frozenset(call.partition(": ")[0] for call in notes.calls),
            "A CUDA graph is being captured, and its replays run no Python, so they will not make "
            "these calls. Those that may read the device are left out of the capture too. Return "
            'the values and log them after the replay, or use mode="reduce-overhead".\n  '
            + "\n  ".join(lines),
        )
