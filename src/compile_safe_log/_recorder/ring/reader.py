"""Read a ring file, trusting none of it: its writer may be mid-entry, or have died there."""

from __future__ import annotations

import functools
import itertools
import json
import operator
import re
import struct
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple
from zlib import crc32

from compile_safe_log._ranks.identity.processes import ProcessId
from compile_safe_log._ranks.reading.runs import StoredFile
from compile_safe_log._recorder.ring import layout
from compile_safe_log._recorder.ring.beats import Beat, Stack, dumped_stack, read_beat
from compile_safe_log._recorder.ring.layout import ENTRY_AT, IS_SPAN, RING_AT, SLOT_SIZE, TEXT_AT
from compile_safe_log._settings.ranks import MAX_CAPACITY
from compile_safe_log._settings.recorder import check_world_size

_SLOT = struct.Struct(
    "<" + "".join(part.format[1:] for part in (layout.END, layout.CHECKSUM, layout.ENTRY))
)
_OUTLINE = "I12xQ28xI4xH450x"  # of a slot: its end's checksum, sequence, key and flags
_SKIMMED = 100  # the latest entries that a skim checks
_EMPTY = _SLOT.unpack(bytes(_SLOT.size))
COMPILATION = crc32(f"log {layout.COMPILER}:0".encode())  # the key of such an entry
_LATEST_TIME = 2.5e11  # the year 9892, which can still be printed
_NUMBER = (int, type(None))
_TEXT = (str, type(None))
_STATUS_TYPES: dict[str, type | tuple[type, ...]] = {
    "rank": _NUMBER,
    "local_rank": _NUMBER,
    "world_size": _NUMBER,
    "host": str,
    "process": str,
    "parent_pid": int,
    "started": float,
    "epoch": int,
    "state": str,
    "failure": _TEXT,
}
_OPTIONAL_STATUS_TYPES = {"started_by": _TEXT, "exit_status": _NUMBER, "thread_failure": _TEXT}
_MOST_CRASH_BYTES = 1 << 20
# The fields of a slot after its sequence number. Naming the tuples would double the time to read.
_OFFSET, _TIME, _ENDED, _COUNT, _EPOCH, _KEY, _IS_SPAN = range(1, 8)


class UnreadableRing(Exception):
    """The message completes a sentence that starts with the file's name."""


class Entry(NamedTuple):
    sequence: int
    time: float
    span_id: int | None  # None for a log record
    epoch: int
    key: int
    occurrence: int  # how often this epoch has passed this span or line; 0 if not counted
    level: int
    name: str
    text: str
    cut: bool
    ended: float | None
    is_open: bool


@dataclass
class Ring:
    file: StoredFile
    status: dict[str, Any]
    process: ProcessId
    activity: int
    forgotten: int
    entries: list[Entry]  # the last ones, the open ones, and the last of each kind; oldest first
    occurrences: dict[int, int]  # of spans, by key
    is_whole: bool  # nothing is overwritten or damaged, so an absent key never happened
    last_time: float
    usual_pause: float  # the longest time without an entry that has occurred twice
    sigterm_stack: str
    damage: list[str]
    capacity: int
    beat: Beat | None
    crash: str  # such as "Segmentation fault"
    crash_stack: Stack | None


def read_signs_of_life(ring: Ring) -> tuple[int, Beat | None]:
    """The counter of changes and the last beat, as they are now."""
    try:
        with ring.file.open() as stream:
            stream.seek(layout.ACTIVITY_AT)
            (activity,) = layout.COUNTER.unpack(stream.read(layout.COUNTER.size))
            stream.seek(layout.watch_at(ring.capacity))
            return activity, read_beat(stream.read(2 * layout.WATCH_SIZE))
    except (OSError, struct.error):
        return -1, None


def read_ring(file: StoredFile, last: int, *, skims: bool = False) -> Ring:
    """Read a ring. If it `skims`, old entries that no evidence rests on are not checked."""
    try:
        with file.open() as stream:
            capacity = _capacity(stream.read(layout.PREFIX.size))
            size = layout.watch_at(capacity)
            stream.seek(0)
            data = stream.read(size)
            beat = read_beat(stream.read(2 * layout.WATCH_SIZE))
            crash = stream.read(_MOST_CRASH_BYTES).decode("ascii", "replace")
    except OSError as error:
        raise UnreadableRing(f"cannot be read: {error.strerror}") from error
    status, process = _status(data)
    try:
        check_world_size(status["rank"], status["world_size"])
    except ValueError as error:
        raise UnreadableRing(f"is refused. {error}".rstrip(".")) from None
    offsets = range(layout.KEPT_AT, len(data) - SLOT_SIZE + 1, SLOT_SIZE)
    slots, torn = _whole_slots(data, _telling(data, offsets, last) if skims else offsets)
    damage = [f"has {torn} torn {'entry' if torn == 1 else 'entries'}, skipped"] if torn else []
    if len(data) < size:
        damage.append("is cut short")

    epoch = status["epoch"]
    spans = [slot for slot in slots if slot[_IS_SPAN]]
    current = [slot for slot in spans if slot[_EPOCH] >= epoch]
    chosen = {*slots[-last:], *spans[-1:], *[slot for slot in current if not slot[_ENDED]]}
    chosen.update([slot for slot in slots if slot[_KEY] == COMPILATION][-1:])
    chosen.update([slot for slot in slots if not slot[_IS_SPAN]][-1:])
    occurrences = {slot[_KEY]: slot[_COUNT] for slot in current if slot[_COUNT]}
    times = sorted([slot[_TIME] for slot in slots] + [s[_ENDED] for s in spans if s[_ENDED]])
    pauses = sorted(map(operator.sub, times[1:], times))
    stack = data[layout.STACK_AT : layout.KEPT_AT].rstrip(b"\0").decode("ascii", "replace")
    return Ring(
        file=file,
        status=status,
        process=process,
        activity=layout.COUNTER.unpack_from(data, layout.ACTIVITY_AT)[0],
        forgotten=layout.COUNTER.unpack_from(data, layout.FORGOTTEN_AT)[0],
        entries=[_entry(data, slot[_OFFSET], epoch) for slot in sorted(chosen)],
        occurrences=_shared_table(frozenset(occurrences.items())),
        is_whole=not damage and (not slots or slots[-1][0] < (capacity if skims else len(slots))),
        last_time=max([status["started"], *times[-1:]]),
        usual_pause=pauses[-2] if len(pauses) > 1 else 0.0,
        sigterm_stack=sys.intern(stack) if stack.startswith("Stack (most recent") else "",
        damage=damage,
        capacity=capacity,
        beat=beat,
        crash=found[1] if (found := re.match("Fatal Python error: (.{1,100})", crash)) else "",
        crash_stack=dumped_stack(crash),
    )


