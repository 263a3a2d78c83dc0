"""Read what a process's watch and `faulthandler` have left in its ring file."""

from __future__ import annotations

import functools
import json
import re
import struct
from typing import Any, NamedTuple
from zlib import crc32

from compile_safe_log._recorder.ring import layout

_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d{1,9}|\?\?\?) in (.*)$', re.MULTILINE)
_DUMPED_CHARACTER = re.compile(r"\\(?:x([89a-f][0-9a-f])|u([0-9a-f]{4})|U(000[0-9a-f]{5}))")

BYSTANDER = "main, while another thread aborted"


class Frame(NamedTuple):
    file: str
    line: int
    function: str


Frames = tuple[Frame, ...]  # outermost first


class Stack(NamedTuple):
    frames: Frames
    thread: str = ""
    held: tuple[float, ...] = ()  # how long each frame was seen at its line; empty if seen once
    stayed: tuple[float, ...] = ()  # and how long in its function
    calls: str | None = None  # the method in C that the innermost frame may be blocked in


class Count(NamedTuple):
    started: int
    is_exact: bool  # sends and receives are not in it


class Pending(NamedTuple):
    """The oldest operation of a process group that PyTorch's own recorder shows as unfinished."""

    group: str
    number: int | None  # None for a send or a receive
    kind: str


class Waits(NamedTuple):
    """The share of its time for which a rank has waited."""

    thirds: tuple[float, ...]  # in each third of the time that was sampled
    typical: float  # between two collectives, where a long pause counts no more than a short one

    @property
    def share(self) -> float:
        return sum(self.thirds) / 3


class Spot(NamedTuple):
    line: Frame
    task: str | None
    span: str


class Pace(NamedTuple):
    seconds: float
    samples: int
    waits: tuple[Waits, Waits]  # in collectives, and then also in calls that may wait for a device
    pipelined: float  # the share of time in sends, receives and pipeline schedules
    spots: dict[Spot, float]  # where it does most of its own work, with the share of its time


class Beat(NamedTuple):
    number: int
    time: float
    changes: int  # rises with each beat that finds progress
    quiet: float  # seconds without progress
    usual: float  # the longest pause at this very stack that has ended
    collectives: dict[str, Count]  # by process group
    stacks: tuple[Stack, ...]  # the main thread's is first
    is_last: bool  # written at the exit or the failure
    pending: tuple[Pending, ...]
    pace: Pace | None
    sees_crashes: bool  # the program has not taken `faulthandler` over
    at_sigterm: Beat | None  # the last one before a SIGTERM


@functools.lru_cache(maxsize=4096, typed=True)
def _shared(value: Any) -> Any:
    """Return one shared copy of a value that many ranks have in common."""
    return value


def frames_of(rows: Any) -> Frames:
    return _frames(tuple(map(tuple, rows)))


@functools.lru_cache(maxsize=4096)
def _frames(rows: tuple[tuple[Any, ...], ...]) -> Frames:
    """Convert a stack once for all the ranks that have it, and let them share the result."""
    return tuple(Frame(str(file), int(line), str(function)) for file, line, function in rows)


def read_beat(data: bytes) -> Beat | None:
    """Return the later of the watch's two blocks that is whole."""
    blocks = data[: layout.WATCH_SIZE], data[layout.WATCH_SIZE :]
    # The number is little-endian, and follows the checksum.
    for block in sorted(blocks, key=lambda block: block[11:3:-1], reverse=True):
        try:
            number, time, length = layout.BEAT.unpack_from(block, layout.CHECKSUM.size)
            end = layout.WATCH_TEXT_AT + length
            if layout.CHECKSUM.unpack_from(block)[0] == crc32(block[layout.CHECKSUM.size : end]):
                return _beat(number, time, json.loads(block[layout.WATCH_TEXT_AT : end]))
        except (
            ArithmeticError,
            AttributeError,
            LookupError,
            RecursionError,
            TypeError,
            ValueError,
            struct.error,
        ):
            continue
    return None


def _beat(number: int, time: float, seen: dict[str, Any]) -> Beat:
    counts = {
        _shared(str(group)): _shared(Count(int(count), bool(is_exact)))
        for group, count, is_exact in seen["collectives"]
    }
    stacks = tuple(_shared(_stack(**thread)) for thread in seen["threads"])
    numbers = int(seen["changes"]), float(seen["quiet"]), float(seen["usual"])
    pending = tuple(
        _shared(Pending(str(group), None if nth is None else int(nth), str(kind)))
        for group, nth, kind in seen.get("pending", ())
    )
    pace = _pace(**seen["pace"]) if seen.get("pace") else None
    earlier = _beat(number, time, seen["at_sigterm"]) if seen.get("at_sigterm") else None
    is_last, sees_crashes = bool(seen["last"]), bool(seen.get("sees_crashes"))
    return Beat(
        number, time, *numbers, counts, stacks, is_last, pending, pace, sees_crashes, earlier
    )


def _pace(seconds: Any, samples: Any, waits: Any, pipelined: Any, spots: Any, **_: Any) -> Pace:
    sure, maybe = (Waits(tuple(map(float, (a, b, c))), float(mean)) for (a, b, c), mean in waits)
    shares = {
        _shared(Spot(frames_of([line])[0], task and str(task), str(span))): float(share)
        for line, task, span, share in spots
    }
    return Pace(float(seconds), max(int(samples), 1), (sure, maybe), float(pipelined), shares)


def _stack(name: Any, frames: Any, held: Any, stayed: Any, calls: Any = None, **_: Any) -> Stack:
    if not len(frames) == len(held) == len(stayed):
        held = stayed = ()
    held, stayed = (_shared(tuple(map(float, times))) for times in (held, stayed))
    return Stack(frames_of(frames), str(name), held, stayed, calls and str(calls))


@functools.lru_cache(maxsize=64)
def dumped_stack(text: str) -> Stack | None:
    """Return the stack in `faulthandler`'s text that got the last signal, or else the main one.

    An abort in another thread, as by a watchdog, gives the main one's stack, named `BYSTANDER`.
    """
    # Python 3.14 adds "Current thread's C stack trace", which is no thread.
    heads = r"^(?=Current thread 0x|Thread 0x|Stack \()"
    threads = re.split(heads, text, flags=re.MULTILINE)[1:]
    if not threads:
        return None
    thread = next((each for each in threads[::-1] if not each.startswith("Thread")), threads[-1])
    is_bystander = text.startswith("Fatal Python error: Aborted") and threads[-1][0] == "T"
    thread = threads[-1] if is_bystander else thread
    thread = _DUMPED_CHARACTER.sub(lambda found: chr(int(found[found.lastindex or 0], 16)), thread)
    rows = [
        (file, line.strip("?") or 0, name) for file, line, name in _DUMPED_FRAME.findall(thread)
    ]
    return Stack(frames_of(reversed(rows)), BYSTANDER * is_bystander) if rows else None
