"""The bytes of a ring file, for its writer and its reader. See docs/log-formats.md."""

from __future__ import annotations

import struct

MAGIC = b"CSLRING\0"
VERSION = 1

PREFIX = struct.Struct("<8sII")  # magic, version, capacity
COUNTER = struct.Struct("<Q")
ACTIVITY_AT = 16  # rises with every change, for a reader that watches
FORGOTTEN_AT = 24  # open entries for which there was no room

# The JSON status is written twice, so that one copy is whole whenever the process dies.
STATUS = struct.Struct("<II")  # checksum, length
STATUS_AT = (32, 2064)
STATUS_SIZE = 2032

STACK_AT = 4096
STACK_SIZE = 16384

SLOT_SIZE = 512
KEPT_AT = STACK_AT + STACK_SIZE
KEPT_SLOTS = 64  # for open spans that the ring has overtaken
RING_AT = KEPT_AT + KEPT_SLOTS * SLOT_SIZE

# A slot is END, CHECKSUM, ENTRY and text. Retiring rewrites END alone, so it has its own checksum.
END = struct.Struct("<Id")  # checksum, time; all zero until the span is retired
TIME = struct.Struct("<d")
CHECKSUM = struct.Struct("<I")
# sequence, time, id, count, epoch, key, level, flags, length of the text
ENTRY = struct.Struct("<QdQQIIiHH")
ENTRY_AT = END.size + CHECKSUM.size
TEXT_AT = ENTRY_AT + ENTRY.size
TEXT_LIMIT = SLOT_SIZE - TEXT_AT
NAME_LIMIT = 160

IS_SPAN = 1
IS_CUT = 2
COMPILER = "<compile>"  # stands for the file of an entry that tells of a compilation, with line 0

# The watch writes to two blocks in turn, so that one is always whole: CHECKSUM, BEAT and JSON.
BEAT = struct.Struct("<QdI")  # number, time, length of the text
WATCH_SIZE = 32768
WATCH_TEXT_AT = CHECKSUM.size + BEAT.size
WATCH_TEXT_LIMIT = WATCH_SIZE - WATCH_TEXT_AT
BEAT_SECONDS = 1.0
QUIET_SECONDS = 2.0  # without progress, before a beat has stacks
MOST_FRAMES = 100


def watch_at(capacity: int) -> int:
    """The end of the slots. A file may end here, and then has no watch."""
    return RING_AT + capacity * SLOT_SIZE


def file_size(capacity: int) -> int:
    """A crash appends its stacks."""
    return watch_at(capacity) + 2 * WATCH_SIZE
