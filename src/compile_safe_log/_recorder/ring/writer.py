"""Write a ring file through shared memory, which the kernel keeps when the process is killed."""

from __future__ import annotations

import errno
import json
import mmap
import os
from collections import OrderedDict
from itertools import islice
from zlib import crc32

from compile_safe_log._ranks.writing.folder import OwnFile
from compile_safe_log._recorder.ring import layout
from compile_safe_log._recorder.ring.layout import (
    ACTIVITY_AT,
    CHECKSUM,
    COUNTER,
    END,
    ENTRY,
    IS_CUT,
    IS_SPAN,
    RING_AT,
    SLOT_SIZE,
    TEXT_LIMIT,
    TIME,
)

_NOT_ENDED = bytes(END.size)


def _reserve(descriptor: int, size: int) -> None:
    """Touching a mapped page that the disk has no room for is a SIGBUS, so claim it all now."""
    if hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(descriptor, 0, size)
            return
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL, errno.EBADF):
                raise
    while (missing := size - os.fstat(descriptor).st_size) > 0:
        os.write(descriptor, bytes(min(missing, 1 << 20)))
    os.fsync(descriptor)


class RingWriter:
    """The caller holds a lock. It may be re-entered, by a signal handler that logs."""

    def __init__(self, file: OwnFile, capacity: int, status: dict[str, object]) -> None:
        self.file = file
        self._capacity = capacity
        self._sequence = self._activity = self._forgotten = 0
        self.asides = 0  # the records among the activity that other threads than the main one log
        self._open: dict[int, int] = {}  # offsets, by span id
        self._open_at: dict[int, int] = {}  # span ids, by offset in the ring
        self._kept: dict[int, int] = {}  # span ids, by offset in the kept slots, oldest first
        # Open entries that no `with` is bound to retire, oldest first. They may pile up.
        self._loose: OrderedDict[int, None] = OrderedDict()
        self._create(status)

    def _create(self, status: dict[str, object]) -> None:
        head = bytearray(layout.STACK_AT)
        layout.PREFIX.pack_into(head, 0, layout.MAGIC, layout.VERSION, self._capacity)
        _put_status(head, status)
        descriptor = self.file.create()
        try:
            os.write(descriptor, head)  # first, so that a reader never meets a nameless ring
            _reserve(descriptor, layout.file_size(self._capacity))
            self._map = mmap.mmap(descriptor, layout.file_size(self._capacity))
        except OSError:
            self.file.delete()
            raise
        finally:
            os.close(descriptor)

    def unmap(self) -> None:
        self._map.close()

    def remap(self) -> None:
        descriptor = self.file.reopen()
        if descriptor is None:
            raise FileNotFoundError(errno.ENOENT, "the file has been deleted")
        try:
            if os.fstat(descriptor).st_size < layout.file_size(self._capacity):
                raise OSError(errno.EINVAL, "the file has been cut short")
            self._map = mmap.mmap(descriptor, layout.file_size(self._capacity))
        finally:
            os.close(descriptor)

    def write_again(self) -> None:
        """The file has been deleted, and the mapping still holds all of it."""
        descriptor = self.file.create()
        try:
            with open(descriptor, "wb", closefd=False) as copy:
                copy.write(self._map)
            self._map = mmap.mmap(descriptor, len(self._map))
        except OSError:
            self.file.delete()
            raise
        finally:
            os.close(descriptor)

    def write_status(self, status: dict[str, object]) -> None:
        _put_status(self._map, status)
        self.note_activity()

    def append(
        self,
        time: float,
        span_id: int | None,
        count: int,
        epoch: int,
        key: int,
        level: int,
        text: bytes,
        is_loose: bool = False,
    ) -> None:
        sequence = self._sequence
        self._sequence = sequence + 1
        offset = RING_AT + sequence % self._capacity * SLOT_SIZE
        if is_loose and len(self._loose) >= self._capacity:
            self._forget(next(iter(self._loose)))
        if offset in self._open_at:
            self._keep(self._open_at[offset])
        flags = 0
        if len(text) > TEXT_LIMIT:
            text, flags = text[:TEXT_LIMIT], IS_CUT
        if span_id is not None:
            flags |= IS_SPAN
            self._open[span_id] = offset
            self._open_at[offset] = span_id
            if is_loose:
                self._loose[span_id] = None
        entry = ENTRY.pack(sequence, time, span_id or 0, count, epoch, key, level, flags, len(text))
        entry += text
        slot = _NOT_ENDED + CHECKSUM.pack(crc32(entry)) + entry
        self._map[offset : offset + len(slot)] = slot
        self.note_activity()

    def progress(self) -> tuple[int, int]:
        return self._activity, self._activity - self.asides

    def innermost_span(self) -> str:
        """Return the name of the latest span that is open. It needs no lock, and may be stale."""
        for span_id, offset in [*islice(reversed(self._open.items()), 8)]:
            if span_id not in self._loose:
                text = self._map[offset + layout.TEXT_AT : offset + SLOT_SIZE]
                return text.partition(b"\0")[0].decode(errors="ignore")
        return ""

    def note_activity(self) -> None:
        self._activity += 1
        COUNTER.pack_into(self._map, ACTIVITY_AT, self._activity)

    def _keep(self, span_id: int) -> None:
        """Copy an open span out of the way of the ring."""
        if len(self._kept) >= layout.KEPT_SLOTS:
            loose = (each for each in self._kept.values() if each in self._loose)
            self._forget(next(loose, span_id))
        if (old := self._open.get(span_id)) is None:
            return
        offsets = range(layout.KEPT_AT, RING_AT, SLOT_SIZE)
        new = next(each for each in offsets if each not in self._kept)
        self._map[new : new + SLOT_SIZE] = self._map[old : old + SLOT_SIZE]
        self._open_at.pop(old, None)
        self._kept[new], self._open[span_id] = span_id, new

    def _forget(self, span_id: int) -> None:
        """Nothing can retire it after this, so no reader may go on seeing it as open."""
        if (offset := self._release(span_id)) is not None:
            self._map[offset : offset + SLOT_SIZE] = bytes(SLOT_SIZE)
            self._forgotten += 1
            COUNTER.pack_into(self._map, layout.FORGOTTEN_AT, self._forgotten)

    def _release(self, span_id: int) -> int | None:
        offset = self._open.pop(span_id, None)
        if offset is not None:
            (self._open_at if offset >= RING_AT else self._kept).pop(offset, None)
            self._loose.pop(span_id, None)
        return offset

    def retire(self, span_id: int, time: float) -> bool:
        offset = self._release(span_id)
        if offset is None:
            return False
        self._map[offset : offset + END.size] = END.pack(crc32(TIME.pack(time)), time)
        self.note_activity()
        return True

    def abandon_open_spans(self) -> None:
        """The epoch in the status tells a reader that they are no longer open."""
        self._open.clear()
        self._open_at.clear()
        self._kept.clear()
        self._loose.clear()


def _put_status(buffer: bytearray | mmap.mmap, status: dict[str, object]) -> None:
    text = json.dumps(status, ensure_ascii=False).encode("utf-8", "backslashreplace")
    block = layout.STATUS.pack(crc32(text), len(text)) + text
    assert len(block) <= layout.STATUS_SIZE, "its text fields are cut to fit"
    for offset in layout.STATUS_AT:
        buffer[offset : offset + len(block)] = block
