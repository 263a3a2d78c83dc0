"""Add to the ring of a process that has died the lines that it had no time to take."""

from __future__ import annotations

import contextlib
import os
from logging import LogRecord
from zlib import crc32

from compile_safe_log._ranks.file_names import FileName
from compile_safe_log._ranks.reading.runs import StoredFile
from compile_safe_log._recorder.ring import layout
from compile_safe_log._recorder.ring.reader import UnreadableRing, read_ring
from compile_safe_log._recorder.ring.short_text import describe_record


def append_after_death(path: str, records: list[LogRecord]) -> None:
    """They are not counted, and they never take the slot of an open span."""
    directory, name = os.path.split(path)
    if (parsed := FileName.parse(name)) is None:
        return
    file = StoredFile(directory, parsed)
    with contextlib.suppress(OSError, UnreadableRing):
        ring = read_ring(file, last=1)
        with open(file.path, "r+b") as stream:
            capacity = layout.PREFIX.unpack(stream.read(layout.PREFIX.size))[2]
            taken = {entry.sequence % capacity for entry in ring.entries if entry.is_open}
            first = max((entry.sequence + 1 for entry in ring.entries), default=0)
            free = (each for each in range(first, first + capacity) if each % capacity not in taken)
            newest = records[max(0, len(records) - capacity + len(taken)) :]
            for record, sequence in zip(newest, free, strict=False):
                stream.seek(layout.RING_AT + sequence % capacity * layout.SLOT_SIZE)
                stream.write(_slot(record, sequence, ring.status["epoch"]))


def _slot(record: LogRecord, sequence: int, epoch: int) -> bytes:
    site = f"{record.filename}:{record.lineno}"
    whole = f"{site}\0{describe_record(record)}".encode("utf-8", "backslashreplace")
    text, key = whole[: layout.TEXT_LIMIT], crc32(f"log {site}".encode())
    flags = 0 if text == whole else layout.IS_CUT
    fields = sequence, record.created, 0, 0, epoch, key, record.levelno, flags, len(text)
    entry = layout.ENTRY.pack(*fields) + text
    return bytes(layout.END.size) + layout.CHECKSUM.pack(crc32(entry)) + entry
