"""What a plan needs to know when its graph runs on a GPU. It is stored beside the plan, as JSON."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

from compile_safe_log import _state


class DeviceNotes(NamedTuple):
    # For each tensor on the device: its place in `v`, the bodies that read it, and whether all of
    # it is wanted, rather than what printing it shows. Body 0 is what runs under no test.
    tensors: Sequence[tuple[int, Sequence[int], bool]]
    borrowed: Sequence[int]  # the places of the program's own CPU tensors, which the plan copies
    unsafe_steps: Sequence[int]  # those that a capture leaves out, by their index
    calls: Sequence[str]  # those that its replays will not make
    late_steps: Sequence[int] = ()
    replayed_steps: Sequence[int] = ()
    numbers: Sequence[int] = ()  # the places of tensors that late steps need only on the host


@_state.cached
def read_notes(text: str) -> DeviceNotes:
    """Return the notes in a text."""
    return DeviceNotes(*json.loads(text))