@functools.lru_cache(maxsize=256)
def _shared_table(items: frozenset[tuple[int, int]]) -> dict[int, int]:
    """Return one shared copy of a table that may be large, and that most ranks have alike."""
    return dict(items)


def _capacity(data: bytes) -> int:
    if len(data) < layout.PREFIX.size:
        raise UnreadableRing("is cut short before the end of its header")
    magic, version, capacity = layout.PREFIX.unpack_from(data)
    if magic != layout.MAGIC or version == 0:
        raise UnreadableRing("is damaged: it does not start like a flight recorder file")
    if version > layout.VERSION:
        raise UnreadableRing(
            f"has format version {version}, and this release reads version {layout.VERSION}; "
            "upgrade compile-safe-log to read it"
        )
    if not 0 < capacity <= MAX_CAPACITY:
        raise UnreadableRing(f"is damaged: its header gives a capacity of {capacity}")
    return int(capacity)


def _status(data: bytes) -> tuple[dict[str, Any], ProcessId]:
    for offset in layout.STATUS_AT:
        try:
            checksum, length = layout.STATUS.unpack_from(data, offset)
            text = data[offset + layout.STATUS.size : offset + layout.STATUS_SIZE][:length]
            if crc32(text) != checksum:
                continue
            status = {**dict.fromkeys(_OPTIONAL_STATUS_TYPES), **json.loads(text)}
            types = {**_STATUS_TYPES, **_OPTIONAL_STATUS_TYPES}
            is_typed = all(isinstance(status[name], kind) for name, kind in types.items())
            if is_typed and (process := ProcessId.parse(status["process"])):
                return status, process
        except (KeyError, TypeError, ValueError, struct.error):
            continue
    raise UnreadableRing("is damaged: both copies of its header are unreadable")


def _telling(data: bytes, offsets: range, last: int) -> list[int]:
    """Return the offsets of the latest entries, the open spans, and the last of each key."""
    fields = struct.unpack_from("<" + _OUTLINE * len(offsets), memoryview(data)[layout.KEPT_AT :])
    ends, sequences, keys, flags = (fields[start::4] for start in range(4))
    # The loops stay in C where they can, as they pass over every slot of every rank.
    filled = itertools.compress(itertools.count(), map(operator.or_, sequences, keys))
    order = sorted(filled, key=sequences.__getitem__)
    last_of_key = dict(zip(map(keys.__getitem__, order), order, strict=True))
    chosen = {*order[-max(last, _SKIMMED) :], *last_of_key.values()}
    chosen.update(n for n in order if flags[n] & IS_SPAN and not ends[n])
    return [offsets[n] for n in sorted(chosen)]


def _whole_slots(data: bytes, offsets: Iterable[int]) -> tuple[list[tuple[Any, ...]], int]:
    """Return the slots that pass their checksums, in order, and the number that do not.

    This runs for every entry of every rank, so it decodes no text.
    """
    slots, torn = {}, 0
    for at in offsets:
        fields = _SLOT.unpack_from(data, at)
        end_sum, ended, checksum, sequence, time, _, count, epoch, key, _, flags, length = fields
        if (
            crc32(data[at + ENTRY_AT : at + TEXT_AT + length]) == checksum
            and 0.0 <= time < _LATEST_TIME
            and (not (end_sum or ended) or crc32(data[at + 4 : at + 12]) == end_sum)
            and 0.0 <= ended < _LATEST_TIME
        ):
            # A span that was being moved to a kept slot is in both places. The kept one is first.
            if at < RING_AT or sequence not in slots:
                slots[sequence] = sequence, at, time, ended, count, epoch, key, flags & IS_SPAN
        elif fields != _EMPTY:
            torn += 1
    return [*map(slots.__getitem__, sorted(slots))], torn


def _entry(data: bytes, offset: int, current_epoch: int) -> Entry:
    fields = _SLOT.unpack_from(data, offset)
    _, ended, _, sequence, time, span_id, count, epoch, key, level, flags, length = fields
    text = data[offset + TEXT_AT : offset + TEXT_AT + length].decode("utf-8", "ignore")
    name, _, text = text.partition("\0")
    is_span = bool(flags & IS_SPAN)
    return Entry(
        sequence=sequence,
        time=time,
        span_id=span_id if is_span else None,
        epoch=epoch,
        key=key,
        occurrence=count,
        level=level,
        name=name,
        text=text,
        cut=bool(flags & layout.IS_CUT),
        ended=ended or None,
        is_open=is_span and not ended and epoch >= current_epoch,
    )
