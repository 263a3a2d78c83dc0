"""Start the values of late calls for the host, and queue the calls until those have arrived."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compile_safe_log import _late, _state
from compile_safe_log._dynamo.devices import hardware, transfers
from compile_safe_log._dynamo.devices.reads import BatchedReads, Entry
from compile_safe_log._plan.device_notes import read_notes
from compile_safe_log._plan.runner import Part
from compile_safe_log._policy.families import FAMILIES

_ATTRIBUTE = "_compile_safe_log_calls"
_capture = threading.local()


class Detached(Part):
    """The late statements of a plan that lie between two indexes."""

    def __init__(self, plan: str, notes_text: str, indexes: Sequence[int]) -> None:
        super().__init__(plan, indexes)
        notes = read_notes(notes_text)
        self.tensors = [(n, is_whole) for n, _, is_whole in notes.tensors if n in self.places]
        self.numbers = frozenset(notes.numbers)

    def pick(self, values: Sequence[Any]) -> dict[int, Any]:
        """Return the values that these statements read, so that no others are kept alive."""
        return {place: values[place] for place in self.places if place < len(values)}

    def queue(self, values: dict[int, Any], callers: Sequence[Callable[..., Any]]) -> None:
        """Copy the tensors, which the next replay may overwrite, and start them for the host."""
        by_device: dict[torch.device, dict[int, Entry]] = {}
        size = 0
        for place, is_whole in self.tensors:
            tensor = values[place]
            size += tensor.numel() * tensor.itemsize
            if transfers.can_transfer(tensor):
                by_device.setdefault(tensor.device, {})[place] = Entry(values.pop(place), is_whole)
            else:
                values[place] = tensor.clone()
        sent = [_Sent(entries) for entries in by_device.values()]
        make = functools.partial(make_calls, self, values, callers, sent)
        _late.submit(make, [each.event for each in sent], size)


class _Sent:
    """The tensors of one device, on their way."""

    def __init__(self, entries: dict[int, Entry]) -> None:
        self._entries = entries
        self._packed = transfers.Packed([entry.part_to_send() for entry in entries.values()])
        for entry in entries.values():  # a graph's output that stays alive has it recorded anew
            entry.tensor = self._packed.bytes if entry.limits is None else entry.tensor.clone()
        self._host, self.event = hardware.start_copy(self._packed.bytes)

    def receive(self, values: dict[int, Any], numbers: frozenset[int]) -> list[Entry]:
        """Put the copies in their places, and return the entries of those on the device."""
        on_host = self._packed.unpack(self._host)
        for (place, item), copy in zip(self._entries.items(), on_host, strict=True):
            values[place] = item.host = copy
        served = {n: it for n, it in self._entries.items() if n not in numbers or it.limits}
        on_device = self._packed.unpack(self._packed.bytes) if served else ()
        for place, copy in zip(self._entries, on_device, strict=False):
            if (entry := served.get(place)) is not None:
                values[place] = entry.tensor = copy if entry.limits is None else entry.tensor
        return list(served.values())


@torch.compiler.disable  # type: ignore[untyped-decorator]
def make_calls(part: Detached, values: dict[int, Any], callers: Any, sent: Sequence[_Sent]) -> None:
    """Run the statements, now that their values have arrived."""
    try:
        served = [entry for each in sent for entry in each.receive(values, part.numbers)]
        with BatchedReads(served, are_private=True) if served else contextlib.nullcontext():
            part.run(values, callers)
    finally:
        values.clear()


@_state.cached
def between(plan: str, notes: str, start: int = 0, end: float = math.inf) -> Detached | None:
    """Return the late statements of a plan from one index up to another, if there are any."""
    indexes = [index for index in read_notes(notes).late_steps if start <= index < end]
    watch_closers()
    return Detached(plan, notes, indexes) if indexes else None


def when_arrived(tensor: torch.Tensor, use: Callable[[torch.Tensor], object]) -> None:
    """Queue a function, to be given a copy of a tensor that is on a GPU."""
    _late.deliver_arrived()
    watch_closers()
    host, event = hardware.start_copy(tensor)
    _late.submit(torch.compiler.disable(lambda: use(host)), [event], host.nbytes)  # type: ignore[no-untyped-call]


def watch_closers() -> None:
    """Have the queue emptied before anything that would change where its calls go."""
    # Asking for an event while any thread captures a CUDA graph would spoil the capture.
    _late.flush_before(["torch.cuda:CUDAGraph.capture_begin"])
    _late.flush_before(path for family in FAMILIES for path in family.closers)


def keep_for_replays(plan: str, notes: str, values: Sequence[Any]) -> None:
    """Have the calls queued after each replay of the CUDA graph that is being captured."""
    watch_closers()
    _late.wrappers.add(torch.cuda.CUDAGraph, "capture_end", _taking_calls)
    _late.wrappers.add(torch.cuda.CUDAGraph, "replay", _queueing_calls)
    part = Detached(plan, notes, read_notes(notes).replayed_steps)
    vars(_capture).setdefault("calls", []).append((part, part.pick(values), part.callers()))


def _taking_calls(capture_end: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(capture_end)
    def end(graph: object, *args: Any, **kwargs: Any) -> Any:
        setattr(graph, _ATTRIBUTE, vars(_capture).pop("calls", ()))
        return capture_end(graph, *args, **kwargs)

    return end


def _queueing_calls(replay: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(replay)
    def run(graph: object) -> None:
        replay(graph)
        if (calls := getattr(graph, _ATTRIBUTE, ())) and not hardware.is_capturing():
            _late.deliver_arrived()
            for part, values, callers in calls:
                part.queue(values.copy(), callers)

    return run
